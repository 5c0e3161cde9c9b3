"""A pod's own command and probes, on the real CPU build."""

import os
import time
from pathlib import Path

import pytest
import requests
from emitted import container, objects, pod_spec
from support import ROOT, write

from vllm_tune.measure.sweep.process import guarded
from vllm_tune.measure.sweep.server import Server, free_port

pytestmark = pytest.mark.vllm
TOKENS = 200


def lay_out_pod(root):
    """Do as the kubelet does with the ConfigMap, under `root`."""
    data = objects()["ConfigMap", "a"]["data"]
    volumes = {volume["name"]: volume.get("configMap") for volume in pod_spec()["volumes"]}
    for mount in container()["volumeMounts"]:
        place = f"{root}{mount['mountPath']}"
        if volumes[mount["name"]] and "subPath" in mount:
            write(place, data[mount["subPath"]])
        elif volumes[mount["name"]]:
            for item in volumes[mount["name"]]["items"]:
                write(f"{place}/{item['path']}", data[item["key"]])


def test_a_pod_starts_answers_its_probes_and_finishes_its_requests(cli, monkeypatch):
    port, root, log = free_port(), Path("pod").absolute(), Path("pod.log").absolute()
    template = write("chat.jinja", "{{ messages[0].content }}")
    command = (
        f"convert distilgpt2-cpu --detect-hardware --emit kubernetes --name a --set port={port}"
    )
    cli(f"{command} --vllm-version 0.32.0 --set enforce-eager=true --set chat-template={template}"
        # No cgroup holds this pod to its limit, which the fraction is a share of.
        " --set gpu-memory-utilization=0.15")  # fmt: skip
    lay_out_pod(root)
    spec = container()
    shell, script, *arguments = (word.replace("0.0.0.0", "127.0.0.1") for word in spec["command"])
    monkeypatch.setenv("PATH", str(ROOT / ".vllm/cpu/bin"), prepend=os.pathsep)
    monkeypatch.chdir(f"{root}{spec['workingDir']}")
    probes = [spec[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    server = Server(f"http://127.0.0.1:{probes[0]['port']}", log)
    with guarded([shell, f"{root}{script}", *arguments], log) as process:
        deadline = time.monotonic() + 480
        while server.get(probes[0]["path"]) is None:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.5)
        assert all(server.get(probe["path"]) is not None for probe in probes)
        assert "vllm:num_requests_running" in server.get("/metrics")
        body = {"messages": [{"role": "user", "content": "One, two,"}], "max_tokens": TOKENS}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        url = f"{server.url}/v1/chat/completions"
        with requests.post(url, json=body, stream=True, timeout=120) as answer:
            events = filter(None, answer.iter_lines(decode_unicode=True))
            next(events)
            process.terminate()
            *_, usage, end = events
        assert (f'"completion_tokens":{TOKENS}' in usage, end) == (True, "data: [DONE]")
        assert process.wait(60) == 0
    assert "auto_setup=False" in log.read_text()
