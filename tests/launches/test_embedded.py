"""Launches inside here-documents, behind remote commands, and in charts that work out flags."""

import os
from pathlib import Path

import pytest
from support import read_config, write

from vllm_tune.formats.scripts import json_file_setup

SERVE = "vllm serve org/m --max-num-seqs 8"
POD = "containers:\n- image: vllm/vllm-openai\n  args: [org/m, --max-num-seqs, '$N']"
DOCUMENTS = {
    "bash.sh": f"bash <<'END'\n{SERVE}\nEND\n",
    "tabs.sh": "N=8\nsudo -E bash -s <<-END\n\tM=org/m\n"
    "\tvllm serve \\$M \\\n\t--max-num-seqs $N\n\tEND\n",
    "ssh.sh": f"cat <<END | ssh host\n{SERVE}\nEND\n",
    "sbatch.sh": f"sbatch <<END\n#!/bin/bash\n#SBATCH --gres=gpu:1\n{SERVE}\nEND\n",
    "echo.sh": f'echo "{SERVE}" | sbatch\n',
    "string.sh": f'bash <<< "{SERVE}"\n',
    "remote.sh": f"ssh host 'cat >v.service' <<END\n[Service]\nExecStart={SERVE}\nEND\n",
    "wrap.sh": f'sbatch --wrap="{SERVE}"\n',
    "apply.sh": f"N=8\nkubectl apply -f - <<END\n{POD}\nEND\n",
    "unit.sh": f"sudo tee /etc/v.service >/dev/null <<END\n[Service]\nExecStart={SERVE}\nEND\n",
    "config.sh": "N=8\ncat >c.yml <<END\nmax-num-seqs: $N\nEND\nvllm serve org/m --config c.yml\n",
    "read.sh": "read -r -d '' M <<END\norg/m\nEND\nN=$(cat <<END\n8\nEND\n)\n"
    "vllm serve $M --max-num-seqs $N",
    "Dockerfile": f'FROM base\nCOPY <<"END" /run.sh\n#!/bin/sh\n{SERVE}\nEND\nCMD ["/run.sh"]\n',
    "Dockerfile.run": f"FROM base\nRUN cat > /run.sh <<'END'\n{SERVE}\nEND\nCMD sh /run.sh\n",
    "map.yaml": f"kind: ConfigMap\nmetadata: {{name: a}}\ndata:\n  run.sh: |\n    {SERVE}\n",
}


def converted(cli, name, text):
    result = cli("convert -o out --force --format json", write(name, text))
    assert result.status == 0, result.err
    return result.json["processes"][0]


@pytest.mark.parametrize(("name", "text"), DOCUMENTS.items(), ids=DOCUMENTS)
def test_an_embedded_launch_is_read_and_edited(cli, name, text):
    assert converted(cli, name, text)["config"] == {"model": "org/m", "max-num-seqs": 8}
    assert cli(f"check {name} --format json").json["findings"] == []
    assert cli(f"convert {name} --in-place --set max-num-seqs=4").status == 0
    assert Path(name).read_text() == text.replace("8", "4")


@pytest.mark.parametrize("run", [f"<<END\nexec {SERVE}\nEND", f"echo '{SERVE}' >/run.sh"])
def test_a_script_that_an_image_builds_is_not_passed_in_silence(cli, run):
    write("Dockerfile", f"FROM base\nRUN {run}\n")
    assert cli("check . --format json").codes == {"not-read"}


def test_a_scripts_help_is_no_launch(cli):
    write("run.sh", f"usage() {{ cat >&2 <<END\nRuns {SERVE}\nEND\n}}\n{SERVE}\n")
    result = cli("check . --format json").json
    assert (result["launches"], result["findings"]) == (1, [])


@pytest.mark.parametrize(
    ("command", "env", "codes"),
    [
        ("ssh host", {}, {"lost-setting"}),
        ("docker exec -e NCCL_DEBUG -e A=1 box", {"NCCL_DEBUG": "WARN", "A": "1"}, set()),
        ("sudo --preserve-env=NCCL_DEBUG", {"NCCL_DEBUG": "WARN"}, set()),
        ("sudo --preserve-env=HOME", {}, {"lost-setting"}),
        (
            "APPTAINERENV_A=1 apptainer exec --env B=2,C=3 x.sif",
            {"NCCL_DEBUG": "WARN", "A": "1", "B": "2", "C": "3"},
            set(),
        ),
    ],
)
def test_the_variables_that_pass_a_wrapper(cli, command, env, codes):
    assert converted(cli, "run.sh", f"export NCCL_DEBUG=WARN\n{command} {SERVE}")["env"] == env
    assert cli("check run.sh --format json").codes == codes


