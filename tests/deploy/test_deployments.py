import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from support import MULTI_NODE, PREFILL_DECODE, host_file, pod, read_config, rendering, write


def objects():
    return {
        (o["kind"], o["metadata"]["name"]): o
        for o in yaml.safe_load_all(Path("kubernetes.yml").read_text())
    }


def env_of(template):
    return {
        v["name"]: v.get("value", v.get("valueFrom"))
        for v in template["spec"]["containers"][0]["env"]
    }


def test_a_gpu_server(cli):
    command = (
        "convert qwen3-8b-h100 --gpu h100:2 --set tp=2 --emit kubernetes --name vllm --set "
        "api-key=k"
    )
    cli(command)
    template = objects()["Deployment", "vllm-server"]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert container["image"] == "vllm/vllm-openai:v0.36.0"
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert env_of(template)["VLLM_API_KEY"]["secretKeyRef"]["optional"] is False
    assert template["spec"]["enableServiceLinks"] is False
    assert (
        yaml.safe_load(objects()["ConfigMap", "vllm-server"]["data"]["config.yml"]) == read_config()
    )
    cli(f"{command} --set seed=1")
    assert (
        objects()["Deployment", "vllm-server"]["spec"]["template"]["metadata"]
        != template["metadata"]
    )


@pytest.mark.parametrize("files", [{}, pod(64, 16)], ids=["bare", "pod"])
def test_a_cpu_pods_limit_is_the_one_that_was_planned_for(cli, files):
    cli(
        "convert llama-3.1-8b-xeon6 --emit kubernetes --name a --host-file",
        host_file(nodes=1, files=files),
    )
    resources = objects()["Deployment", "a"]["spec"]["template"]["spec"]["containers"][0][
        "resources"
    ]
    limit_gib = int(resources["limits"]["memory"].removesuffix("Mi")) / 1024
    assert 64 <= limit_gib < 128
    assert read_config()["gpu-memory-utilization"] * limit_gib < limit_gib - 2
    assert resources["limits"].get("cpu") == ("16000m" if files else None)


def test_nodes_become_a_leader_worker_set(cli):
    cli("convert --emit kubernetes", write("r.json", MULTI_NODE))
    group = objects()["LeaderWorkerSet", "model"]["spec"]["leaderWorkerTemplate"]
    assert group["size"] == 2
    assert env_of(group["workerTemplate"])["HEAD_IP"] == "$(LWS_LEADER_ADDRESS)"
    assert "startupProbe" not in group["workerTemplate"]["spec"]["containers"][0]


def test_prefill_and_decode_get_a_router_that_knows_them(cli):
    cli("convert --emit kubernetes", write("r.json", PREFILL_DECODE))
    addresses = env_of(objects()["Deployment", "model-router"]["spec"]["template"])
    assert ("Service", addresses["PREFILL_NODE_1"]) in objects()
    assert addresses["DECODE_NODE_2"] == "model-decode-0-1.model-decode"


@pytest.mark.parametrize(
    "recipe", [rendering(), MULTI_NODE, PREFILL_DECODE], ids=["one", "nodes", "roles"]
)
def test_kubernetes_schemas_accept_the_objects(cli, recipe):
    validator = pytest.importorskip("kubernetes_validate")
    cli("convert --emit kubernetes", write("r.json", recipe))
    for (kind, _), found in objects().items():
        if kind == "LeaderWorkerSet":  # its templates are ordinary pod templates
            group = found["spec"]["leaderWorkerTemplate"]
            parts = [
                {
                    "apiVersion": "v1",
                    "kind": "PodTemplate",
                    "metadata": found["metadata"],
                    "template": group[key],
                }
                for key in ("leaderTemplate", "workerTemplate")
            ]
        else:
            parts = [found]
        for part in parts:
            validator.validate(part, validator.latest_version(), strict=True)


def test_ports_are_published_on_loopback_unless_the_user_says_otherwise(cli):
    write("r.json", rendering("--host 0.0.0.0"))
    for options, address in (("", "127.0.0.1"), ("--set host=0.0.0.0", "0.0.0.0")):
        cli(f"convert r.json --emit compose --emit systemd {options}")
        assert read_config("compose.yml")["services"]["model"]["ports"][0]["host_ip"] == address
        assert f"--host {address}\n" in Path("model.service").read_text()


@pytest.mark.parametrize(
    ("kind", "command"),
    [("compose", "docker-compose config -q"), ("systemd", "systemd-analyze verify ./a.service")],
)
@pytest.mark.parametrize("recipe", ["qwen3-8b-h100", "qwen3-8b-xeon6 --host-file host.json"])
def test_real_tools_accept_the_files(cli, kind, command, recipe):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command.split()[0]} is not installed")
    host_file(nodes=1, files=pod(64, 4))
    assert cli(f"convert {recipe} --emit {kind} --name a").status == 0
    checked = subprocess.run(command.split(), capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")
