"""The same launch in each format: found, checked, converted and edited in place."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import LLAMA_70B, SHARED, host_file, model_folder, needs_shared, read_config, write

SAMPLES = Path(__file__).with_name("samples")
NAMES = sorted(path.name for path in SAMPLES.iterdir())
each_sample = pytest.mark.parametrize("name", NAMES)
OLD = "--vllm-version 0.28.0"


def sample(name, newline="\n"):
    Path(name).write_bytes((SAMPLES / name).read_bytes().replace(b"\n", newline.encode()))
    return name


def launch(cli, name, options=""):
    result = cli(f"convert {name} -o out --force --format json {options}")
    assert result.status == 0, result.err
    return result.json["processes"][0]


def comments(text):
    return [line[line.index("# ") :].strip() for line in text.split("\n") if "# " in line]


@each_sample
def test_each_format_gives_the_same_launch(cli, name):
    found = launch(cli, sample(name), OLD)
    wanted = {"model": "org/model", "tensor-parallel-size": 2, "max-model-len": 8192}
    assert wanted.items() <= found["config"].items()
    assert found["env"]["NCCL_DEBUG"] == "WARN"


@each_sample
def test_a_finding_has_the_line_of_its_word(cli, name):
    lines = Path(sample(name)).read_text().split("\n")
    result = cli(f"check . {OLD} --format json").json
    (finding,) = result["findings"]
    assert (result["launches"], finding["code"], finding["path"]) == (1, "unknown-flag", name)
    assert "disable-log-requests" in lines[finding["line"] - 1].replace("_", "-")


@each_sample
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_fix_takes_out_the_flag_and_nothing_else(cli, name, newline):
    before, meant = Path(sample(name, newline)).read_bytes().decode(), launch(cli, name, OLD)
    assert cli(f"check {name} {OLD} --fix --format json").json["findings"] == []
    after = Path(name).read_bytes().decode()
    remaining = iter(before)
    assert all(letter in remaining for letter in after) and len(before) - len(after) < 45
    assert comments(after) == comments(before)
    assert after.count("\n") == after.count(newline)
    assert launch(cli, name, OLD)["config"] == meant["config"]


@each_sample
def test_in_place_sets_changes_and_removes(cli, name):
    before, old = Path(sample(name)).read_text(), launch(cli, name)
    options = [
        *("--set=max-model-len=4096", "--set=max-num-seqs=8", "--set=enable-prefix-caching=false"),
        *("--set=compilation-config.mode=3", "--set=response-role=my chat"),
        *("--unset=disable-log-requests", "--env=OMP_NUM_THREADS=4", "--env=NCCL_DEBUG=INFO"),
    ]
    dry_run = cli(f"convert {name} --in-place --check --vllm-version 0.36.0", *options)
    assert (dry_run.status, "4096" in dry_run.out, Path(name).read_text()) == (1, True, before)
    assert cli(f"convert {name} --in-place --vllm-version 0.36.0", *options).status == 0
    new = launch(cli, name)
    assert new["config"] == {
        **{key: value for key, value in old["config"].items() if not key.endswith("log-requests")},
        "max-model-len": 4096,
        "max-num-seqs": 8,
        "enable-prefix-caching": False,
        "compilation-config": {"mode": 3},
        "response-role": "my chat",
    }
    assert new["env"] == {**old["env"], "OMP_NUM_THREADS": "4", "NCCL_DEBUG": "INFO"}
    assert comments(Path(name).read_text()) == comments(before)


def test_in_place_follows_the_files_style_and_keeps_its_owner_and_mode(cli):
    path = Path(sample("deployment.yaml"))
    path.chmod(0o640)
    owner = 1234 if os.geteuid() == 0 else os.geteuid()
    os.chown(path, owner, -1)
    before = path.read_text()
    cli(
        f"convert {path} --in-place --set max-num-seqs=8 --max-model-len 4096",
        "--vllm-version=0.36.0",
    )
    added = '--disable-log-requests  # noisy\n            - --max-num-seqs\n            - "8"'
    expected = before.replace("8192", "4096").replace("--disable-log-requests  # noisy", added)
    assert path.read_text() == expected
    assert (path.stat().st_uid, path.stat().st_mode & 0o777) == (owner, 0o640)


def test_in_place_refits_a_pod_and_its_gpu_count(cli):
    target = f"--gpu l40s:4 --model-config {model_folder(LLAMA_70B)} --vllm-version 0.36.0"
    assert cli(f"explain {sample('deployment.yaml')} {target}").status == 3
    assert cli(f"convert deployment.yaml --in-place {target}").status == 0
    assert "nvidia.com/gpu: 4" in Path("deployment.yaml").read_text()
    assert cli(f"check deployment.yaml {target}").status == 0
    assert cli(f"convert deployment.yaml --in-place --check {target}").status == 0


def test_a_number_in_a_compose_list_is_quoted(cli):
    write("compose.yml", "services:\n  a: {image: vllm/vllm-openai, command: [m]}\n")
    cli("convert compose.yml --in-place --set port=1")
    assert 'command: [m, --port, "1"]' in Path("compose.yml").read_text()


def test_an_edit_that_would_change_another_launch_is_refused(cli):
    text = "x-a: &a [m, --port, '1']\nservices:\n"
    write(
        "compose.yml",
        text := text + "".join(f"  {n}: {{image: vllm/vllm-openai, command: *a}}\n" for n in "bc"),
    )
    result = cli("convert compose.yml --in-place --launch 1 --set port=2")
    assert (result.status, Path("compose.yml").read_text()) == (1, text)
    assert cli("convert compose.yml --in-place --set port=2").status == 0


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "{model: m, enable-prefix-caching: false, port: 1}",
            "{model: m, no-enable-prefix-caching: true, port: 1}",
        ),
        ("{\ndisable-cascade-attn: true, port: 1\n}", "{\nport: 1\n}"),
        ("model: m\r\nport: 1\nrevision: 1.10\r\n", "model: m\r\nport: 1\nrevision: '1.10'\r\n"),
        (
            "\ufeffmodel: é  # \u2028\nEnforce-Eager: true",
            "\ufeffmodel: é  # \u2028\nenforce-eager: true",
        ),
    ],
)
def test_fix_in_a_config_touches_only_its_span(cli, before, after):
    Path("config.yml").write_bytes(before.encode())
    assert cli("check config.yml --fix").status == 0
    assert Path("config.yml").read_bytes().decode() == after


def test_the_release_comes_from_the_image_or_our_header(cli):
    assert cli(f"check {sample('deployment.yaml')} --format json").json["vllm_version"] == "0.28.0"
    assert cli("check deployment.yaml --vllm-version 0.36.0").status == 0
    assert cli("convert deployment.yaml -o a --format json").json["vllm_version"] == "0.28.0"
    assert cli("check a --format json").json["vllm_version"] == "0.28.0"
    assert cli(f"check {sample('llm-d.yaml')} --format json").json["vllm_version"] == "0.36.0"


@pytest.mark.parametrize(
    "name", ["deployment.yaml", "compose.yml", "job.slurm", "stack.yaml", "docker.sh"]
)
def test_a_containers_gpus_are_checked_against_its_layout(cli, name):
    text = Path(sample(name)).read_text()
    for count in ("gpu: 2", "count: 2", "gpu:2", "GPU: 2", "gpus 2"):
        text = text.replace(count, count.replace("2", "1"))
    assert "resources-mismatch" in cli("check --format json", write(name, text)).codes


def test_a_stream_on_standard_input_has_its_launches_counted():
    stream = "---\n".join((SAMPLES / name).read_text() for name in ("deployment.yaml", "pod.yaml"))
    command = [sys.executable, "-m", "vllm_tune", "check", "-"]
    result = subprocess.run(command, input=stream, text=True, capture_output=True)
    assert (result.returncode, "Checked 2 launch(es)" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("qwen3-8b-h100 --emit compose --emit systemd", ["compose.yml", "chat.service"]),
        ("qwen3-0.6b-cpu --host-file host.json", ["serve.sh"]),
    ],
)
def test_our_own_deployment_files_give_the_launch_back(cli, options, names):
    host_file(nodes=2)
    assert (
        cli(f"convert {options} --emit kubernetes --name chat --set api-key=k -o ours").status == 0
    )
    own = launch(cli, "ours/config.yml")
    for name in ("kubernetes.yml", *names):
        found = launch(cli, f"ours/{name}")
        assert own["config"].items() <= found["config"].items()
        assert "VLLM_API_KEY" in found["env"]
    assert cli("check ours --format json").json["findings"] == []


def test_an_empty_file_in_a_config_map_is_there(cli):
    cli("convert qwen3-8b-h100 --emit kubernetes -o ours")
    assert launch(cli, "ours/kubernetes.yml")["config"]["model"] == "Qwen/Qwen3-8B"


FOREIGN = {
    "db/config.yml": "host: db\nPort: 5432\nuser: me\nssl-certfile:\n",
    "train/config.yml": "model: org/m\nseed: 1\ndtype: bf16\nlr: 0.1\nepochs: 2\nrevision: 1.10\n",
    "rl/config.yaml": "model:\n  name: m\nmax_model_len: 1\nlr: 1\nsteps: 2\n",
    "litellm/config.yaml": "model_list:\n- litellm_params: {model: hosted_vllm/m}\n",
    "setup.sh": "pip install vllm\ndocker pull vllm/vllm-openai:v0.36.0\n# vllm serve m\n",
    "router.yaml": "containers:\n- {image: lmcache/vllm-router, args: [--routing-logic, x]}\n",
}


def test_other_programs_files_are_left_alone(cli):
    write("llm/config.yaml", "model: org/m\nmax-model-len: 8192\n")
    for name, text in FOREIGN.items():
        write(name, text)
    result = cli("check . --fix --format json").json
    assert (result["launches"], result["findings"], result["fixed"]) == (1, [], [])
    assert cli("check --fix --format json", *FOREIGN).json["fixed"] == []
    assert cli("check litellm/config.yaml db/config.yml").status == 0
    assert {name: Path(name).read_text() for name in FOREIGN} == FOREIGN


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("templates/d.yaml", "{{- if .Values.on }}\nimage: vllm/vllm-openai\n{{- end }}\n"),
        ("values.yaml", "image: {repository: vllm/vllm-openai}\nmoreFlags: [--x]\n"),
        ("main.tf", 'command = ["vllm", "serve", "m"]'),
        ("Makefile", "up:\n\tvllm serve m\n"),
        ("run.sh", "python - <<END\nos.system('vllm serve m')\nEND\n"),
    ],
)
def test_a_launch_that_was_not_read_is_a_finding(cli, name, text):
    write(name, text)
    assert cli("check . --format json").codes == {"not-read"}


def test_an_unreadable_folder_is_a_finding(cli, monkeypatch):
    write("shut/config.yml", "model: m")
    scan = os.scandir

    def refuse(path):
        if path.endswith("shut"):
            raise PermissionError(13, "Permission denied", path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", refuse)
    assert cli("check . --format json").codes == {"unreadable"}


def test_kubernetes_own_rules_for_arguments(cli):
    pod = """
    containers:
    - image: vllm/vllm-openai
      args: [m, --port, 1, --served-model-name, $(NAME), $$(A), --revision, $(GONE)]
      env: [{name: NAME, value: chat}]
    """
    write("pod.yaml", textwrap.dedent(pod))
    assert cli("check pod.yaml --format json").codes == {"broken-command", "lost-setting"}
    cli("convert pod.yaml")
    assert read_config()["served-model-name"] == ["chat", "$(A)"]


@needs_shared
def test_the_shared_estate(cli):
    result = cli("check --format json", SHARED / "cases/estate").json
    misspelt = {f["path"] for f in result["findings"] if f["key"] == "max-modle-len"}
    assert len(misspelt) == result["launches"] == len(list((SHARED / "cases/estate").iterdir()))
