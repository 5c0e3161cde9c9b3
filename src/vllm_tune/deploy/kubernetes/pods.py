"""A pod that runs vLLM: its files, container, probes and requests."""

import math
import re
from pathlib import Path

from vllm_tune.deploy import deployment as common
from vllm_tune.deploy.confinement import cores_beside_gpus, gib_beside_gpus, is_confined
from vllm_tune.deploy.deployment import MOUNT, Deployment
from vllm_tune.deploy.files import CONFIG, ENV, SERVE, needed_variables
from vllm_tune.deploy.images import choose_image
from vllm_tune.deploy.kubernetes.nodes import GPU_RESOURCES
from vllm_tune.deploy.kubernetes.objects import Object, Role
from vllm_tune.deploy.plan import Process
from vllm_tune.engine.cpu_placement import VISIBLE_NODES
from vllm_tune.errors import UsageError
from vllm_tune.formats.config_yml import render_config
from vllm_tune.formats.scripts import SOURCED, render_env, render_serve
from vllm_tune.hardware.host import Host
from vllm_tune.search.host_share import rank_cpus
from vllm_tune.settings.launch import Launch, Origin
from vllm_tune.settings.placeholders import names_in
from vllm_tune.settings.ranks import BIND, local_ranks
from vllm_tune.settings.withholding import secret_placeholders
from vllm_tune.units import MIB

ROUTER_PORT, RPC_PORT = 8000, 13345
PROBE_SECONDS, PROBE_TIMEOUT_SECONDS = 10, 5
# A busy server answers late. A restart costs minutes, so it takes a minute of silence.
LIVENESS_FAILURES = 6
# Requests keep arriving until every proxy has heard that the pod is leaving.
UNLIST_SECONDS = 5
BINDER = "bind_ranks.py"
BINDING_VARIABLES = (BIND, VISIBLE_NODES, "OMP_NUM_THREADS")
# Left to the kubelet and its daemons when a pod takes a whole machine.
SYSTEM_CPUS = 2


def pod_files(deployment: Deployment, role: Role) -> dict[str, str]:
    """By path under the mount."""
    files, table = {}, deployment.plan.table
    for index, process in enumerate(role.processes):
        # The device plug-in numbers a pod's GPUs from zero.
        hidden = [
            n
            for n in process.launch.env
            if re.fullmatch(r"\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK", n)
        ]
        folder, setup = f"{index}/" if role.spans_nodes else "", _binding(process)
        if setup:
            hidden += BINDING_VARIABLES
            files[folder + BINDER] = Path(__file__).with_name(BINDER).read_text(encoding="utf-8")
        launch, given = process.launch.without(hidden), process.given.without(hidden)
        files[folder + CONFIG] = render_config(launch, given, table)
        files[folder + ENV] = SOURCED + render_env(launch, given)
        files[folder + SERVE] = render_serve(launch, table, setup)
    return files


def _binding(process: Process) -> str:
    """The lines of serve.sh that bind the ranks. A pod learns its cores only as it starts."""
    launch, host = process.launch, process.evaluation.scenario.cpu_host
    if not host or (launch.is_pinned(BIND) and launch.env.get(BIND, "auto") in ("auto", "nobind")):
        return ""
    ranks, cpus = local_ranks(launch), math.ceil(_cpus(host))
    threads = min(max(map(len, rank_cpus(process.evaluation)), default=1), max(cpus // ranks, 1))
    # The export stands here, so that a reader of the script can see that the ranks are bound.
    return (
        f'binding=$(python3 "$here/{BINDER}" {ranks} {threads} {cpus})\neval "$binding"\n'
        f'export {BIND}="${{cores:?}}" {VISIBLE_NODES}="${{nodes:?}}"\n'
    )


def grace_seconds(launch: Launch) -> int:
    return _wait_seconds(launch) + common.stop_seconds(launch)


def _wait_seconds(launch: Launch) -> int:
    """Before SIGTERM. A headless worker would stop at once, under its leader's requests."""
    return UNLIST_SECONDS + (common.drain_seconds(launch) if launch.switch("headless") else 0)


def container(deployment: Deployment, role: Role, processes: list[Process]) -> Object:
    launch = processes[0].launch
    folder = f"{MOUNT}/$(LWS_WORKER_INDEX)" if role.spans_nodes else MOUNT
    image = choose_image(deployment)
    spec: Object = {
        "name": "vllm",
        "image": image.name,
        "command": ["/bin/sh", f"{folder}/{SERVE}", *common.serve_arguments(launch, image.release)],
        "env": _environment(deployment, role, processes),
        "resources": _resources(deployment, launch),
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_wait_seconds(launch))]}}},
    }
    if not launch.switch("headless"):
        spec["ports"] = [{"name": "http", "containerPort": launch.port}]
        spec |= probes(launch.port, common.scheme(launch), deployment.start_seconds)
    if deployment.platform == "cpu":  # to bind memory to a NUMA node
        spec["securityContext"] = {"capabilities": {"add": ["SYS_NICE"]}}
    return spec


