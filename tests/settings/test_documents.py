import json
from pathlib import Path

import pytest
import yaml
from support import host_file, llama, read_config, rendering, snapshot, sourced, write

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
}
RECIPE = rendering("-tp 2", env={"A": "1"})
SOURCES = {
    "r.json": json.dumps(RECIPE, indent=1),
    "r.yml": yaml.safe_dump(RECIPE),
    "r.txt": "A=1 vllm serve org/Model \\\n  -tp 2\n",
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("name", SOURCES)
def test_sources_read_the_same_however_they_were_saved(cli, name, save):
    Path(name).write_bytes(save(SOURCES[name]))
    assert cli("convert", name).status == 0
    assert read_config() == {"model": "org/Model", "tensor-parallel-size": 2}
    assert sourced()["A"] == "1"


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_host_files_and_model_configs_do_too(cli, save):
    files = [Path(host_file()), Path(write("m/config.json", llama()))]
    command = "explain --no-recipe --model m --host-file host.json --format json"
    clean = cli(command).json
    for file in files:
        file.write_bytes(save(file.read_text()))
    assert cli(command).json == clean


def test_a_yaml_recipe_keeps_text_that_looks_like_a_number(cli):
    cli("convert", write("r.yml", "argv: [vllm, serve, m, --revision, 1.10]\nenv: {A: on, B: 010}"))
    assert read_config()["revision"] == "1.10"
    assert (sourced()["A"], sourced()["B"]) == ("on", "010")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("r.json", '{"argv": ["vllm"', "not valid JSON"),
        ("r.json", "<!doctype html>", "HTML page"),
        ("r.json", "[]", "must be a mapping"),
        ("r.json", '{"argv": "vllm serve m"}', "`argv` must be a list"),
        ("r.json", '{"argv": ["vllm", "serve", {}]}', "text or numbers"),
        ("r.json", '{"argv": ["vllm", "serve", "m"], "env": []}', "`env` must be a mapping"),
        ("r.json", '{"argv": ["vllm", "serve", "m", "-tp", "0"]}', "tensor-parallel-size is 0"),
        ("r.json", '{"argv": ["vllm", "serve", "m", "--revision", "\\ud800"]}', "not text"),
        ("r.json", "[" * 100_000, "nests deeper"),
        ("r.json", "[" * 100 + "]" * 100, "nests deeper"),
        ("r.json", " " * (17 << 20), "larger than"),
        ("r.yml", "argv: " + "[" * 100_000, "nest"),
        ("r.yml", BOMB, "expands past"),
        ("r.yml", "model: &a [*a]", "expands past"),
        ("r.yml", "model: m\n\tport: 1", "line 2"),
        ("r.yml", "", "is empty"),
        ("r.txt", "vllm serve 'm", "never closed"),
        ("r.txt", "A=x\n" + "A=$A$A\n" * 60 + "vllm serve m", "expands past"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_input_is_named_and_changes_nothing(cli, name, text, cause):
    write(name, text)
    before = snapshot()
    result = cli("convert", name)
    assert result.status == 1
    assert name in result.err
    assert cause in result.err
    assert snapshot() == before
