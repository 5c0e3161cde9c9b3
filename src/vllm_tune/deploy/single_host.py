"""A Compose file and a systemd unit for one server on one host."""

from typing import Any

from vllm_tune.deploy import deployment
from vllm_tune.deploy.deployment import MOUNT
from vllm_tune.deploy.files import CONFIG, ENV, SERVE, needed_variables
from vllm_tune.deploy.plan import Plan
from vllm_tune.documents import yaml_text
from vllm_tune.errors import UsageError
from vllm_tune.formats.seal import checksum
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import local_ranks
from vllm_tune.units import GIB, format_ids

DEVICES = {"rocm": ["/dev/kfd", "/dev/dri"], "xpu": ["/dev/dri"]}


def _address(launch: Launch) -> str:
    import ipaddress

    text = deployment.published_address(launch).replace("localhost", "127.0.0.1")
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise UsageError(
            "host must be an IP address to be published", "Use --set host=IP."
        ) from None


def _gpus_needed(launch: Launch) -> int | str:
    return "all" if "CUDA_VISIBLE_DEVICES" in launch.env else local_ranks(launch)


def render_compose(plan: Plan, name: str, image: str | None, files: dict[str, str]) -> str:
    process, platform = deployment.only_process(plan, "compose"), deployment.platform(plan)
    launch, port = process.launch, deployment.port(process.launch)
    required = {v: f"${{{v}:?set {v} first}}" for v in needed_variables(plan, process.server.name)}
    health = f"import urllib.request as r; r.urlopen('http://127.0.0.1:{port}/health')"
    service: dict[str, Any] = {
        "image": deployment.image(plan, image).replace("$", "$$"),
        "entrypoint": ["/bin/sh", f"{MOUNT}/{SERVE}"],
        "command": ["--host", "0.0.0.0"],
        "ports": [{"host_ip": _address(launch), "published": str(port), "target": port}],
        "environment": {"HF_TOKEN": None, **required},
        # A changed label makes `docker compose up` recreate the container.
        "labels": {"vllm-tune.config-hash": checksum(files[CONFIG] + files[ENV] + files[SERVE])},
        "volumes": [
            *(f"./{file}:{MOUNT}/{file}:ro" for file in (CONFIG, ENV, SERVE)),
            "cache:/root/.cache",
        ],
        "shm_size": f"{deployment.shm_bytes(launch) // GIB}g",
        "restart": "unless-stopped",
        "healthcheck": {
            "test": ["CMD", "python3", "-c", health],
            "start_period": f"{deployment.start_seconds(process)}s",
        },
    }
    if platform == "cuda":
        gpus = {"driver": "nvidia", "count": _gpus_needed(launch), "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
    elif platform in DEVICES:
        service |= {"devices": DEVICES[platform], "group_add": ["video"]}
    else:
        service["cap_add"] = ["SYS_NICE"]  # to bind memory to a NUMA node
    if host := deployment.cpu_host(process):
        is_confined = len(host.allowed_cpus) < host.logical_cpus
        limits = {
            "mem_limit": host.memory_limit_bytes,
            "cpus": host.cpu_quota,
            "cpuset": is_confined and format_ids(host.allowed_cpus),
        }
        service |= {key: limit for key, limit in limits.items() if limit}
    return yaml_text.dump({"services": {name: service}, "volumes": {"cache": {}}})


def render_systemd(plan: Plan, name: str) -> str:
    process = deployment.only_process(plan, "systemd")
    folder = f"{MOUNT}/{name}"
    limits = ""
    if host := deployment.cpu_host(process):
        limits += f"MemoryMax={host.memory_limit_bytes}\n" if host.memory_limit_bytes else ""
        limits += f"CPUQuota={host.cpu_quota * 100:.0f}%\n" if host.cpu_quota else ""
        is_confined = len(host.allowed_cpus) < host.logical_cpus
        limits += f"AllowedCPUs={format_ids(host.allowed_cpus)}\n" if is_confined else ""
    variables = ", ".join(dict.fromkeys(["HF_TOKEN", *needed_variables(plan, process.server.name)]))
    return f"""\
# Copy this folder to {folder}, and add a system user named vllm.
[Unit]
Description=vLLM server {name}
Wants=network-online.target
After=network-online.target

[Service]
User=vllm
StateDirectory=vllm
WorkingDirectory={folder}
Environment=HOME=/var/lib/vllm PATH=/opt/vllm/bin:/usr/local/bin:/usr/bin:/bin
# For {variables}, and for PATH if vLLM is elsewhere. Keep it out of git.
EnvironmentFile=-{folder}/secrets.env
ExecStart=/bin/sh {folder}/{SERVE} --host {_address(process.launch).replace("%", "%%")}
Restart=on-failure
RestartSec=10
NoNewPrivileges=yes
LimitNOFILE=65536
{limits}
[Install]
WantedBy=multi-user.target
"""
