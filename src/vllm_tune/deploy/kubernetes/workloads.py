"""A workload for each role, the router in front of them, and how they roll."""

from collections.abc import Iterator

from vllm_tune.deploy import deployment as common
from vllm_tune.deploy.deployment import MOUNT, Deployment
from vllm_tune.deploy.files import SERVE, helper_words, needed_variables
from vllm_tune.deploy.images import choose_image, working_folder
from vllm_tune.deploy.kubernetes import pods
from vllm_tune.deploy.kubernetes.nodes import placement
from vllm_tune.deploy.kubernetes.objects import NAME_LABEL, Object, Role, named, selecting
from vllm_tune.deploy.kubernetes.storage import Storage, cache_claim
from vllm_tune.deploy.output import Rendered
from vllm_tune.deploy.paths import named_paths
from vllm_tune.deploy.plan import Process
from vllm_tune.documents import yaml_text
from vllm_tune.errors import CannotRunError
from vllm_tune.formats.scripts import render_launcher
from vllm_tune.formats.seal import checksum
from vllm_tune.settings.ranks import BIND, bound_cpus

OBJECTS = "kubernetes.yml"
KUSTOMIZATION = {
    "apiVersion": "kustomize.config.k8s.io/v1beta1",
    "kind": "Kustomization",
    "resources": [OBJECTS],
}
ROUTER_IMAGE = "vllm/vllm-router:v0.1.17"
WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"
CONFIG_MOUNT = {"name": "config", "mountPath": MOUNT, "readOnly": True}
# One replica at a time, on the devices that the old one frees. A surge would wait for ever on a
# full cluster, or for a volume that another node holds.
ROLLING = {"maxSurge": 0, "maxUnavailable": 1}
IMAGE_PULL_SECONDS = 600


def render_kubernetes(deployment: Deployment) -> Rendered:
    plan, name = deployment.plan, deployment.name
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
    objects: list[Object] = []
    notes: list[str] = []
    for role in roles.values():
        storage = Storage(deployment, config_map=role.name)
        for path in named_paths(deployment, role.processes[0].launch):
            storage.provide(path)
        objects += _role(deployment, role, storage)
        notes += storage.notes
    if plan.recipe.router:
        objects += _router(deployment, roles)
    texts = {
        OBJECTS: yaml_text.dump(*objects, cache_claim(deployment)),
        "kustomization.yaml": yaml_text.dump(KUSTOMIZATION),
    }
    return Rendered(texts, (*_needs(deployment), *notes))


def _needs(deployment: Deployment) -> Iterator[str]:
    yield from choose_image(deployment).notes
    yield from filter(None, [placement(deployment).note])
    claim, launch = cache_claim(deployment), deployment.plan.processes[0].launch
    if "ReadWriteMany" in claim["spec"]["accessModes"]:
        name = claim["metadata"]["name"]
        yield f"Pods share the claim {name}, so its storage class must offer ReadWriteMany."
    if deployment.replicas == 1:
        yield "One replica is down while it is replaced. --replicas 2 keeps serving."
    if deployment.cpu_host and launch.is_pinned(BIND) and bound_cpus(launch):
        yield f"A pod cannot choose its cores, so it keeps only the thread count of {BIND}."


def _role(deployment: Deployment, role: Role, storage: Storage) -> Iterator[Object]:
    files = pods.pod_files(deployment, role)
    data = {_key(path): text for path, text in files.items()} | storage.embedded
    yield named("v1", "ConfigMap", role.name, data=data)

    def template(processes: list[Process]) -> Object:
        items = [{"key": _key(path), "path": path} for path in files]
        config = {"configMap": {"name": role.name, "items": items}}
        return _server_pod(deployment, role, processes, config, storage, "".join(data.values()))

    leader, *workers = role.processes
    if workers:
        yield _leader_worker_set(deployment, role, template([leader]), template(workers))
    else:
        yield _deployment(deployment, role.name, template([leader]))
    yield from _services(deployment, role)
    yield from _disruption_budget(deployment, role.name, len(role.processes))


def _key(path: str) -> str:
    return path.replace("/", "-")


def _server_pod(
    deployment: Deployment,
    role: Role,
    processes: list[Process],
    config: Object,
    storage: Storage,
    content: str,
) -> Object:
    launch = processes[0].launch
    shm = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{common.shm_gib(processes[0])}Gi"}}
    container = pods.container(deployment, role, processes)
    container["volumeMounts"] = [
        CONFIG_MOUNT,
        {"name": "shm", "mountPath": "/dev/shm"},
        *storage.mounts,
    ]
    if any(path.is_relative for path in named_paths(deployment, launch)):
        container["workingDir"] = working_folder(deployment)
    volumes = {"config": config, "shm": shm, **storage.volumes}
    pod = _pod(deployment, role.name, container, volumes, content)
    pod["spec"] |= placement(deployment).spec
    pod["spec"]["terminationGracePeriodSeconds"] = pods.grace_seconds(launch)
    if not launch.switch("headless") and (scheme := common.scheme(launch)):
        scrape = {
            "scrape": "true",
            "port": launch.port,
            "path": "/metrics",
            "scheme": scheme,
        }
        pod["metadata"]["annotations"] |= {f"prometheus.io/{k}": str(v) for k, v in scrape.items()}
    return pod


