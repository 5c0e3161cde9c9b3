import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from emitted import container, objects, pod_spec
from support import (
    MULTI_NODE,
    PREFILL_DECODE,
    host_file,
    llama,
    model_folder,
    pod,
    read_config,
    rendering,
    sourced,
    sysroot,
    web_server,
    write,
)

from vllm_tune.deploy.kubernetes.bind_ranks import shell_lines
from vllm_tune.deploy.kubernetes.pods import BINDING_VARIABLES
from vllm_tune.formats.launches.meaning import meaning
from vllm_tune.formats.launches.survey import survey
from vllm_tune.settings.flags import load_table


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
    (server,) = template["spec"]["containers"]
    assert server["image"] == "vllm/vllm-openai:v0.36.0"
    assert server["resources"]["limits"] == {"nvidia.com/gpu": 2}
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


def test_a_cpu_pod_keeps_the_limits_of_its_host_file(cli):
    cli(
        "convert llama-3.1-8b-xeon6 --emit kubernetes --name a --host-file",
        host_file(nodes=1, files=pod(64, 6)),
    )
    limits = {"cpu": "6000m", "memory": "65536Mi"}
    assert container()["resources"] == {"requests": limits, "limits": limits}
    assert read_config()["gpu-memory-utilization"] * 64 < 62


def test_a_cpu_pod_grows_until_it_meets_its_objectives(cli):
    cpus = []
    for load in ("--target-qps 0.1", "--target-qps 5 --tpot-sla-ms 100"):
        cli(f"convert smollm2-cpu --cpu xeon6 --emit kubernetes --name a {load}")
        cpus.append(int(container()["resources"]["limits"]["cpu"].removesuffix("m")))
    assert cpus[0] < cpus[1]


def test_a_cpu_pod_asks_for_no_node_that_it_leaves_idle(cli):
    layout = "--set tp=2 --set dp=1"
    cli(f"convert qwen3-8b-xeon6 --host-file {host_file()} {layout} --emit kubernetes --name a")
    assert container()["resources"]["requests"]["cpu"] == "32000m"


def test_a_small_model_asks_for_little_of_a_large_machine(cli):
    cli("convert smollm2-cpu --emit kubernetes --name a --host-file", host_file(cores=43))
    limits = container()["resources"]["limits"]
    assert int(limits["cpu"].removesuffix("m")) <= 16_000
    assert int(limits["memory"].removesuffix("Mi")) <= 16 * 1024
    assert "cpu-cpuid.AMXBF16" in str(pod_spec()["affinity"])


@pytest.mark.parametrize(
    "options", ["--set tp=2", "--set tp=2 --env VLLM_CPU_OMP_THREADS_BIND=8-14|16-22"]
)
def test_a_pod_is_given_no_core_ids(cli, options):
    command = f"convert llama-3.1-8b-xeon6 --emit kubernetes --name a {options} --host-file"
    assert cli(command, host_file(cpuless=[0])).status == 0
    files = objects()["ConfigMap", "a"]["data"]
    assert "THREADS_BIND" not in files["env.sh"] and "MEMORY_NODES" not in files["env.sh"]
    assert "bind_ranks.py" in files["serve.sh"]
    checked = cli("check kubernetes.yml --format json --host-file host.json")
    assert "auto-binding-misplaces" not in checked.codes


@pytest.mark.parametrize(
    ("cpus", "requested", "ranks", "binding", "nodes"),
    [
        ("16-31,64-79", 32, 2, "16,17,18,19,20,21,22|24,25,26,27,28,29,30", "2,3"),
        ("40-47,88-95", 16, 2, "40,41,42,43|44,45,46,47", "5,5"),
        ("0-95", 32, 2, "8,9,10,11,12,13,14|16,17,18,19,20,21,22", "1,2"),
        ("0-95", 16, 1, "nobind", "1"),
    ],
    ids=["its own nodes", "one node", "shared, past a busy node", "shared, one rank"],
)
def test_a_pod_binds_to_the_cores_that_it_finds(cpus, requested, ranks, binding, nodes):
    files = {
        "proc/self/status": f"Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t0-5\n",
        "sys/devices/system/node/node0/meminfo": "MemTotal: 134217728 kB\nAnonPages: 9 kB",
    }
    lines = shell_lines(ranks, 7, requested, Path(sysroot("root", files=files)))
    env = sourced(write("bound.sh", f"taskset() {{ :; }}\n{lines}export cores nodes"))
    assert (env["cores"], env["nodes"]) == (binding, nodes)


