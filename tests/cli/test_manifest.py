from pathlib import Path

import pytest
from support import read_config, rendering, write

MANIFEST = """
defaults:
  vllm-version: 0.30
  set: {max-num-seqs: 8, served-model-name: 1.10}
deployments:
  - output: a
    source: r.json
    set: {max-num-seqs: 4, override-generation-config: {temperature: 0.70}}
  - name: b
    source: qwen3-8b-h100
    GPU: h100:2
    tune_scheduler: no
    emit: [kubernetes]
"""


def test_entries_are_the_command_lines_options_over_the_defaults(cli):
    write("repo/r.json", rendering())
    assert cli("convert --manifest", write("repo/vllm-tune.yml", MANIFEST)).status == 0
    assert read_config("repo/a/config.yml") == {
        "model": "org/Model",
        "max-num-seqs": 4,
        "served-model-name": "1.10",
        "override-generation-config": {"temperature": 0.7},
    }
    same = (
        "convert qwen3-8b-h100 --gpu h100:2 --vllm-version 0.30 --no-tune-scheduler --emit "
        "kubernetes"
        " --name b --set max-num-seqs=8 --set served-model-name=1.10 -o repo/b --check"
    )
    assert cli(same).status == 0


def test_every_failure_is_reported_and_nothing_is_written(cli):
    entries = [
        "source: smollm2-cpu",
        "source: absent",
        "sorce: x",
        "concurrency: -1",
        "source: smollm2-cpu",
    ]
    lines = (f"- {{output: d{index % 4}, {entry}}}\n" for index, entry in enumerate(entries))
    result = cli("convert --manifest", write("m.yml", "deployments:\n" + "".join(lines)))
    assert result.status == 1
    for cause in (
        "absent is not",
        "Did you mean source?",
        "concurrency: expected",
        "writes d0",
        "4 of 5",
    ):
        assert cause in result.err
    assert not Path("d0").exists()


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        "deployments: 3",
        "deploymnts: []",
        "format_version: 2",
        "deployments: [x]",
        "a: 1\na: 2",
    ],
)
def test_a_bad_manifest_is_named(cli, text):
    result = cli("convert --manifest", write("m.yml", text))
    assert (result.status, "m.yml" in result.err) == (1, True)
