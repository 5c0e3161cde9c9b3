"""Predictions beside real serving on this CPU, for three sizes of model. None is in the fit.

python benchmarks/cpu_speed.py [SHAPE...]
"""

import sys
from statistics import median

from harness import drive, save, server_for
from shapes import SHAPES, llama

from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.detect import detect_host
from vllm_tune.models.reader import ModelFiles, read_shape
from vllm_tune.rules.evaluation import evaluate
from vllm_tune.settings.flags import load_table
from vllm_tune.settings.launch import Launch
from vllm_tune.workload import Workload

MODELS = {"0.2B": SHAPES["mistral"], "0.6B": SHAPES["qwen3"], "1.7B": llama(24, 2048, 8192, 32, 32)}
FLAGS = {"enforce-eager": True, "dtype": "float32", "max-model-len": 1024}
FLAGS |= {"kv-cache-memory-bytes": 2 << 30, "gpu-memory-utilization": 0.5}
ENV = {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
# Tokens in and out, users and requests.
LOADS = ((128, 32, 1, 3), (128, 32, 8, 8))


def predicted(config, load):
    scenario = Scenario(
        release=load_table("0.32.0"),
        platform="cpu",
        host=detect_host(),
        model=read_shape(ModelFiles(config)),
        workload=Workload(*load[:3], requests=load[3]),
        has_target=True,
    )
    found = evaluate(Launch.of(FLAGS, ENV), scenario).performance
    return [round(x, 1) for x in (found.output_tokens_per_s, found.ttft_ms.p99, found.tpot_ms.p99)]


runs = []
for name in sys.argv[1:] or MODELS:
    with server_for(FLAGS, ENV, MODELS[name]) as server:
        for seed, load in enumerate(LOADS):
            seen = drive(server, *load, seed=seed)
            measured = (seen.output_tokens_per_s, seen.ttft_p99_ms, seen.tpot_p99_ms)
            run = {"model": name, "load": load, "measured": [round(x, 1) for x in measured]}
            runs.append(run | {"predicted": predicted(MODELS[name], load)})
            print(runs[-1], flush=True)
errors = {
    figure: round(median(abs(run["predicted"][n] / run["measured"][n] - 1) for run in runs), 3)
    for n, figure in enumerate(("tokens/s", "TTFT p99", "TPOT p99"))
}
print("median errors:", errors)
save("cpu_speed", {"median errors": errors, "runs": runs})
