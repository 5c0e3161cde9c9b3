"""What Kubernetes, Compose and systemd files have in common."""

import re
from dataclasses import replace

from vllm_tune.deploy.plan import Plan, Process
from vllm_tune.errors import CannotRunError, UsageError
from vllm_tune.hardware.accelerators import platform_of
from vllm_tune.hardware.host import Host
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import local_ranks
from vllm_tune.units import GIB, MIB, round_up

IMAGES = {
    "cuda": "vllm/vllm-openai",
    "rocm": "vllm/vllm-openai-rocm",
    "xpu": "vllm/vllm-openai-xpu",
    "cpu": "vllm/vllm-openai-cpu",
}
MOUNT = "/etc/vllm-tune"
DEFAULT_PORT = 8000
# What a pod may ask of a machine, leaving the rest to the kubelet and its daemons.
POD_MEMORY_SHARE = 0.85
START_SECONDS, UNKNOWN_START_SECONDS = 900, 3600
SLOW_DOWNLOAD_BYTES_PER_S = 50e6


def host_for(kinds: list[str], host: Host) -> Host:
    """The host as vLLM will see it from inside the deployment.

    vLLM applies its fraction to a limit that it can see, so the plan must know of it.
    """
    limit = host.memory_limit_bytes
    if "systemd" in kinds and len(kinds) > 1 and not host.accelerators:
        raise UsageError(
            "on a CPU, containers and systemd need different memory fractions",
            "Emit systemd into a folder of its own.",
        )
    if "kubernetes" in kinds and not limit:
        memory = sum(node.memory_bytes for node in host.usable_nodes)
        limit = int(POD_MEMORY_SHARE * memory) // MIB * MIB
    return replace(host, memory_limit_bytes=limit, memory_limit_is_nested="systemd" in kinds)


def deployment_name(plan: Plan, chosen: str | None) -> str:
    if chosen and not re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", chosen):
        raise UsageError(
            f"--name {chosen} is not a valid name",
            "Use up to 40 lower-case letters, digits and dashes.",
        )
    model = plan.processes[0].launch.text("model").rstrip("/").rpartition("/")[2]
    name = re.sub(r"[^a-z0-9]+", "-", model.lower()).strip("-")
    # A Service named `vllm` would give every pod in the namespace a VLLM_PORT.
    name = chosen or (name if name[:1].isalpha() else f"model-{name}")[:40].strip("-")
    return "vllm-server" if name == "vllm" else name


def platform(plan: Plan) -> str:
    scenario = plan.processes[0].evaluation.scenario
    found = scenario.platform or platform_of(plan.recipe.hardware) or "cuda"
    if found not in IMAGES:
        raise CannotRunError(
            f"we write no deployment files for {found.upper()}s", "Leave out --emit.", "no-emitter"
        )
    return found


def image(plan: Plan, chosen: str | None) -> str:
    tag = f"v{plan.table.label}"
    if platform(plan) == "cpu":
        host = cpu_host(plan.processes[0])
        tag += "-arm64" if host and host.architecture == "aarch64" else "-x86_64"
    return chosen or f"{IMAGES[platform(plan)]}:{tag}"


def cpu_host(process: Process) -> Host | None:
    return process.evaluation.scenario.cpu_host


def port(launch: Launch) -> int:
    return launch.number("port", DEFAULT_PORT)


def published_address(launch: Launch) -> str:
    """Loopback, unless the user set `host` themselves."""
    return launch.text("host", "127.0.0.1") if launch.is_pinned("host") else "127.0.0.1"


def shm_bytes(launch: Launch) -> int:
    return GIB * (1 + local_ranks(launch))


def start_seconds(process: Process) -> int:
    """Room to download, load and compile."""
    if not (found := process.evaluation.estimate):
        return UNKNOWN_START_SECONDS
    weights = found.budget.weights_bytes * found.effective.layout.ranks
    return round_up(START_SECONDS + int(weights / SLOW_DOWNLOAD_BYTES_PER_S), 60)


def only_process(plan: Plan, kind: str) -> Process:
    if not plan.is_single:
        raise CannotRunError(
            f"--emit {kind} is for a single server, and this recipe has several processes",
            "Use --emit kubernetes, or the serve.sh in each folder.",
            "no-emitter",
        )
    return plan.processes[0]
