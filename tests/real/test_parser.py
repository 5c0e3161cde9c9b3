"""Generated command lines, and the configs made from them, before vLLM's own parser."""

import json
import random
import subprocess
from pathlib import Path

import pytest
from support import ROOT, write

from vllm_tune.settings import flags
from vllm_tune.settings.release import metadata_beside

pytestmark = pytest.mark.vllm
BUILDS = {"0.36.0": ROOT / ".vllm/parser", "0.32.0": ROOT / ".vllm/cpu"}
VALUES = {
    "int": ["2", "016", "1_0"],
    "size": ["4096", "8k", "8K", "1.5k"],
    "length": ["auto", "-1", "2K"],
    "float": ["0.5", "1", "1e-5", ".25"],
    "str": [
        "1.10",
        "1234e56",
        "no",
        "null",
        "None",
        "a: b",
        "#x",
        " é\n",
        "0x1F",
        "~",
        "-x.y",
        "[1]",
    ],
    "json": ['{"a": [1, {"b": null}], "1": "1.0", "c": 1e-7}', "{}"],
    "json-or-str": ['{"a": {"b": false}}', "text"],
}
# Secrets become variables, and these others are checked beyond the parser.
LEFT_OUT = ("api-key", "hf-token", "config", "model", "optimization-level")


def occurrence(rng, flag):
    """One use of the flag, in any spelling that vLLM might take."""
    spelling = rng.choice([f"--{flag.name}", *flag.aliases, *flag.negations])
    if spelling.startswith("--"):
        spelling = rng.choice([spelling, "--" + spelling[2:].replace("-", "_"), spelling[:-1]])
    if flag.arity == 0:
        return [spelling]
    if flag.keys is not None:
        typed = [key for key, field in flag.keys.items() if field.get("type") == "bool"]
        key = rng.choice(typed or ["absent"])
        return rng.choice([[f"--{flag.name}.{key}", "true"], [spelling, json.dumps({key: False})]])
    if flag.type.startswith("json") and rng.random() < 0.5:
        return [
            f"--{flag.name}.{rng.choice(['a', 'a.b', 'c+'])}",
            rng.choice(["1", "x,y", "2k", "[1]"]),
        ]
    values = rng.choices(
        list(map(str, flag.choices)) or VALUES[flag.type],
        k=rng.randint(1, 3) if flag.takes_list else 1,
    )
    return (
        [f"{spelling}={values[0]}"]
        if values[0][0] == "-" or rng.random() < 0.3
        else [spelling, *values]
    )


def command_lines(table, count):
    rng = random.Random(7)
    usable = [flag for flag in table.flags.values() if flag.name not in LEFT_OUT]
    unusual = [
        flag for flag in usable if flag.type.startswith("json") or flag.takes_list or flag.repeats
    ]
    for _ in range(count):
        chosen = [*rng.sample(usable, 3), rng.choice(unusual)]
        uses = [occurrence(rng, flag) for flag in chosen + rng.choices(chosen, k=2)]
        yield (
            ["org/m", *(word for use in uses for word in use)],
            rng.choice([[], ["-O3"], ["-O", "1"]]),
        )


@pytest.mark.parametrize("version", BUILDS)
def test_a_config_means_what_its_command_meant(cli, version):
    commands = [words + more for words, more in command_lines(flags.load_table(version), 700)]
    results = [
        cli(
            f"convert -o {n} --vllm-version {version}",
            write("r.json", {"argv": ["vllm", "serve", *words]}),
        )
        for n, words in enumerate(commands)
    ]
    questions = commands + [["--config", f"{n}/config.yml"] for n in range(len(commands))]
    script = Path(__file__).with_name("read_with_vllm.py")
    output = subprocess.run(
        [BUILDS[version] / "bin/python", script],
        input=json.dumps(questions),
        capture_output=True,
        text=True,
    )
    parsed = json.loads(output.stdout.splitlines()[-1])
    compared = 0
    for words, result, meant, got in zip(
        commands, results, parsed, parsed[len(commands) :], strict=False
    ):
        if meant and result.status:  # we also refuse what vLLM refuses only later
            assert "does not take" not in result.err or ".absent" in result.err, words
        elif meant and "same value twice" not in result.out:
            assert got == meant, words
            compared += 1
    assert compared > 300


def test_the_shipped_table_is_what_the_installed_release_reports(monkeypatch):
    metadata = metadata_beside(str(BUILDS["0.36.0"] / "bin/vllm"))
    monkeypatch.setattr(flags, "installed_metadata", lambda: metadata)
    assert flags.load_table("installed").flags == flags.load_table("0.36.0").flags
