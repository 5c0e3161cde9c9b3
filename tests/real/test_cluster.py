"""Our Kubernetes files, judged by a real API server and scheduler on loopback."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest
import yaml
from emitted import objects, pod_spec, templates
from support import MULTI_NODE, PREFILL_DECODE, ROOT, host_file, rendering, serve, write

from vllm_tune.documents import yaml_text
from vllm_tune.measure.sweep.process import guarded
from vllm_tune.measure.sweep.server import free_port

pytestmark = pytest.mark.vllm
TOOLS = Path(os.environ.get("TEST_CLUSTER", ROOT / ".vllm/cluster")) / "bin"
LWS_CRD = os.environ.get("LWS_CRD", Path(__file__).with_name("leader_worker_set.yml"))


def nodes_of(head, worker):
    return MULTI_NODE | {"head_argv": serve(head), "worker_argvs": [serve(worker)]}


SPANNING = "--nnodes 2 --master-addr $HEAD_IP --node-rank"
REPLICATED = "--data-parallel-size-local {} --data-parallel-address $HEAD_IP"
STRATEGIES = {
    "single_node_tp": rendering("-tp 8 --chat-template examples/tools.jinja", "mi300x"),
    "single_node_tep": rendering("-tp 2 -ep --ssl-keyfile k.pem --ssl-certfile c.pem", "b300"),
    "single_node_dep": rendering("-dp 2 -ep --tool-parser-plugin p.py --tokenizer /t", "b60"),
    "multi_node_tp": MULTI_NODE,
    **{
        name: nodes_of(f"{layout} {SPANNING} 0", f"{layout} {SPANNING} 1 --headless")
        for name, layout in {
            "multi_node_tep": "-tp 16 -ep",
            "multi_node_tp_pp": "-tp 8 -pp 2",
        }.items()
    },
    **{
        name: nodes_of(layout, f"{layout} --data-parallel-start-rank 1 {balance}")
        for name, layout, balance in [
            ("multi_node_dep", f"-dp 2 -ep {REPLICATED.format(1)}", "--data-parallel-hybrid-lb"),
            ("multi_node_tp_dp", f"-tp 8 -dp 2 {REPLICATED.format(1)}", "--headless"),
        ]
    },
    "pd_cluster": PREFILL_DECODE,
}


def eventually(answer, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := answer()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return found


def control_plane(home):
    """The commands that start it, and its kubeconfig."""
    store, peers, port = (
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        free_port(),
    )
    key, tokens = home / "accounts.key", write(home / "tokens.csv", "test,admin,1,system:masters")
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "test"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig = write(home / "kubeconfig", config)
    return kubeconfig, {
        "etcd": f"--data-dir {home}/data --listen-client-urls {store}"
        f" --advertise-client-urls {store} --listen-peer-urls {peers} --unsafe-no-fsync",
        "kube-apiserver": f"--etcd-servers {store} --bind-address 127.0.0.1 --secure-port {port}"
        f" --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir {home}"
        f" --token-auth-file {tokens} --service-account-issuer test"
        f" --service-account-key-file {key}"
        f" --service-account-signing-key-file {key} --service-cluster-ip-range 10.96.0.0/16"
        " --disable-admission-plugins ServiceAccount,TaintNodesByCondition",
        "kube-scheduler": f"--kubeconfig {kubeconfig} --secure-port 0 --leader-elect=false",
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    home = tmp_path_factory.mktemp("cluster")
    kubeconfig, programs = control_plane(home)

    def run(words, *documents, check=True):
        command = [
            TOOLS / "kubectl",
            "--kubeconfig",
            kubeconfig,
            "--cache-dir",
            home,
            *words.split(),
        ]
        result = subprocess.run(
            command, input=yaml_text.dump(*documents), capture_output=True, text=True
        )
        assert not check or (result.returncode, result.stderr) == (0, "")
        return result.stdout

    with contextlib.ExitStack() as stack:
        for name, words in programs.items():
            stack.enter_context(guarded([TOOLS / name, *words.split()], home / f"{name}.log"))
            if name == "kube-apiserver":
                eventually(lambda: run("get namespace default", check=False))
        run(f"create -f {LWS_CRD}")
        eventually(lambda: run("wait --for condition=Established crd --all", check=False))
        yield run


ADMIT = "create --dry-run=server --validate=strict --warnings-as-errors -f -"


def as_pod(template, name):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": template["spec"]}


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("strategy", [*STRATEGIES, "cpu"])
def test_every_strategy_is_admitted(cli, kubectl, strategy, replicas):
    if strategy == "cpu":
        source = f"llama-3.1-8b-xeon6 --host-file {host_file()}"
    else:
        source = write("r.json", STRATEGIES[strategy])
    assert cli(f"convert {source} --emit kubernetes --replicas {replicas}").status == 0
    written = list(objects().values())
    pods = [as_pod(t, f"pod-{n}") for n, t in enumerate(t for o in written for t in templates(o))]
    assert len(kubectl(ADMIT, *written, *pods).splitlines()) == len(written) + len(pods)


def test_the_api_server_is_strict(cli, kubectl):
    cli("convert --emit kubernetes", write("r.json", MULTI_NODE))
    group = objects()["LeaderWorkerSet", "model"]
    group["spec"]["replica"] = 2
    assert not kubectl(ADMIT, group, check=False)


def test_the_examples_overlay_builds_on_our_base(kubectl):
    overlay = ROOT / "examples/deployment-repo/overlays/production"
    built = list(
        yaml.safe_load_all(subprocess.check_output([TOOLS / "kustomize", "build", overlay]))
    )
    kubectl("create namespace inference")
    assert kubectl(ADMIT, *built)
    for wanted in ("namespace: inference", "storageClassName: shared", "rdma/ib", "IPC_LOCK"):
        assert wanted in yaml.dump_all(built)


def test_the_scheduler_puts_a_pod_only_on_the_gpu_that_it_was_fitted_to(cli, kubectl):
    def add_node(name, product):
        room = {"cpu": 64, "memory": "512Gi", "pods": 10, "nvidia.com/gpu": 8}
        node = {
            "apiVersion": "v1",
            "kind": "Node",
            "status": {"capacity": room, "allocatable": room},
        }
        node["metadata"] = {"name": name, "labels": {"nvidia.com/gpu.product": product}}
        node["spec"] = {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]}
        kubectl("create -f -", node)

    cli("convert qwen3-8b-h100 --gpu h100 --emit kubernetes --name a")
    add_node("small", "NVIDIA-L4")
    # Nothing here provisions the cache's volume.
    spec = pod_spec() | {"volumes": [{"name": v["name"]} for v in pod_spec()["volumes"]]}
    kubectl("create -f -", as_pod({"spec": spec}, "a"))
    reason = eventually(lambda: kubectl("get pod a -o jsonpath={.status.conditions[0].message}"))
    assert "node affinity" in reason
    add_node("large", "NVIDIA-H100-80GB-HBM3")
    assert eventually(lambda: kubectl("get pod a -o jsonpath={.spec.nodeName}")) == "large"