def _pod(
    deployment: Deployment, name: str, container: Object, volumes: dict[str, Object], content: str
) -> Object:
    container.setdefault("securityContext", {})["allowPrivilegeEscalation"] = False
    spec: Object = {
        # Service links become variables such as VLLM_PORT, which vLLM misreads.
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "containers": [container],
        "volumes": [{"name": volume, **source} for volume, source in volumes.items()],
    }
    if deployment.replicas > 1:
        spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname"}
        spread |= {"whenUnsatisfiable": "ScheduleAnyway", "labelSelector": selecting(name)}
        spec["topologySpreadConstraints"] = [spread]
    annotations = {"vllm-tune/config-hash": checksum(content)}
    return {"metadata": {"labels": {NAME_LABEL: name}, "annotations": annotations}, "spec": spec}


def _deployment(deployment: Deployment, name: str, template: Object) -> Object:
    spec = {
        "replicas": deployment.replicas,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": ROLLING},
        "progressDeadlineSeconds": IMAGE_PULL_SECONDS + deployment.start_seconds,
        "selector": selecting(name),
        "template": template,
    }
    return named("apps/v1", "Deployment", name, spec=spec)


def _leader_worker_set(
    deployment: Deployment, role: Role, leader: Object, worker: Object
) -> Object:
    spec = {
        "replicas": deployment.replicas,
        "rolloutStrategy": {"type": "RollingUpdate", "rollingUpdateConfiguration": ROLLING},
        "leaderWorkerTemplate": {
            "size": len(role.processes),
            "restartPolicy": "RecreateGroupOnPodRestart",
            "leaderTemplate": leader,
            "workerTemplate": worker,
        },
    }
    return named("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", role.name, spec=spec)


def _disruption_budget(deployment: Deployment, name: str, size: int = 1) -> Iterator[Object]:
    """None for a lone replica, where it could only block a node's drain."""
    if deployment.replicas > 1:
        # A group's pods have several owners, and `maxUnavailable` needs one to count from.
        limit = (
            {"minAvailable": deployment.replicas * size - 1} if size > 1 else {"maxUnavailable": 1}
        )
        spec = {**limit, "selector": selecting(name), "unhealthyPodEvictionPolicy": "AlwaysAllow"}
        yield named("policy/v1", "PodDisruptionBudget", name, spec=spec)


def _service(name: str, selector: Object, port: int) -> Object:
    ports = [{"name": "http", "port": port, "targetPort": port}]
    return named("v1", "Service", name, spec={"selector": selector, "ports": ports})


def _services(deployment: Deployment, role: Role) -> Iterator[Object]:
    """One for all the pods that serve; behind a router, one for each place in a group."""
    serving = [
        i for i, process in enumerate(role.processes) if not process.launch.switch("headless")
    ]
    selector, port = {NAME_LABEL: role.name}, role.processes[0].launch.port
    if role.spans_nodes and (len(serving) == 1 or deployment.plan.recipe.router):
        for index in serving:
            yield _service(role.service(index), {**selector, WORKER_INDEX: str(index)}, port)
    else:
        yield _service(role.service(), selector, port)


def _router(deployment: Deployment, roles: dict[str, Role]) -> Iterator[Object]:
    plan, name = deployment.plan, f"{deployment.name}-router"
    assert plan.recipe.router
    addresses = {
        f"{group.upper()}_NODE_{index + 1}": role.service(index)
        for group, role in roles.items()
        for index in range(len(role.processes))
    }
    variables = needed_variables(plan, plan.recipe.router.name)
    script = render_launcher(helper_words(plan, plan.recipe.router))
    chosen_port = plan.variables.get("ROUTER_PORT", "")
    port = int(chosen_port) if chosen_port.isdecimal() else pods.ROUTER_PORT
    container = {
        "name": "router",
        "image": ROUTER_IMAGE,
        "command": ["/bin/sh", f"{MOUNT}/{SERVE}"],
        "env": [{"name": v, "value": addresses.get(v) or pods.constant(v)} for v in variables],
        "ports": [{"name": "http", "containerPort": port}],
        # It opens its port only once the servers answer.
        **pods.probes(port, None, deployment.start_seconds),
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(pods.UNLIST_SECONDS)]}}},
        "resources": {"requests": {"cpu": 1, "memory": "1Gi"}},
        "volumeMounts": [CONFIG_MOUNT],
    }
    pod = _pod(deployment, name, container, {"config": {"configMap": {"name": name}}}, script)
    pod["spec"]["terminationGracePeriodSeconds"] = pods.grace_seconds(plan.processes[0].launch)
    yield named("v1", "ConfigMap", name, data={SERVE: script})
    yield _deployment(deployment, name, pod)
    yield _service(deployment.name, {NAME_LABEL: name}, port)
    yield from _disruption_budget(deployment, name)