def test_flags_after_a_shells_command_are_lost(cli):
    write("pod.yaml", f"containers:\n- command: [sh, -c]\n  args: [{SERVE}, --enforce-eager]")
    assert cli("check . --format json").codes == {"lost-setting"}


def test_a_config_of_ours_keeps_the_flags_that_its_script_passes(cli):
    cli("convert -o one", write("run.sh", f'{SERVE} --master-addr "$HEAD" --api-key a b'))
    assert cli("convert one/config.yml -o two").status == 0
    assert read_config("two/config.yml") == read_config("one/config.yml")
    one, two = (Path(name, "serve.sh").read_text().split("\n")[-2] for name in ("one", "two"))
    assert one == two
    os.remove("one/serve.sh")
    refused = cli("convert one/config.yml -o three")
    assert (refused.status, "master-addr" in refused.err) == (1, True)


def test_a_config_of_ours_still_needs_the_json_file_that_its_script_names(cli):
    write("config.yml", "model: org/m\nkv-transfer-config: {kv_connector: MooncakeStoreConnector}")
    write("serve.sh", json_file_setup("mooncake.json", "MOONCAKE_CONFIG_PATH", "{}", ()))
    assert cli("convert config.yml -o out").status == 0
    assert "export MOONCAKE_CONFIG_PATH first" in Path("out/env.sh").read_text()


LLM_D = "decode: {parallelism: {dataLocal: 2, workers: 2}, containers: [{modelCommand: vllmServe}]}"


# The flags are those of `helm template` on each chart.
@pytest.mark.parametrize(
    ("values", "flags"),
    [
        (
            "modelArtifacts: {name: org/m, uri: 'hf://{{ .Values.modelArtifacts.name }}'}\n"
            + LLM_D,
            {"model": "org/m", "data-parallel-size": 4},
        ),
        (f"modelArtifacts: {{uri: pvc://claim/a/b}}\n{LLM_D}", {"model": "/model-cache/a/b"}),
        (f"modelArtifacts: {{uri: pvc+hf://claim/hub/org/m}}\n{LLM_D}", {"model": "org/m"}),
        (
            "servingEngineSpec: {modelSpec: [{modelURL: a, enabled: false}, "
            "{modelURL: b, chatTemplate: t, vllmConfig: {dtype: half}}]}",
            {"model": "b", "chat-template": "/templates/t", "enable-prefix-caching": False},
        ),
    ],
)
def test_the_flags_that_a_chart_works_out(cli, values, flags):
    assert flags.items() <= converted(cli, "values.yaml", values)["config"].items()


def test_a_new_section_of_a_chart_keeps_prefix_caching_on(cli):
    write("values.yaml", "servingEngineSpec:\n  modelSpec:\n  - modelURL: a\n")
    assert cli("convert values.yaml --in-place --set max-num-seqs=4").status == 0
    added = read_config("values.yaml")["servingEngineSpec"]["modelSpec"][0]["vllmConfig"]
    assert added == {"enablePrefixCaching": True, "maxNumSeqs": 4}


@pytest.mark.parametrize(
    "text",
    [
        f"#SBATCH --exclusive -N1 --gres=gpu:1\n{SERVE} -tp 2",
        f"#SBATCH --gpus-per-task 1\n{SERVE} -tp 2",
        "decode:\n  parallelism: {tensor: 1}\n"
        "  containers: [{modelCommand: vllmServe, args: [org/m, -tp, '2']}]",
    ],
)
def test_gpus_that_are_asked_for_in_other_words(cli, text):
    assert cli("check --format json", write("job", text)).codes == {"resources-mismatch"}


def test_a_charts_api_key_stays_required(cli):
    values = "servingEngineSpec: {vllmApiKey: abc, modelSpec: [{modelURL: a}]}"
    assert converted(cli, "values.yaml", values)["env"] == {"VLLM_API_KEY": "${VLLM_API_KEY}"}


@pytest.mark.parametrize(("target", "codes"), [(">> run.sh", ["not-read"]), ("> run.log", [])])
def test_a_launch_that_is_echoed_into_a_script_is_reported_as_unread(cli, target, codes):
    write("setup.sh", f'vllm serve org/m\necho "vllm serve org/other" {target}\n')
    assert [found["code"] for found in cli("check . --format json").json["findings"]] == codes
