"""Kubernetes objects: a workload for each role, and the router in front of them."""

import math
import re
from typing import Any, NamedTuple

from vllm_tune.deploy import deployment
from vllm_tune.deploy.deployment import MOUNT
from vllm_tune.deploy.files import CONFIG, ENV, SERVE, helper_words, needed_variables
from vllm_tune.deploy.plan import Plan, Process
from vllm_tune.documents import yaml_text
from vllm_tune.errors import CannotRunError, UsageError
from vllm_tune.formats.config_yml import render_config
from vllm_tune.formats.scripts import render_env, render_launcher, render_serve
from vllm_tune.formats.seal import checksum
from vllm_tune.settings.launch import Origin
from vllm_tune.settings.placeholders import names_in
from vllm_tune.settings.ranks import local_ranks
from vllm_tune.settings.secrets import secret_placeholders
from vllm_tune.units import GIB, MIB

Object = dict[str, Any]
GPU_RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu", "xpu": "gpu.intel.com/xe"}
ROUTER_IMAGE = "vllm/vllm-router:v0.1.17"
ROUTER_PORT, RPC_PORT = 8000, 13345
PROBE_SECONDS = 10
NAME_LABEL = "app.kubernetes.io/name"


class Role(NamedTuple):
    """The servers of one replica, the leader first."""

    name: str
    processes: list[Process]

    @property
    def spans_nodes(self) -> bool:
        return len(self.processes) > 1

    @property
    def service(self) -> str:
        # A LeaderWorkerSet makes a headless Service under its own name.
        return f"{self.name}-api" if self.spans_nodes else self.name


def render_kubernetes(plan: Plan, name: str, image: str | None) -> str:
    if plan.recipe.stores:
        raise CannotRunError(
            "we write no Kubernetes files for a Mooncake store, which needs the hosts' "
            "RDMA devices",
            "Use the serve.sh in each folder, or choose another strategy.",
            "no-emitter",
        )
    roles: dict[str, Role] = {}
    for process in plan.processes:
        group = process.server.group
        own_name = f"{name}-{group}" if plan.recipe.router else name
        roles.setdefault(group, Role(own_name, [])).processes.append(process)
    image = deployment.image(plan, image)
    objects = [item for role in roles.values() for item in _role(plan, role, name, image)]
    if plan.recipe.router:
        objects += _router(plan, roles, name)
    return yaml_text.dump(*objects)


def _object(api: str, kind: str, name: str, **body: Any) -> Object:
    metadata = {"name": name, "labels": {NAME_LABEL: name}}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **body}


def _service(name: str, selector: Object, port: int) -> Object:
    ports = [{"name": "http", "port": port, "targetPort": port}]
    return _object("v1", "Service", name, spec={"selector": selector, "ports": ports})


def _deployment(name: str, template: Object) -> Object:
    # A rolling update would wait for a second set of devices.
    spec = {"replicas": 1, "strategy": {"type": "Recreate"}}
    spec |= {"selector": {"matchLabels": {NAME_LABEL: name}}, "template": template}
    return _object("apps/v1", "Deployment", name, spec=spec)


def _pod(name: str, container: Object, volumes: list[Object], content: str) -> Object:
    container.setdefault("securityContext", {})["allowPrivilegeEscalation"] = False
    return {
        "metadata": {
            "labels": {NAME_LABEL: name},
            "annotations": {"vllm-tune/config-hash": checksum(content)},
        },
        "spec": {
            # Service links become variables such as VLLM_PORT, which vLLM misreads.
            "enableServiceLinks": False,
            "automountServiceAccountToken": False,
            "containers": [container],
            "volumes": volumes,
        },
    }


def _pod_files(plan: Plan, role: Role) -> dict[str, str]:
    files = {}
    for index, process in enumerate(role.processes):
        # The device plug-in numbers a pod's GPUs from zero.
        hidden = (name for name in process.launch.env if name.endswith("_VISIBLE_DEVICES"))
        launch, folder = process.launch.without(hidden), f"{index}/" if role.spans_nodes else ""
        files[folder + CONFIG] = render_config(launch, process.given, plan.table)
        files[folder + ENV] = render_env(launch, process.given)
        files[folder + SERVE] = render_serve(launch, plan.table)
    return files


def _role(plan: Plan, role: Role, name: str, image: str) -> list[Object]:
    files = _pod_files(plan, role)
    keys = {path: path.replace("/", "-") for path in files}
    items = [{"key": key, "path": path} for path, key in keys.items()]

    def pod(processes: list[Process]) -> Object:
        shm = f"{deployment.shm_bytes(processes[0].launch) // GIB}Gi"
        volumes: list[Object] = [
            {"name": "config", "configMap": {"name": role.name, "items": items}},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shm}},
        ]
        container = _container(plan, role, processes, name, image)
        return _pod(role.name, container, volumes, "".join(files.values()))

    leader, *workers = role.processes
    selector = {NAME_LABEL: role.name}
    workload = _deployment(role.name, pod([leader]))
    if workers:
        group = {"size": len(role.processes), "restartPolicy": "RecreateGroupOnPodRestart"}
        group |= {"leaderTemplate": pod([leader]), "workerTemplate": pod(workers)}
        spec = {"replicas": 1, "leaderWorkerTemplate": group}
        workload = _object("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", role.name, spec=spec)
        if workers[0].launch.switch("headless") or plan.recipe.router:
            selector["leaderworkerset.sigs.k8s.io/worker-index"] = "0"
    config_map = _object("v1", "ConfigMap", role.name, data={keys[p]: t for p, t in files.items()})
    return [config_map, workload, _service(role.service, selector, deployment.port(leader.launch))]


