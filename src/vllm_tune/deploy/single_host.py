"""A Compose file and a systemd unit for one server on one host."""

import ipaddress
import os
import posixpath
from collections.abc import Iterator
from typing import Any

from vllm_tune.deploy import deployment as common
from vllm_tune.deploy.confinement import is_confined
from vllm_tune.deploy.deployment import CACHE, MOUNT, Deployment
from vllm_tune.deploy.files import CONFIG, ENV, SERVE, needed_variables, render_files
from vllm_tune.deploy.images import choose_image, working_folder
from vllm_tune.deploy.output import Rendered
from vllm_tune.deploy.paths import Kind, NamedPath, named_paths
from vllm_tune.documents import yaml_text
from vllm_tune.errors import UsageError
from vllm_tune.formats.seal import checksum
from vllm_tune.hardware.host import Host
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import local_ranks
from vllm_tune.units import format_ids

DEVICES = {"rocm": ["/dev/kfd", "/dev/dri"], "xpu": ["/dev/dri"]}
HEALTH_CHECKS = {
    "http": "import urllib.request as r; r.urlopen('http://127.0.0.1:{port}/health')",
    # The certificate is for the server's public name.
    "https": "import ssl, urllib.request as r; "
    "r.urlopen('https://127.0.0.1:{port}/health', context=ssl._create_unverified_context())",
    None: "import socket; socket.create_connection(('127.0.0.1', {port}))",
}


def _address(launch: Launch) -> str:
    """Loopback, unless the user set `host` themselves."""
    text = launch.text("host", "localhost") if launch.is_pinned("host") else "localhost"
    try:
        return str(ipaddress.ip_address(text.replace("localhost", "127.0.0.1")))
    except ValueError:
        raise UsageError(
            "host must be an IP address to be published", "Use --set host=IP."
        ) from None


def _memory_nodes(host: Host) -> list[int]:
    """The nodes that the plan may allocate on; empty if that is all of them."""
    allowed = [node.id for node in host.memory_nodes]
    return allowed if any(n.memory_bytes and n.id not in allowed for n in host.numa_nodes) else []


def _literal(text: str) -> str:
    """Compose would read `$` as the start of a variable."""
    return text.replace("$", "$$")


def render_compose(deployment: Deployment) -> Rendered:
    plan, process = deployment.plan, deployment.only_process("compose")
    launch, port, image = process.launch, process.launch.port, choose_image(deployment)
    required = {v: f"${{{v}:?set {v} first}}" for v in needed_variables(plan, process.server.name)}
    paths = named_paths(deployment, launch)
    service: dict[str, Any] = {
        "image": _literal(image.name),
        "entrypoint": ["/bin/sh", f"{MOUNT}/{SERVE}"],
        "command": common.serve_arguments(launch, image.release),
        "ports": [{"host_ip": _address(launch), "published": str(port), "target": port}],
        "environment": {"HF_TOKEN": None, **required, **deployment.start_variables(launch)},
        # A changed label makes `docker compose up` recreate the container.
        "labels": {
            "vllm-tune.config-hash": checksum("".join(render_files(plan, "", True).values()))
        },
        "volumes": [
            *(f"./{file}:{MOUNT}/{file}:ro" for file in (CONFIG, ENV, SERVE)),
            f"cache:{CACHE}",
            *(_bind_mount(deployment, path) for path in paths if _is_mounted(path)),
        ],
        "shm_size": f"{common.shm_gib(process)}g",
        "restart": "unless-stopped",
        "stop_grace_period": f"{common.stop_seconds(launch)}s",
        "healthcheck": {
            "test": [
                "CMD",
                "python3",
                "-c",
                HEALTH_CHECKS[common.scheme(launch)].format(port=port),
            ],
            "start_period": f"{deployment.start_seconds}s",
        },
    }
    if any(path.is_relative for path in paths):
        service["working_dir"] = working_folder(deployment)
    service |= _compose_devices(deployment, launch)
    if deployment.cpu_host and (nodes := _memory_nodes(deployment.cpu_host)):
        # Compose has no key for a cpuset's memory nodes, so vLLM is told of them.
        service["environment"]["CPU_VISIBLE_MEMORY_NODES"] = ",".join(map(str, nodes))
    document = {"services": {deployment.name: service}, "volumes": {"cache": {}}}
    return Rendered(
        {"compose.yml": yaml_text.dump(document)}, (*image.notes, *_compose_needs(paths))
    )


