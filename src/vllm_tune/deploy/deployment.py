"""What Kubernetes, Compose and systemd files have in common."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vllm_tune.deploy.output import Output
from vllm_tune.deploy.plan import Plan, Process
from vllm_tune.engine.api_servers import api_servers
from vllm_tune.errors import CannotRunError, UsageError
from vllm_tune.hardware.accelerators import accelerator_of, platform_of
from vllm_tune.hardware.host import Accelerator, Host
from vllm_tune.search.host_share import rank_cpus
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import Layout, local_ranks
from vllm_tune.settings.release import Version, format_version, known_releases
from vllm_tune.units import GIB, MIB, ceil_div, round_up

PLATFORMS = ("cuda", "rocm", "xpu", "cpu")
MOUNT = "/etc/vllm-tune"
# vLLM's images run as root, and keep downloads and compiled graphs under this.
CACHE = "/root/.cache"
START_SECONDS, UNKNOWN_START_SECONDS = 900, 3600
SLOW_DOWNLOAD_BYTES_PER_S = 50e6
READY_TIMEOUT = "VLLM_ENGINE_READY_TIMEOUT_S"
# Unless it is given a timeout, vLLM aborts every request on SIGTERM.
DRAIN, DRAIN_SECONDS = "shutdown-timeout", 120
# For the workers to exit once the last request has ended.
EXIT_SECONDS = 30
# PER_THREAD_SHM_BUFFER_BYTES in vLLM's csrc/cpu/shm.cpp.
ALL_REDUCE_BYTES_PER_THREAD = 4 * MIB


class Deployment(NamedTuple):
    plan: Plan
    name: str
    platform: str
    chosen_image: str | None
    replicas: int
    folder: Path

    @property
    def cpu_host(self) -> Host | None:
        return self.plan.processes[0].evaluation.scenario.cpu_host

    @property
    def gpu(self) -> Accelerator | None:
        """The device that the plan was fitted to, or else that the recipe was written for."""
        first = self.plan.processes[0]
        gpus = first.evaluation.scenario.visible_gpus(first.launch)
        return gpus[0] if gpus else accelerator_of(self.plan.recipe.hardware)

    @property
    def weights_bytes(self) -> int | None:
        """The size of the download."""
        evaluation = self.plan.processes[0].evaluation
        model, estimate = evaluation.scenario.model, evaluation.estimate
        loaded = (
            estimate and estimate.budget.weights_bytes * estimate.effective.layout.replica_ranks
        )
        stated = self.plan.recipe.checkpoint_bytes or int(self.plan.recipe.min_memory_gb * 1e9)
        return (model and model.checkpoint_bytes) or loaded or stated or None

    @property
    def start_seconds(self) -> int:
        """Room to download, load and compile."""
        if not self.weights_bytes:
            return UNKNOWN_START_SECONDS
        return round_up(START_SECONDS + int(self.weights_bytes / SLOW_DOWNLOAD_BYTES_PER_S), 60)

    def start_variables(self, launch: Launch) -> dict[str, str]:
        """Several API servers give up on their engines after ten minutes; one waits for them."""
        is_needed = api_servers(launch) > 1 and READY_TIMEOUT not in launch.env
        return {READY_TIMEOUT: str(self.start_seconds)} if is_needed else {}

    def only_process(self, kind: str) -> Process:
        if not self.plan.is_single:
            raise CannotRunError(
                f"--emit {kind} is for a single server, and this recipe has several processes",
                "Use --emit kubernetes, or the serve.sh in each folder.",
                "no-emitter",
            )
        return self.plan.processes[0]


def describe(plan: Plan, output: Output) -> Deployment:
    if plan.processes[0].launch.text("uds") and set(output.emit) != {"systemd"}:
        raise UsageError(
            "with uds, vLLM opens no port for a container's probes and clients", "Add --unset uds."
        )
    return Deployment(
        plan=plan,
        name=_name(plan, output.name),
        platform=_platform(plan),
        chosen_image=output.image,
        replicas=output.replicas,
        folder=output.folder,
    )


def _name(plan: Plan, chosen: str | None) -> str:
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


def _platform(plan: Plan) -> str:
    scenario = plan.processes[0].evaluation.scenario
    found = scenario.platform or platform_of(plan.recipe.hardware) or "cuda"
    if found not in PLATFORMS:
        raise CannotRunError(
            f"we write no deployment files for {found.upper()}s", "Leave out --emit.", "no-emitter"
        )
    return found


def scheme(launch: Launch) -> str | None:
    """How `/health` is asked. None when a probe can only open the port."""
    wants_client_certificate = launch.number("ssl-cert-reqs") == 2
    if wants_client_certificate or launch.switch("grpc"):
        return None
    return "https" if launch.text("ssl-certfile") else "http"


def shm_gib(process: Process) -> int:
    """A GiB for each process's queues, and the buffers of the CPU all-reduce."""
    threads = (
        sum(map(len, rank_cpus(process.evaluation))) if Layout.of(process.launch).tp > 1 else 0
    )
    return 1 + local_ranks(process.launch) + ceil_div(threads * ALL_REDUCE_BYTES_PER_THREAD, GIB)


def drain_seconds(launch: Launch) -> int:
    return launch.number(DRAIN) if DRAIN in launch.flags else DRAIN_SECONDS


def stop_seconds(launch: Launch) -> int:
    """From SIGTERM to SIGKILL."""
    return drain_seconds(launch) + EXIT_SECONDS


def serve_arguments(launch: Launch, release: Version, address: str = "0.0.0.0") -> list[str]:
    """What a deployment adds to serve.sh."""
    is_needed = DRAIN not in launch.flags and _can_drain(release)
    return ["--host", address, *([f"--{DRAIN}", str(DRAIN_SECONDS)] if is_needed else [])]


def drain_notes(launch: Launch, release: Version) -> Iterator[str]:
    if DRAIN not in launch.flags and not _can_drain(release):
        yield (
            f"vLLM {format_version(release)} may refuse {DRAIN}, so a stop aborts the requests in "
            f"flight. If it takes the flag, add --set {DRAIN}={DRAIN_SECONDS}."
        )


def _can_drain(release: Version) -> bool:
    """Every release that we have a table for takes the flag."""
    return release >= min(known_releases())