def test_the_all_reduce_has_room_in_shared_memory(cli):
    host = host_file(nodes=2, cores=192)
    sizes = []
    for layout in ("tp=1 --set dp=2", "tp=2"):
        cli(f"convert llama-3.1-8b-xeon6 --emit compose --name a --host-file {host} --set {layout}")
        sizes.append(int(read_config("compose.yml")["services"]["a"]["shm_size"].removesuffix("g")))
    assert (sizes[1] - sizes[0]) * 1024 >= 4 * 2 * 191


def test_the_allowed_memory_nodes_survive(cli):
    status = {"proc/self/status": "Cpus_allowed_list:\t24-47\nMems_allowed_list:\t3-5\n"}
    command = f"convert llama-3.1-8b-xeon6 --name a --host-file {host_file(files=status)} --emit"
    cli(command, "compose")
    service = read_config("compose.yml")["services"]["a"]
    assert (service["cpuset"], service["environment"]["CPU_VISIBLE_MEMORY_NODES"]) == (
        "24-47",
        "3,4,5",
    )
    cli(command, "systemd")
    assert "AllowedCPUs=24-47\nAllowedMemoryNodes=3-5\n" in Path("a.service").read_text()


def test_replicas_roll_one_at_a_time_and_share_their_weights(cli):
    result = cli("convert qwen3-8b-h100 --gpu h100 --emit kubernetes --name a --replicas 3")
    spec = objects()["Deployment", "a"]["spec"]
    assert (spec["replicas"], spec["strategy"]["rollingUpdate"]["maxUnavailable"]) == (3, 1)
    assert objects()["PodDisruptionBudget", "a"]["spec"]["maxUnavailable"] == 1
    assert objects()["PersistentVolumeClaim", "a-shared-cache"]["spec"]["accessModes"] == [
        "ReadWriteMany"
    ]
    assert "ReadWriteMany" in result.err
    assert cli("convert qwen3-8b-h100 --emit compose --replicas 3").status == 2


