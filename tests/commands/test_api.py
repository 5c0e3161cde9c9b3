import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest
from support import ROOT, read_config, write

import vllm_tune
from vllm_tune.documents.records import as_json

LOG = "Resolved architecture: Qwen3\nApplication startup complete.\n"
CALLS = {
    "convert": ("convert qwen3-8b-h100 --gpu l40s", {"source": "qwen3-8b-h100", "gpu": "l40s"}),
    "explain": (
        "explain qwen3-8b-h100 --concurrency 4 --set max-num-seqs=8",
        {"source": "qwen3-8b-h100", "concurrency": 4, "set": {"max-num-seqs": 8}},
    ),
    "size": (
        "size qwen3-8b-h100 --gpu l4,h100 --concurrency 4",
        {"source": "qwen3-8b-h100", "gpu": ["l4", "h100"], "concurrency": 4},
    ),
    "check": ("check mine", {"paths": [Path("mine")]}),
    "diagnose": ("doctor --log server.log", {"log": Path("server.log")}),
}


@pytest.fixture(params=CALLS)
def call(request, cli):
    write("server.log", LOG), write("mine/config.yml", "model: org/m\nmax-num-seq: x\nport: 1\n")
    words, keywords = CALLS[request.param]
    cli(words)  # so that both of the calls that are compared find the files written
    return words, getattr(vllm_tune, request.param), keywords


def test_a_result_is_the_commands_json_and_nothing_is_printed(cli, call, capsys):
    words, function, keywords = call
    printed = cli(f"{words} --format json").json
    assert json.loads(json.dumps(as_json(function(**keywords)), default=str)) == printed
    assert capsys.readouterr() == ("", "")


def test_a_result_is_frozen_and_its_keys_are_documented(call):
    _, function, keywords = call
    result, page = function(**keywords), (ROOT / "docs/api.md").read_text()
    for key in as_json(result):
        assert f"`{key}`" in page
        with pytest.raises((AttributeError, dataclasses.FrozenInstanceError)):
            setattr(result, key, None)


def test_python_values_are_taken_as_they_are():
    settings = {"enable-prefix-caching": False, "compilation-config": {"mode": 3}, "port": 1}
    result = vllm_tune.convert("smollm2-cpu", output=Path("out"), set=settings)
    assert result.files == (Path("out/config.yml"), Path("out/env.sh"))
    assert settings.items() <= result.processes[0].config.items()
    assert read_config("out/config.yml")["no-enable-prefix-caching"] is True
    assert vllm_tune.convert("smollm2-cpu", output="out", check=True).drift
    assert read_config("out/config.yml")["port"] == 1


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"concurrency": -1}, vllm_tune.UsageError),
        ({"concurrency": 10**7}, vllm_tune.UsageError),
        ({"gpu": "t4", "max_model_len": 40_000}, vllm_tune.CannotRunError),
        ({"host_file": "absent.json"}, vllm_tune.TuneError),
        ({"gpus": "h100"}, TypeError),
    ],
)
def test_failures_are_exceptions(keywords, error):
    with pytest.raises(error):
        vllm_tune.convert("qwen3-8b-h100", **keywords)


def test_the_signatures_name_the_options_and_the_package_is_typed():
    assert {"gpu", "concurrency", "set"} <= inspect.signature(vllm_tune.convert).parameters.keys()
    assert Path(vllm_tune.__file__).with_name("py.typed").exists()


def test_the_documented_example_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1], {})
    assert "tokens/s" in capsys.readouterr().out
