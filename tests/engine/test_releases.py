"""Each behaviour begins in one release: the one before it has the old, and all later the new."""

from operator import attrgetter

import pytest
from families import FAMILIES, config_of
from subjects import evaluation
from support import HYBRID, MOE

from vllm_tune.engine import behaviour
from vllm_tune.engine.architectures import releases_with
from vllm_tune.hardware.processors import parse_cpu_option
from vllm_tune.settings.release import format_version, known_releases

XEON6, NGRAM = parse_cpu_option("xeon6"), "--spec-method ngram --spec-tokens 2"


def test_every_threshold_is_a_minor_release_that_exists():
    thresholds = [v for v in vars(behaviour).values() if type(v) is tuple and type(v[0]) is int]
    newest = known_releases()[-1][1]
    assert thresholds
    assert set(thresholds) <= {(0, minor, 0) for minor in range(20, newest + 1)}


def setting(*names):
    return attrgetter(*(f"effective.{name}" for name in names))


def codes(found):
    return {finding.code for finding in found.errors}


# Only 0.36's side is recorded from vLLM. The rest holds the code to what behaviour.py says of each.
CHANGES = [
    (28, "", {"on": "b200"}, setting("max_num_batched_tokens"), 8192, 16384),
    (28, "", {"model": HYBRID}, setting("prefix_caching"), False, True),
    (28, "", {"model": config_of("dense+bitsandbytes")}, codes, set(), {"no-kernel"}),
    (29, "", {"model": MOE}, setting("model_runner"), 1, 2),
    (
        29,
        "--block-size 16 --num-gpu-blocks-override 512",
        {},
        codes,
        set(),
        {"context-exceeds-cache"},
    ),
    (29, "-tp 4", {"model": config_of("moe+fp8"), "on": "h100:4"}, lambda e: e.fits, False, True),
    (29, "", {"model": FAMILIES["mla"], "on": XEON6}, setting("chunked_prefill"), False, True),
    (30, NGRAM, {}, setting("model_runner"), 1, 2),
    (
        30,
        "",
        {"model": FAMILIES["compressed"], "on": XEON6},
        lambda e: "no-kernel" in codes(e),
        True,
        False,
    ),
    (
        32,
        "",
        {"model": FAMILIES["shared-index"], "on": "b200"},
        setting("cache_dtype"),
        "bfloat16",
        "fp8",
    ),
    (33, "", {"on": "gb10"}, setting("max_num_seqs"), 1024, 256),
    (34, "", {}, setting("block_size", "fraction"), (16, 0.92), (64, 1)),
    (35, "", {"on": "b200"}, lambda e: max(e.effective.capture_sizes), 1024, 8192),
]


@pytest.mark.parametrize(("minor", "words", "subject", "read", "old", "new"), CHANGES)
def test_a_behaviour_begins(minor, words, subject, read, old, new):
    releases = [release for release in known_releases() if release[1] >= minor - 1]
    found = [read(evaluation(words, release=format_version(r), **subject)) for r in releases]
    assert found == [old if release[1] < minor else new for release in releases]


@pytest.mark.parametrize(("model", "minor"), [(FAMILIES["mamba"], 32), (HYBRID, 33)])
def test_a_cached_prefix_takes_a_third_state_block(model, minor):
    found = (
        evaluation("--enable-prefix-caching", model=model, release=f"0.{n}.0")
        for n in (minor - 1, minor)
    )
    assert [each.estimate.cache.state_blocks for each in found] == [2, 3]


def test_blackwell_pads_each_experts_shard_to_128_columns():
    old, new = (evaluation("-tp 8", "b200:8", MOE, release=f"0.{n}.0").estimate for n in (30, 31))
    assert (
        new.budget.weights_bytes - old.budget.weights_bytes == 24 * 64 * 3 * 2048 * (128 - 96) * 2
    )


def test_a_current_class_has_no_last_release():
    assert releases_with("LlamaForCausalLM") == "0.26.0 or later"
    assert releases_with("NovelForCausalLM") is None