def test_one_replica_rolls_without_a_spare_device_and_says_what_that_costs(cli):
    assert "--replicas 2" in cli("convert qwen3-8b-h100 --gpu h100 --emit kubernetes --name a").err
    assert objects()["Deployment", "a"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert ("PodDisruptionBudget", "a") not in objects()


def test_larger_weights_get_longer_to_start_and_more_room(cli):
    found = []
    for layers in (8, 80):
        model = model_folder(llama(layers), f"model-{layers}")
        cli(f"convert qwen3-8b-h100 --gpu h100 --model-config {model} --emit kubernetes --name a")
        claim = objects()["PersistentVolumeClaim", "a-cache"]["spec"]["resources"]["requests"]
        found.append((container()["startupProbe"]["failureThreshold"], int(claim["storage"][:-2])))
    assert found[0][0] < found[1][0] and found[0][1] < found[1][1]


@pytest.mark.parametrize(("servers", "count"), [(1, 0), (2, 1)])
def test_api_servers_wait_for_their_engine_as_long_as_the_probe_does(cli, servers, count):
    kinds = "--emit kubernetes --emit compose --emit systemd"
    cli(f"convert qwen3-8b-h100 {kinds} --name a --set api-server-count={servers}")
    for name in ("kubernetes.yml", "compose.yml", "a.service"):
        assert Path(name).read_text().count("VLLM_ENGINE_READY_TIMEOUT_S") == count


def test_the_users_drain_time_sets_every_grace_period(cli):
    cli(
        "convert qwen3-8b-h100 --name a --set shutdown-timeout=600"
        " --emit kubernetes --emit compose --emit systemd"
    )
    assert "--shutdown-timeout" not in container()["command"]
    assert pod_spec()["terminationGracePeriodSeconds"] > 605
    assert read_config("compose.yml")["services"]["a"]["stop_grace_period"] == "630s"
    assert "TimeoutStopSec=630" in Path("a.service").read_text()


@pytest.mark.parametrize(
    ("named", "image"),
    [
        ("vllm/vllm-openai:special", "vllm/vllm-openai:special"),
        ("docker pull vllm/vllm-openai:nightly", "vllm/vllm-openai:nightly"),
        ("registry.example:5000/ours:latest", "registry.example:5000/ours:latest"),
        ("vllm/vllm-openai:latest", "vllm/vllm-openai:v0.36.0"),
        ("vllm/vllm-openai-rocm:special", "vllm/vllm-openai:v0.36.0"),
    ],
)
def test_the_sources_image_is_kept_or_the_change_is_told(cli, named, image):
    recipe = write("r.json", rendering(docker_image=named))
    assert image in cli("convert --emit kubernetes --emit compose --name a", recipe).err
    assert container()["image"] == read_config("compose.yml")["services"]["a"]["image"] == image


@pytest.mark.parametrize(
    "old", ["--image mirror.example/vllm/vllm-openai:v0.11.0", "--vllm-version 0.11.0"]
)
def test_an_old_release_is_given_no_flag_that_it_may_refuse(cli, old):
    assert "a stop aborts" in cli(f"convert qwen3-8b-h100 --emit kubernetes {old}").err
    assert "--shutdown-timeout" not in Path("kubernetes.yml").read_text()


def test_the_rocm_image_starts_where_its_examples_are(cli):
    recipe = write("r.json", rendering("--chat-template examples/tools.jinja", "mi300x"))
    cli("convert --emit kubernetes --emit compose --name a", recipe)
    assert (
        container()["workingDir"]
        == read_config("compose.yml")["services"]["a"]["working_dir"]
        == "/app/vllm"
    )
    assert "74a1" in str(pod_spec()["affinity"])


def test_what_the_config_names_is_mounted_or_asked_for(cli):
    write("chat.jinja", "{{ messages }}\n"), write("tls.key", "private")
    words = (
        f"vllm serve {model_folder(llama(), 'weights')} --chat-template chat.jinja --root-path /llm"
    )
    words += (
        " --reasoning-parser-plugin absent.py --ssl-keyfile tls.key --ssl-certfile /pki/tls.crt"
    )
    words += " --lora-modules sql=/adapters/sql --download-dir /data --allowed-local-media-path /"
    result = cli("convert --emit kubernetes --emit compose --name a -o out", write("run.sh", words))
    server, base = container(path="out/kubernetes.yml"), "/vllm-workspace"
    named = {f"{base}/{name}" for name in ("weights", "chat.jinja", "absent.py", "tls.key")}
    named |= {"/pki/tls.crt", "/adapters/sql", "/data"}
    own = {"/etc/vllm-tune", "/dev/shm", "/root/.cache"}
    assert {mount["mountPath"] for mount in server["volumeMounts"]} == named | own
    assert (server["workingDir"], server["livenessProbe"]["httpGet"]["scheme"]) == (base, "HTTPS")
    assert (
        objects("out/kubernetes.yml")["ConfigMap", "a"]["data"]["file-chat.jinja"]
        == "{{ messages }}\n"
    )
    assert "private" not in Path("out/kubernetes.yml").read_text()
    for need in ("claim a-models", "ConfigMap a-files", "Secret a-keys", "beside compose.yml"):
        assert need in " ".join(result.err.split())
    volumes = read_config("out/compose.yml")["services"]["a"]["volumes"]
    binds = {volume["target"]: volume["source"] for volume in volumes if isinstance(volume, dict)}
    assert binds.keys() == named
    assert Path("out", binds[f"{base}/weights"], "config.json").exists()


def test_an_adapter_in_json_is_mounted_and_a_module_is_asked_for(cli):
    adapter = json.dumps({"name": "sql", "path": "/adapters/sql"})
    write(
        "run.sh", f"vllm serve org/m --enable-lora --lora-modules '{adapter}' --middleware my.auth"
    )
    assert "middleware names my.auth" in cli("convert run.sh --emit kubernetes --name a").err
    assert "/adapters/sql" in {mount["mountPath"] for mount in container()["volumeMounts"]}


def test_a_container_needs_a_port(cli):
    assert cli("convert qwen3-8b-h100 --set uds=/run/a.sock --emit compose").status == 2


def test_a_downloaded_recipe_is_handed_none_of_our_files(cli):
    private = Path(write("elsewhere/notes.txt", "for our eyes")).absolute()
    page = json.dumps(rendering(f"--chat-template {private}"))
    with web_server(lambda _: (200, {}, page)) as url:
        assert cli(f"convert {url}/r.json --emit kubernetes --emit compose -o out").status == 0
    assert "our eyes" not in Path("out/kubernetes.yml").read_text()
    assert str(private) not in Path("out/compose.yml").read_text()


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
    second = objects()["Service", addresses["DECODE_NODE_2"]]["spec"]["selector"]
    assert second["leaderworkerset.sigs.k8s.io/worker-index"] == "1"


def test_ports_are_published_on_loopback_unless_the_user_says_otherwise(cli):
    write("r.json", rendering("--host 0.0.0.0"))
    for options, address in (("", "127.0.0.1"), ("--set host=0.0.0.0", "0.0.0.0")):
        cli(f"convert r.json --emit compose --emit systemd {options}")
        assert read_config("compose.yml")["services"]["model"]["ports"][0]["host_ip"] == address
        assert f"--host {address} " in Path("model.service").read_text()


@pytest.mark.parametrize(
    ("kind", "command"),
    [("compose", "docker-compose config -q"), ("systemd", "systemd-analyze verify ./a.service")],
)
@pytest.mark.parametrize("recipe", ["qwen3-8b-h100", "qwen3-8b-xeon6 --host-file host.json"])
def test_real_tools_accept_the_files(cli, kind, command, recipe):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command.split()[0]} is not installed")
    host_file(nodes=1, files=pod(64, 4))
    assert cli(f"convert {recipe} --emit {kind} --name a --set chat-template=/a%b/$.j2").status == 0
    checked = subprocess.run(command.split(), capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")


@pytest.mark.parametrize(
    ("source", "kind", "path"),
    [
        ("qwen3-8b-h100 --gpu h100:2 --env A=b", "kubernetes", "kubernetes.yml"),
        ("qwen3-8b-h100 --gpu h100:2 --env A=b", "compose", "compose.yml"),
        ("qwen3-8b-h100 --gpu h100:2 --env A=b", "systemd", "a.service"),
        ("qwen3-8b-h100", "kubernetes", "kubernetes.yml"),
        ("qwen3-8b-xeon6 --cpu xeon6", "kubernetes", "kubernetes.yml"),
        ("nodes.json", "kubernetes", "kubernetes.yml"),
        ("roles.json", "kubernetes", "kubernetes.yml"),
    ],
)
def test_check_reads_our_files_back_and_finds_the_same_launches(cli, source, kind, path):
    write("nodes.json", MULTI_NODE), write("roles.json", PREFILL_DECODE)
    planned = cli(f"convert {source} --emit {kind} --name a -o out --format json").json["processes"]
    checked = cli(f"check out/{path} --format json").json
    assert (checked["launches"], checked["findings"]) == (len(planned), [])
    read = survey(f"out/{path}")
    for process, found in zip(planned, read.launches, strict=True):
        launch = meaning(found, read.files, load_table("0.36.0")).launch
        # A pod fills in the placeholders, and works out its own binding.
        fixed = {key: value for key, value in process["config"].items() if "$" not in str(value)}
        assert fixed.items() <= launch.flags.items()
        assert launch.flags.keys() - process["config"].keys() == {"host", "shutdown-timeout"}
        assert process["env"].keys() - launch.env.keys() <= set(BINDING_VARIABLES)


def test_a_cpu_pod_that_binds_as_it_starts_is_not_told_to_unbind(cli):
    assert cli("convert qwen3-1.7b-cpu --cpu xeon6 --emit kubernetes --name chat").status == 0
    assert "threads-exceed-quota" not in cli("check kubernetes.yml --cpu xeon6 --format json").codes