def _container(plan: Plan, role: Role, processes: list[Process], name: str, image: str) -> Object:
    process, platform = processes[0], deployment.platform(plan)
    folder = f"{MOUNT}/$(LWS_WORKER_INDEX)" if role.spans_nodes else MOUNT
    container: Object = {
        "name": "vllm",
        "image": image,
        "command": ["/bin/sh", f"{folder}/{SERVE}", "--host", "0.0.0.0"],
        "env": _environment(plan, role, processes, name),
        "resources": _resources(process, platform),
        "volumeMounts": [
            {"name": "config", "mountPath": MOUNT, "readOnly": True},
            {"name": "shm", "mountPath": "/dev/shm"},
        ],
    }
    if not process.launch.switch("headless"):
        port = deployment.port(process.launch)
        probe = {"httpGet": {"path": "/health", "port": port}, "periodSeconds": PROBE_SECONDS}
        attempts = deployment.start_seconds(process) // PROBE_SECONDS
        container["ports"] = [{"name": "http", "containerPort": port}]
        container["startupProbe"] = {**probe, "failureThreshold": attempts}
        container["readinessProbe"] = {**probe, "timeoutSeconds": 5}
    if platform == "cpu":  # to bind memory to a NUMA node
        container["securityContext"] = {"capabilities": {"add": ["SYS_NICE"]}}
    return container


def _resources(process: Process, platform: str) -> Object:
    ranks = local_ranks(process.launch)
    if platform != "cpu":
        gpus = {GPU_RESOURCES[platform]: ranks}
        # vLLM's docs ask for two cores and one more for each GPU.
        return {
            "requests": {"cpu": 2 + ranks, "memory": f"{8 + 6 * ranks}Gi", **gpus},
            "limits": gpus,
        }
    if not (host := deployment.cpu_host(process)) or not host.memory_limit_bytes:
        raise UsageError(
            "a CPU pod's requests depend on the machine", "Add --host-file or --detect-hardware."
        )
    limits: Object = {"memory": f"{math.ceil(host.memory_limit_bytes / MIB)}Mi"}
    if host.cpu_quota or len(host.allowed_cpus) < host.logical_cpus:
        limits["cpu"] = f"{round((host.cpu_quota or len(host.allowed_cpus)) * 1000)}m"
    # A whole machine cannot be requested, so leave a core to the system and set no limit.
    return {"requests": {"cpu": max(len(host.allowed_cores) - 1, 1), **limits}, "limits": limits}


def _environment(plan: Plan, role: Role, processes: list[Process], name: str) -> list[Object]:
    needed = {v for process in processes for v in needed_variables(plan, process.server.name)}
    launch = processes[0].launch
    withheld = [d.value for d in launch.decisions.values() if d.origin is Origin.SECRET]
    secrets = {*secret_placeholders(launch), *names_in(withheld)}
    entries: list[Object] = []
    for variable in sorted({"HF_TOKEN", *needed}):
        source: Object = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        if variable in secrets or variable == "HF_TOKEN":
            reference = {
                "name": f"{name}-secrets",
                "key": variable,
                "optional": variable not in needed,
            }
            source = {"valueFrom": {"secretKeyRef": reference}}
        elif role.spans_nodes and re.fullmatch(r"HEAD_IP|\w+_NODE_1", variable):
            source = {"value": "$(LWS_LEADER_ADDRESS)"}
        elif not re.fullmatch(r"HEAD_IP|\w+_NODE_\d+", variable):
            source = {"value": _constant(variable)}
        entries.append({"name": variable, **source})
    return entries


def _constant(variable: str) -> str:
    known = {"IFACE_NAME": "eth0", "ROUTER_HOST": "0.0.0.0", "ROUTER_PORT": str(ROUTER_PORT)}
    if variable.endswith("_RPC_PORT"):
        return str(RPC_PORT)
    if variable not in known:
        raise UsageError(f"nothing in a pod sets ${variable}", f"Add --var {variable}=VALUE.")
    return known[variable]


def _router(plan: Plan, roles: dict[str, Role], name: str) -> list[Object]:
    assert plan.recipe.router
    addresses = {
        f"{group.upper()}_NODE_{index + 1}": f"{role.name}-0-{index}.{role.name}"
        if index
        else role.service
        for group, role in roles.items()
        for index in range(len(role.processes))
    }
    variables = needed_variables(plan, plan.recipe.router.name)
    script = render_launcher(helper_words(plan, plan.recipe.router))
    chosen_port = plan.variables.get("ROUTER_PORT", "")
    port = int(chosen_port) if chosen_port.isdecimal() else ROUTER_PORT
    container = {
        "name": "router",
        "image": ROUTER_IMAGE,
        "command": ["/bin/sh", f"{MOUNT}/{SERVE}"],
        "env": [{"name": v, "value": addresses.get(v) or _constant(v)} for v in variables],
        "ports": [{"name": "http", "containerPort": port}],
        "readinessProbe": {"tcpSocket": {"port": port}},
        "resources": {"requests": {"cpu": 1, "memory": "1Gi"}},
        "volumeMounts": [{"name": "config", "mountPath": MOUNT, "readOnly": True}],
    }
    router = f"{name}-router"
    pod = _pod(router, container, [{"name": "config", "configMap": {"name": router}}], script)
    return [
        _object("v1", "ConfigMap", router, data={SERVE: script}),
        _deployment(router, pod),
        _service(name, {NAME_LABEL: router}, port),
    ]
