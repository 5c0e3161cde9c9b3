"""What is said of a launch that will not start, or that cannot be vouched for."""

import re
from dataclasses import replace

import pytest
from pytest import approx
from subjects import evaluation
from support import GIB, HYBRID, LLAMA_70B

from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.hardware.processors import parse_cpu_option

FIXED = "--no-enable-extensible-kv-cache --gpu-memory-utilization"


def figures(found):
    """The sizes in its message, in bytes."""
    return [float(n) * GIB for n in re.findall(r"(-?[\d.]+) GiB", found.estimate.failure.message)]


def near(*sizes):
    return approx(sizes, abs=0.011 * GIB)


def test_weights_that_leave_no_cache():
    found = evaluation(f"{FIXED} 0.7", model=LLAMA_70B)
    total, weights, *_, cache = found.estimate.budget[:6]
    assert figures(found) == near(weights, 0.7 * total, total, cache)


def test_a_context_that_exceeds_the_cache():
    """vLLM stores 128 KiB for each of this model's tokens."""
    found = evaluation(f"--kv-cache-memory-bytes {3 * GIB} --max-model-len 65536")
    assert figures(found) == near(8 * GIB, 3 * GIB)
    assert found.estimate.failure.message.endswith(f"{3 * 8192 - 64:,}")


def test_a_warm_up_that_fails_is_short_by_what_a_smaller_cache_frees():
    def with_cache(size):
        return evaluation(f"--kv-cache-memory-bytes {round(size)}")

    left, needed = figures(with_cache(62 * GIB))
    assert figures(with_cache(63 * GIB)) == near(left - GIB, needed)
    most = 62 * GIB - (needed - left)
    failures = [with_cache(most + share * GIB).estimate.failure for share in (-0.02, 0.02)]
    assert [failure and failure.code for failure in failures] == [None, "warm-up-out-of-memory"]


def test_an_occupied_gpu():
    gpu = replace(*parse_gpu_option("h100"), memory_bytes=80 * GIB, used_bytes=30 * GIB)
    found = evaluation(f"{FIXED} 0.625", replace(parse_cpu_option("xeon6"), accelerators=(gpu,)))
    asked, free = figures(found)
    # CUDA's own context takes about half a gibibyte.
    assert (asked, 49 < free / GIB < 49.6) == (50 * GIB, True)


@pytest.mark.parametrize(("seqs", "code"), [(100, None), (101, "too-few-mamba-blocks")])
def test_each_sequence_needs_a_mamba_block(seqs, code):
    words = f"--num-gpu-blocks-override 100 --max-num-seqs {seqs}"
    failure = evaluation(words, "h200", HYBRID).estimate.failure
    assert (failure and failure.code) == code


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--moe-backend deep_gemm_mega_moe", "moe-backend"),
        ("--mm-processor-device cuda", "mm-processor-device"),
        ("--mamba-ssm-cache-dtype fp8", "mamba-ssm-cache-dtype"),
        ("--model-impl transformers", "model-impl"),
        ("--quantization torchao", "quantization"),
        ("--prefill-context-parallel-size 2", "prefill-context-parallel-size"),
        ("--prefill-context-parallel-size 1 --model-impl vllm --quantization fp8", None),
    ],
)
def test_a_setting_whose_memory_is_not_followed_is_named(words, named):
    found = evaluation(words).unmodelled
    assert [each.partition(":")[0] for each in found] == ([named] if named else [])


def test_the_null_block_alone_is_no_cache():
    assert evaluation("--num-gpu-blocks-override 1").estimate.failure.code == "no-memory-for-cache"