def probes(port: int, scheme: str | None, start_seconds: int) -> Object:
    probe: Object = {"tcpSocket": {"port": port}}
    if scheme:
        probe = {"httpGet": {"path": "/health", "port": port, "scheme": scheme.upper()}}
    probe |= {"periodSeconds": PROBE_SECONDS, "timeoutSeconds": PROBE_TIMEOUT_SECONDS}
    return {
        "startupProbe": {**probe, "failureThreshold": start_seconds // PROBE_SECONDS},
        "readinessProbe": probe,
        "livenessProbe": {**probe, "failureThreshold": LIVENESS_FAILURES},
    }


def _cpus(host: Host) -> float:
    """Kubernetes counts hyper-threads."""
    cpus = len(host.allowed_cpus)
    return min(host.cpu_quota or cpus, cpus if is_confined(host) else max(cpus - SYSTEM_CPUS, 1))


def _resources(deployment: Deployment, launch: Launch) -> Object:
    ranks, host = local_ranks(launch), deployment.cpu_host
    if deployment.platform != "cpu":
        gpus = {GPU_RESOURCES[deployment.platform]: ranks}
        requests = {"cpu": cores_beside_gpus(launch), "memory": f"{gib_beside_gpus(launch)}Gi"}
        return {"requests": requests | gpus, "limits": gpus}
    if not (host and host.memory_limit_bytes):
        raise UsageError(
            "a CPU pod's requests depend on the machine",
            "Add --cpu, --host-file or --detect-hardware.",
        )
    # With equal requests and limits, the static CPU manager gives the pod cores of its own.
    limits = {
        "cpu": f"{round(_cpus(host) * 1000)}m",
        "memory": f"{math.ceil(host.memory_limit_bytes / MIB)}Mi",
    }
    return {"requests": limits, "limits": limits}


def _environment(deployment: Deployment, role: Role, processes: list[Process]) -> list[Object]:
    plan, launch = deployment.plan, processes[0].launch
    needed = {v for process in processes for v in needed_variables(plan, process.server.name)}
    withheld = [d.value for d in launch.decisions.values() if d.origin is Origin.SECRET]
    secrets = {"HF_TOKEN", *secret_placeholders(launch), *names_in(withheld)}
    entries: list[Object] = []
    for variable in sorted({"HF_TOKEN", *needed}):
        source: Object = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        if variable in secrets:
            reference = {
                "name": f"{deployment.name}-secrets",
                "key": variable,
                "optional": variable not in needed,
            }
            source = {"valueFrom": {"secretKeyRef": reference}}
        elif role.spans_nodes and re.fullmatch(r"HEAD_IP|\w+_NODE_1", variable):
            source = {"value": "$(LWS_LEADER_ADDRESS)"}
        elif not re.fullmatch(r"HEAD_IP|\w+_NODE_\d+", variable):
            source = {"value": constant(variable)}
        entries.append({"name": variable, **source})
    return entries + [
        {"name": k, "value": v} for k, v in deployment.start_variables(launch).items()
    ]


def constant(variable: str) -> str:
    """The value that a recipe's placeholder has in every pod."""
    known = {"IFACE_NAME": "eth0", "ROUTER_HOST": "0.0.0.0", "ROUTER_PORT": str(ROUTER_PORT)}
    if variable.endswith("_RPC_PORT"):
        return str(RPC_PORT)
    if variable not in known:
        raise UsageError(f"nothing in a pod sets ${variable}", f"Add --var {variable}=VALUE.")
    return known[variable]
