"""Our scheduler's batches, beside those of vLLM 0.36's own Scheduler class."""

import json
import random
import subprocess
from pathlib import Path

import pytest
from support import ROOT, llama, model_folder

from vllm_tune.engine.speed.scheduler import Limits, Request, Scheduler

pytestmark = pytest.mark.vllm
BLOCK = 16


def random_case(seed, blocks):
    rng = random.Random(seed)
    shared = rng.choice([0, 0, 256])
    # The first request runs alone for a while, which puts any shared prefix in the cache.
    arrivals = [0, *sorted(rng.randrange(8, 150) for _ in range(30))]
    return {
        "token_budget": rng.choice([256, 512, 2048, 8192]),
        "width": rng.choice([4, 16, 64]),
        "long_prefill_threshold": rng.choice([0, 0, 64]),
        "prefix_caching": bool(shared) or rng.random() < 0.5,
        "shared_tokens": shared,
        "blocks": blocks,
        "requests": [(n, rng.randrange(300, 1200), rng.randrange(50, 400)) for n in arrivals],
    }


def our_batches(case):
    settings = {name: value for name, value in case.items() if name in Limits._fields}
    scheduler = Scheduler(Limits(**settings, request_blocks=0.5, token_blocks=1 / BLOCK))
    arrivals, steps = list(enumerate(case["requests"])), []
    while arrivals or scheduler.running or scheduler.waiting:
        while arrivals and arrivals[0][1][0] <= len(steps):
            number, (_, prompt, reply) = arrivals.pop(0)
            scheduler.waiting.append(Request(number, prompt, reply - 1, 0))
        batch, repeats = scheduler.plan(0)
        repeats = min(repeats, arrivals[0][1][0] - len(steps)) if arrivals else repeats
        steps += [[batch.decoders + batch.prompts, batch.decoders + batch.prompt_tokens]] * repeats
        scheduler.advance(repeats)
    return steps, scheduler.preemptions


def their_batches(cases):
    script = Path(__file__).with_name("schedule_with_vllm.py")
    command = [ROOT / ".vllm/parser/bin/python", script, model_folder(llama())]
    output = subprocess.run(command, input=json.dumps(cases), capture_output=True, text=True)
    assert output.returncode == 0, output.stderr[-3000:]
    return json.loads(output.stdout.splitlines()[-1])


def test_batches_are_vllms_own():
    roomy = [random_case(seed, 10_000) for seed in range(12)]
    starved = [random_case(seed, 300) for seed in range(30, 42)]
    answers = their_batches(roomy + starved)
    for case, theirs in zip(roomy, answers, strict=False):
        assert our_batches(case)[0] == [step[:2] for step in theirs], case

    # We count the cache in fractions of a block, so a full one agrees only in its totals.
    our_preemptions = their_preemptions = 0
    for case, theirs in zip(starved, answers[len(roomy) :], strict=True):
        ours, preemptions = our_batches(case)
        assert len(ours) == pytest.approx(len(theirs), rel=0.02), case
        tokens = sum(step[1] for step in theirs)
        assert sum(step[1] for step in ours) == pytest.approx(tokens, rel=0.06), case
        our_preemptions += preemptions
        their_preemptions += sum(step[2] for step in theirs)
    assert our_preemptions == pytest.approx(their_preemptions, rel=0.15)
