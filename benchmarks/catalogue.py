"""Convert every rendering of a catalogue, and ask vLLM's parser about each result.

    python benchmarks/catalogue.py CATALOGUE_FOLDER [JUDGE_COMMAND...]

The judge reads one JSON case a line, {"id", "argv", "config"}, and answers with a "verdict".
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import save

from vllm_tune.catalogue.sources import read_source
from vllm_tune.cli.main import main
from vllm_tune.settings.placeholders import fill, names_in

RELEASE = "0.36.0"
catalogue, judge = Path(sys.argv[1]), sys.argv[2:]
renderings = [
    path
    for path in sorted(catalogue.glob("*/*/**/*.json"))
    if "hardware" in json.loads(path.read_bytes())
]


def convert(path, folder, *options):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return main(["convert", str(path), "-o", str(folder), "--vllm-version", RELEASE, *options])


def cases(scratch):
    """Each distinct command, with its placeholders filled, and the config written for it."""
    seen = set()
    for number, path in enumerate(renderings):
        servers = read_source(str(path), (), print).servers
        if {server.argv for server in servers} <= seen:
            continue
        values = dict.fromkeys(names_in([list(server.argv) for server in servers]), "1234")
        folder = scratch / str(number)
        if convert(path, folder, *(f"--var={name}={text}" for name, text in values.items())):
            continue
        for server in servers:
            if server.argv not in seen:
                seen.add(server.argv)
                argv = ["vllm", "serve", *(fill(word, values) for word in server.argv)]
                yield {
                    "id": str(path),
                    "argv": argv,
                    "config": str(folder / server.name / "config.yml"),
                }


def ask(questions):
    lines = "".join(json.dumps(question) + "\n" for question in questions)
    answers = subprocess.run(judge, input=lines, capture_output=True, text=True, check=True)
    return [json.loads(line) for line in answers.stdout.splitlines()]


with tempfile.TemporaryDirectory() as name:
    began = time.perf_counter()
    statuses = Counter(convert(path, Path(name, str(n))) for n, path in enumerate(renderings))
    results = {"renderings": len(renderings), "exit_statuses": statuses}
    results["seconds"] = round(time.perf_counter() - began, 1)
    print(results, flush=True)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["check", name, "--format", "json", "--vllm-version", RELEASE])
    findings = json.loads(output.getvalue())["findings"]
    results["check"] = Counter(f"{f['severity']} {f['code']}" for f in findings)

with tempfile.TemporaryDirectory() as name:
    if judge:
        questions = list(cases(Path(name)))
        answers = ask(questions)
        results["distinct_commands"] = Counter(answer["verdict"] for answer in answers)
        # Where vLLM refuses the recipe's own command, it must still take the repaired file.
        repaired = [
            {**question, "argv": ["vllm", "serve", "--config", question["config"]]}
            for question, answer in zip(questions, answers, strict=True)
            if answer["verdict"] == "argv-rejected"
        ]
        results["repaired_files"] = Counter(answer["verdict"] for answer in ask(repaired))
        print([a for a in answers if a["verdict"] in ("differs", "config-rejected")][:5])
        save("catalogue", results)
print(results)
