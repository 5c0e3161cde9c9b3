"""The files of a conversion stay a whole: through a shrink, a kill, and `serve`."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import MULTI_NODE, rendering, serve, snapshot, write

from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.serve import ServeOptions, prepare
from vllm_tune.formats import writer


def store(size):
    return {
        "deploy_type": "kv_store_lb",
        "vllm_argv": serve(f"--port {size}"),
        "mooncake_config": {"global_segment_size": size},
        "master": {"command": "mooncake_master"},
    }


class Killed(BaseException):
    pass


def convert_until_killed(cli, monkeypatch, command, steps):
    """Keeps the folder as it was at that step, before anything could be undone."""
    swap, count = writer._swap, itertools.count()

    def counted(*args):
        if next(count) == steps:
            shutil.copytree("out", "killed")
            raise Killed
        swap(*args)

    with monkeypatch.context() as patch:
        patch.setattr(writer, "_swap", counted)
        try:
            cli(command)
            return False
        except Killed:
            shutil.rmtree("out", ignore_errors=True)
            return bool(shutil.move("killed", "out"))


@pytest.mark.parametrize(
    ("old", "new"),
    [(store(1), store(2)), (MULTI_NODE, rendering()), (rendering(), MULTI_NODE)],
    ids=["changes", "shrinks", "grows"],
)
@pytest.mark.parametrize("rerun", ["new", "old"])
def test_a_kill_at_any_step_is_noticed_and_a_rerun_mends_it(cli, monkeypatch, old, new, rerun):
    write("old.json", old), write("new.json", new)
    cli(f"convert {rerun}.json -o out")
    whole = snapshot("out")
    for steps in itertools.count(1):
        shutil.rmtree("out")
        cli("convert old.json -o out")
        if not convert_until_killed(cli, monkeypatch, "convert new.json -o out", steps):
            break
        assert "mismatched-pair" in cli("check out --format json").codes
        assert cli(f"convert {rerun}.json -o out").status == 0
        assert snapshot("out") == whole
    assert steps > 3


def test_a_shrink_keeps_what_is_the_users(cli):
    cli("convert -o out", write("r.json", MULTI_NODE))
    write("out/head/notes.txt", "mine")
    cli("convert -o out", write("r.json", rendering()))
    assert sorted(snapshot("out")) == [
        f"out/{n}" for n in ("config.yml", "env.sh", "head", "head/notes.txt")
    ]


def test_serve_keeps_the_deployment_files_of_an_earlier_convert(cli, monkeypatch):
    cli("convert qwen3-8b-h100 --emit kubernetes --emit compose")
    before = set(os.listdir())
    monkeypatch.setattr(shutil, "which", lambda _: "vllm")
    result, _ = prepare(ServeOptions(source="qwen3-8b-h100"), Inputs())
    assert set(os.listdir()) == before
    assert "kubernetes.yml" in result.notes[-1]


def test_a_validation_result_replaces_only_an_earlier_one(cli):
    write("config.yml", "model: mine\n")
    assert cli("convert nope --validation-result-out config.yml").status == 2
    assert Path("config.yml").read_text() == "model: mine\n"
    assert [cli("convert nope --validation-result-out v.json").status for _ in "12"] == [1, 1]


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("$RUN convert smollm2-cpu >/dev/full", 1, "No space left"),
        ("$RUN convert smollm2-cpu >&-", 0, ""),
        ("$RUN check - <&-", 1, ""),
        ("LC_ALL=C PYTHONCOERCECLOCALE=0 PYTHONUTF8=0 $RUN convert --manifest m.yml", 1, "UTF-8"),
    ],
)
def test_unusable_streams_and_locales_give_no_traceback(command, status, message):
    write("m.yml", "deployments: [{source: smollm2-cpu, output: café}]")
    script = command.replace("$RUN", f'"{sys.executable}" -m vllm_tune')
    result = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)
    assert message in result.stderr


def test_text_beyond_ascii_is_written_as_it_is(cli):
    cli("convert smollm2-cpu --set served-model-name=café\u200d模型")
    assert Path("config.yml").read_text().count("café\u200d模型") == 2
