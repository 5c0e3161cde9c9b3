"""The scheduler, against batches recorded from vLLM 0.36's, and against plain bookkeeping.

scheduled.jsonl holds cases of real/test_scheduler.py, each with its answer: for each run of like
steps, their number and each one's requests, tokens and preemptions.
"""

import json
from pathlib import Path

import pytest
from pytest import approx
from real.test_scheduler import our_batches

from vllm_tune.engine.speed.scheduler import Limits, Request, Scheduler

ROWS = list(map(json.loads, Path(__file__).with_name("scheduled.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("row", ROWS)
def test_batches_are_those_that_vllm_made(row):
    theirs = [step for count, *step in row["runs"] for _ in range(count)]
    ours, preemptions = our_batches(row["case"])
    if row["case"]["blocks"] > 1000:
        assert ours == [step[:2] for step in theirs]
    # We count the cache in fractions of a block, so a full one agrees only in its totals.
    assert len(ours) == approx(len(theirs), rel=0.02)
    assert sum(step[1] for step in ours) == approx(sum(step[1] for step in theirs), rel=0.06)
    assert preemptions == approx(sum(step[2] for step in theirs), rel=0.3, abs=2)


def drained(limits, lengths, one_at_a_time=False):
    scheduler, runs = Scheduler(limits), []
    scheduler.waiting.extend(Request(n, *length, 0) for n, length in enumerate(lengths))
    while scheduler.running or scheduler.waiting:
        batch, steps = scheduler.plan(0)
        runs.append((batch, 1 if one_at_a_time else steps))
        scheduler.advance(runs[-1][1])
    return scheduler, runs


@pytest.mark.parametrize("stride", [1, 3])
def test_every_token_sees_those_before_it_once(stride):
    lengths = [(900, 40), (70, 300), (2500, 7), (333, 0)]
    _, runs = drained(Limits(256, 3, long_prefill_threshold=100, stride=stride), lengths)
    decoding = sum(batch.decoders * batch.context * steps for batch, steps in runs)
    assert decoding == approx(sum(p + stride * n for p, steps in lengths for n in range(steps)))
    prefilling = sum(batch.prompt_tokens * batch.prompt_context * steps for batch, steps in runs)
    assert prefilling == approx(sum(prompt**2 / 2 for prompt, _ in lengths))


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize("budget", [24, 2048])
def test_a_run_of_like_steps_is_those_steps_one_by_one(stride, prefix_caching, budget):
    cache = {"blocks": 150, "request_blocks": 3, "token_blocks": 1 / 16}
    limits = Limits(budget, 8, prefix_caching=prefix_caching, stride=stride, **cache)
    lengths = [(200 + 131 * n % 700, (900 - 97 * n % 500) // stride) for n in range(8)]
    (merged, runs), (single, steps) = drained(limits, lengths), drained(limits, lengths, True)
    assert [(b.decoders, b.prompt_tokens) for b, count in runs for _ in range(count)] == [
        (b.decoders, b.prompt_tokens) for b, _ in steps
    ]
    assert merged.preemptions == single.preemptions > 0
    assert (merged.context, merged.prefilled, len(runs) < len(steps) / 10) == (0, 0, True)


def test_without_chunks_a_prompt_waits_for_a_step_that_holds_it_whole():
    lengths = [(600, 5), (400, 5), (900, 5), (99, 5), (1, 5)]
    _, runs = drained(Limits(1000, 8, chunked_prefill=False), lengths)
    assert [batch.prompt_tokens for batch, _ in runs[:3]] == [1000, 900, 100]
