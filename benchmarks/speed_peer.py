"""Our predictions beside aiconfigurator's: errors on the H100 and H200 points, and time.

    python benchmarks/speed_peer.py accuracy DATA VENV
    python benchmarks/speed_peer.py time DATA VENV PATH/TO/recipe_json_to_vllm_config.py

VENV has aiconfigurator 0.12.0, which is given local folders only, and its defaults.
Our errors here are with the shipped constants; fit_speed.py has those outside the fit.
"""

import json
import math
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from fit_speed import summary
from speed_least_squares import residuals
from speed_points import RESULTS, load_points, shape

from vllm_tune.engine.speed.constants import fitted

ESTIMATE = """
import json, sys
from aiconfigurator.cli.api import cli_estimate
answers = []
for case in json.load(sys.stdin):
    try:
        found = cli_estimate(backend_name="vllm", **case)
        answers.append({"tpot": found.tpot, "ttft": found.ttft, "tokens": found.raw["tokens/s"]})
    except Exception:
        answers.append(None)
print("\\n" + json.dumps(answers))
"""
ENV = {**os.environ, "HF_HUB_OFFLINE": "1"}
RUNS = 9


def peer_case(point, folder):
    workload = point.scenario.workload
    case = {
        "model_path": str(folder),
        "system_name": f"{point.device}_sxm",
        "isl": workload.input_tokens,
        "osl": workload.output_tokens,
        "batch_size": workload.concurrency,
    }
    return case | ({"moe_ep_size": 1, "moe_tp_size": 1} if point.scenario.model.experts else {})


def accuracy(data, venv):
    folders = {
        shape(path.parent): path.parent for path in data.glob("speed/hopper/models/*/config.json")
    }
    points = [
        point
        for point in load_points(data)
        if point.source == "hopper" and point.scenario.workload.concurrency
    ]
    cases = json.dumps([peer_case(point, folders[point.scenario.model]) for point in points])
    output = subprocess.check_output(
        [venv / "bin/python", "-c", ESTIMATE], input=cases.encode(), env=ENV
    )
    theirs, answered = {}, []
    for point, answer in zip(points, json.loads(output.splitlines()[-1]), strict=True):
        if answer:
            measured = {n: m for n, m in point.measured.items() if n in answer}
            answered.append(point._replace(measured=measured))
            theirs[point.id] = [math.log(answer[n] / m) for n, m in measured.items()]
    ours = {point.id: residuals(point, fitted()) for point in answered}
    scores = {"aiconfigurator": summary(answered, theirs), "vllm-tune": summary(answered, ours)}
    return {"asked": len(points), **scores}


def cpu_seconds(command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, capture_output=True, env=ENV).check_returncode()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def time(data, venv, upstream):
    model = data / "speed/hopper/models/meta-llama--Llama-3.1-8B"
    os.chdir(tempfile.mkdtemp())
    recipe = {
        "hardware": "h100",
        "deploy_type": "single_node",
        "argv": ["vllm", "serve", str(model)],
    }
    Path("recipe.json").write_text(json.dumps(recipe))
    explain = [sys.executable, "-m", "vllm_tune", "explain", "recipe.json", "--gpu", "h100"]
    loads = {
        "64 users": "--concurrency 64 --input-tokens 1000 --output-tokens 200",
        "640 users": "--concurrency 640 --input-tokens 1000 --output-tokens 200",
        "64 users, 10x the tokens": "--concurrency 64 --input-tokens 10000 --output-tokens 2000",
        "16 requests/s": "--target-qps 16 --input-tokens 1000 --output-tokens 200",
    }
    peer = "cli estimate --system h100_sxm --backend vllm --isl 1000 --osl 200 --batch-size 64"
    commands = {
        "upstream's conversion": [sys.executable, upstream, "recipe.json"],
        "aiconfigurator": [venv / "bin/aiconfigurator", *peer.split(), "--model-path", model],
        "explain, no workload": explain,
        **{f"explain, {name}": explain + words.split() for name, words in loads.items()},
    }
    # Interleaved, so that a slow moment of the machine hits every command alike.
    rounds = [list(map(cpu_seconds, commands.values())) for _ in range(RUNS)]
    seconds = dict(zip(commands, map(median, zip(*rounds, strict=True)), strict=True))
    base = seconds["upstream's conversion"]
    return {
        name: {"cpu_s": round(s, 3), "ratio": round(s / base, 1)} for name, s in seconds.items()
    }


if __name__ == "__main__":
    what, *paths = sys.argv[1:]
    found = {"accuracy": accuracy, "time": time}[what](*(Path(path).resolve() for path in paths))
    print(text := json.dumps(found, indent=1))
    (RESULTS / f"speed_peer_{what}.json").write_text(text + "\n")
