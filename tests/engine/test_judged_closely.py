"""vLLM 0.36's recorded answers to the token, with cases at edges that a random sample misses."""

import json
from pathlib import Path

import judged
import pytest

from vllm_tune.engine.weights import REPACKED_LAYER_BYTES

MIB = 1 << 20
FOUR_BITS = ("awq", "gptq", "int4", "nvfp4", "mxfp4")


def rows(name):
    return list(map(json.loads, Path(__file__).with_name(name).read_text().splitlines()))


EDGES = rows("judged_edges.jsonl")
ACCEPTED = [row for row in (*rows("judged.jsonl"), *EDGES) if "tokens" in row["answer"]]
# test_judged.py has the one family whose figures differ.
MODELS = sorted({row["case"]["model"].partition("+")[0] for row in ACCEPTED} - {"block-sparse"})


def test_no_verdict_or_figure_differs_at_the_edges():
    found = ((row["case"], judged.differences(row["case"], row["answer"])) for row in EDGES)
    assert [(case, wrong) for case, wrong in found if wrong] == []
    assert not any(judged.evaluation_of(row["case"]).fits is None for row in EDGES)


@pytest.mark.parametrize("family", MODELS)
def test_tokens_are_exact_and_weights_differ_only_by_small_tensors(family):
    for case, answer in map(dict.values, ACCEPTED):
        name, _, scheme = case["model"].partition("+")
        if name != family:
            continue
        found = judged.evaluation_of(case)
        assert found.estimate.kv_cache_tokens == answer["tokens"], case
        # The judge counts weights before they are quantized, padded or repacked for a kernel.
        is_padded = case["target"] == "b200" and found.scenario.model.experts
        if "quantization" not in case["flags"] and not (is_padded or found.unmodelled):
            layers = len(found.scenario.model.layers) if scheme in FOUR_BITS else 0
            ours = found.estimate.budget.weights_bytes - found.estimate.budget.lora_bytes
            excess = min((ours - stage for stage in answer["weights"]), key=abs)
            assert -33 * MIB < excess < 17 * MIB + layers * REPACKED_LAYER_BYTES, case