def _compose_devices(deployment: Deployment, launch: Launch) -> dict[str, Any]:
    if deployment.platform == "cuda":
        count = "all" if "CUDA_VISIBLE_DEVICES" in launch.env else local_ranks(launch)
        gpus = {"driver": "nvidia", "count": count, "capabilities": ["gpu"]}
        return {"deploy": {"resources": {"reservations": {"devices": [gpus]}}}}
    if deployment.platform in DEVICES:
        return {"devices": DEVICES[deployment.platform], "group_add": ["video"]}
    keys: dict[str, Any] = {"cap_add": ["SYS_NICE"]}  # to bind memory to a NUMA node
    if host := deployment.cpu_host:
        keys["mem_limit"], keys["cpus"] = host.memory_limit_bytes, host.cpu_quota
        keys["cpuset"] = format_ids(host.allowed_cpus) if is_confined(host) else None
    return {key: value for key, value in keys.items() if value}


def _is_mounted(path: NamedPath) -> bool:
    return path.is_trusted and path.kind not in (Kind.EXAMPLE, Kind.OTHER)


def _bind_mount(deployment: Deployment, path: NamedPath) -> dict[str, Any]:
    source = path.written
    if path.is_relative:
        source = os.path.relpath(path.found or deployment.folder / source, deployment.folder)
        source = os.path.join(os.curdir, source)
    is_cache = path.kind is Kind.CACHE
    return {
        "type": "bind",
        "source": _literal(source),
        "target": _literal(path.inside),
        "read_only": not is_cache,
        # Or Docker would put an empty folder in place of what is missing.
        "bind": {"create_host_path": is_cache},
    }


def _compose_needs(paths: list[NamedPath]) -> Iterator[str]:
    for path in paths:
        if _is_mounted(path) and not path.found and path.kind is not Kind.CACHE:
            where = "beside compose.yml" if path.is_relative else "on the Docker host"
            yield f"{path}, which must exist {where}."
        elif not _is_mounted(path) and path.kind is not Kind.EXAMPLE:
            yield f"{path}, which is not mounted. If it must be, add it in compose.override.yml."


def render_systemd(deployment: Deployment) -> Rendered:
    name, process = deployment.name, deployment.only_process("systemd")
    launch, folder = process.launch, f"{MOUNT}/{name}"
    needed = needed_variables(deployment.plan, process.server.name)
    variables = ", ".join(dict.fromkeys(["HF_TOKEN", *needed]))
    release = deployment.plan.table.version
    arguments = " ".join(common.serve_arguments(launch, release, _address(launch)))
    paths = named_paths(deployment, launch)
    waits = "".join(f"RequiresMountsFor={_quoted(p.written)}\n" for p in paths if not p.is_relative)
    own = "".join(f" {key}={value}" for key, value in deployment.start_variables(launch).items())
    unit = f"""\
# Copy this folder to {folder}, and add a system user named vllm.
[Unit]
Description=vLLM server {name}
Wants=network-online.target
After=network-online.target
{waits}
[Service]
User=vllm
StateDirectory=vllm
WorkingDirectory={folder}
Environment=HOME=/var/lib/vllm PATH=/opt/vllm/bin:/usr/local/bin:/usr/bin:/bin{own}
# For {variables}, and for PATH if vLLM is elsewhere. Keep it out of git.
EnvironmentFile=-{folder}/secrets.env
ExecStart=/bin/sh {folder}/{SERVE} {arguments.replace("%", "%%")}
Restart=always
RestartSec=10
# SIGTERM goes to the API server alone, so that its workers can finish the requests in flight.
KillMode=mixed
TimeoutStopSec={common.stop_seconds(launch)}
NoNewPrivileges=yes
LimitNOFILE=65536
{"".join(_unit_limits(deployment))}
[Install]
WantedBy=multi-user.target
"""
    notes = (
        f"{path}, which the user vllm must find at {posixpath.join(folder, path.written)}."
        for path in paths
    )
    return Rendered({f"{name}.service": unit}, (*notes, *common.drain_notes(launch, release)))


def _quoted(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _unit_limits(deployment: Deployment) -> Iterator[str]:
    if deployment.platform in DEVICES:
        yield "SupplementaryGroups=video render\n"
    if not (host := deployment.cpu_host):
        return
    if host.memory_limit_bytes:
        yield f"MemoryMax={host.memory_limit_bytes}\n"
    if host.cpu_quota:
        yield f"CPUQuota={host.cpu_quota * 100:.0f}%\n"
    if is_confined(host):
        yield f"AllowedCPUs={format_ids(host.allowed_cpus)}\n"
    if nodes := _memory_nodes(host):
        yield f"AllowedMemoryNodes={format_ids(nodes)}\n"
