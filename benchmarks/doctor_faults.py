"""Score `doctor` on windows of 10 s: recorded from the real CPU build, and simulated for GPUs.

usage: doctor_faults.py           score the diagnoses; needs no server
       doctor_faults.py --gains   follow the advice on real servers, and measure the gain
"""

import json
import lzma
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import yaml
from doctor_record import (
    BASE,
    FAULTS,
    LOADS,
    RECORDINGS,
    SCRAPES_PER_WINDOW,
    WINDOW_S,
    loaded,
    sample,
)
from doctor_simulate import Scraped
from harness import save, server_for

from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.inspect import inspect
from vllm_tune.commands.options import SourceOptions
from vllm_tune.commands.translate import Overrides
from vllm_tune.engine.scenario import Scenario
from vllm_tune.measure.doctor.advice import examine
from vllm_tune.measure.doctor.limits import Settings
from vllm_tune.measure.doctor.metrics import observe
from vllm_tune.measure.doctor.scrape import parse_scrape
from vllm_tune.rules.evaluation import evaluate
from vllm_tune.settings.launch import Launch

WINDOWS, WARM_UP_WINDOWS, GAIN_WINDOWS = 20, 3, 4
# The right answer, and how the options differ from Qwen3-8B's on an H100.
SIMULATED = {
    "healthy": ("healthy", {}),
    "narrow batch": ("batch-width-bound", {"set": {"max-num-seqs": 16}}),
    "wide batch, still full": (
        "batch-width-bound",
        {"concurrency": 200, "input_tokens": 300, "set": {"max-num-seqs": 96}},
    ),
    "small cache": ("kv-cache-bound", {"gpu": "l4", "max_model_len": 4096}),
    "long prompts, small budget": (
        "token-budget-bound",
        {
            "input_tokens": 4000,
            "output_tokens": 32,
            "set": {"max-num-batched-tokens": 256, "max-num-seqs": 128},
        },
    ),
    "long prompts, large budget": (
        "hardware-saturated",
        {"input_tokens": 4000, "output_tokens": 4, "set": {"max-num-batched-tokens": 16384}},
    ),
    "small model, many streams": (
        "front-end-bound",
        {
            "source": "qwen3-0.6b-cpu",
            "hardware": "h100",
            "concurrency": 512,
            "input_tokens": 16,
            "output_tokens": 64,
        },
    ),
}


def evaluation(**given):
    options, inputs = SourceOptions(**given), Inputs()
    target = inputs.target(options)
    return inspect(inputs.recipe(options, target), target, Overrides.of(options))


def on_this_host(flags, **more):
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.yml")
        config.write_text(yaml.safe_dump(flags))
        return evaluation(source=config, detect_hardware=True, vllm_version="0.32.0", **more)


def seen_in(scrapes):
    return observe([parse_scrape(text, "scrape", time_s) for time_s, text in scrapes])


def diagnosis(seen, server):
    settings = Settings(server.effective.max_num_seqs, server.effective.max_num_batched_tokens)
    return examine(seen, settings if server.launch.flags else Settings(), server)


def score(case, right, scrapes, server):
    """With the config and its target, and with the metrics alone."""
    starts = range(0, len(scrapes) - SCRAPES_PER_WINDOW, SCRAPES_PER_WINDOW)
    windows = [seen_in(scrapes[start : start + SCRAPES_PER_WINDOW + 1]) for start in starts]
    blank = evaluate(Launch(), Scenario(server.scenario.release, workload=server.scenario.workload))
    result = {"case": case, "right": right}
    for name, known in (("with_config", server), ("metrics_alone", blank)):
        result[name] = Counter(diagnosis(seen, known).limit.value for seen in windows)
    print(json.dumps(result), flush=True)
    return result


def recorded():
    for fault in FAULTS:
        recording = json.loads(lzma.decompress((RECORDINGS / f"{fault}.json.xz").read_bytes()))
        for load in filter(recording.get, LOADS):
            yield score(
                f"{fault}, {load} load", fault, recording[load], on_this_host(recording["flags"])
            )
        if fault == "healthy":
            # No step on this server is as short as a millisecond.
            hurried = on_this_host(recording["flags"], tpot_sla_ms=1)
            yield score("missed objective", "hardware-saturated", recording["main"], hurried)


def simulated():
    usual = {"source": "qwen3-8b-h100", "gpu": "h100", "concurrency": 64, "length_spread": 0.5}
    usual |= {"input_tokens": 1000, "output_tokens": 200}
    for case, (right, options) in SIMULATED.items():
        server, skipped = evaluation(**usual | options), WARM_UP_WINDOWS * SCRAPES_PER_WINDOW
        count = skipped + WINDOWS * SCRAPES_PER_WINDOW + 1
        scrapes = Scraped(server, WINDOW_S / SCRAPES_PER_WINDOW, count).take()
        yield score(case, right, scrapes[skipped:], server)


def cpu_seconds():
    children = psutil.Process().children(recursive=True)
    return Counter({child.pid: sum(child.cpu_times()[:2]) for child in children})


def measured(flags):
    """What was seen, and the tokens for each second that the one worker thread had a core."""
    load = LOADS["main"]._replace(windows=GAIN_WINDOWS)
    with server_for(flags) as server, loaded(server, load):
        before = cpu_seconds()
        seen = seen_in(sample(server, load.windows))
        worker_s = max((cpu_seconds() - before).values())
        return seen, seen.output_tokens_per_s * seen.seconds / worker_s


def gains():
    for fault in filter(FAULTS.get, FAULTS):
        flags = BASE | FAULTS[fault]
        before, cpu_before = measured(flags)
        move = diagnosis(before, on_this_host(flags)).move
        after, cpu_after = measured(dict(Launch.of(flags).apply(move.change.settings).flags))
        result = {
            "fault": fault,
            "advice": move.change.options(),
            "output_tokens_per_s": [before.output_tokens_per_s, after.output_tokens_per_s],
            "predicted_gain": move.throughput,
            "gain": after.output_tokens_per_s / before.output_tokens_per_s,
            # On a busy machine this one is steadier.
            "gain_per_cpu_second": cpu_after / cpu_before,
        }
        print(json.dumps(result), flush=True)
        yield result


if __name__ == "__main__":
    if "--gains" in sys.argv:
        save("doctor_gains", list(gains()))
    else:
        save("doctor_faults", {"recorded": list(recorded()), "simulated": list(simulated())})
