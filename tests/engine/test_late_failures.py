"""What the CPU build of 0.32.0 accepted on AVX2, and then died of."""

import pytest
from families import FAMILIES, config_of
from support import host_file, model_folder

CASES = [
    ("dense+awq", ""),
    ("dense+gptq", ""),
    ("dense+int4", ""),
    ("dense+fp8-static", ""),
    ("moe+fp8-channel", ""),
    ("shortcut", ""),
    ("dense", "--set quantization=fp8"),
    ("dense", "--set block-size=16"),
    ("delta-net", "--set dtype=float16"),
    ("delta-net", "--set dtype=float32"),
]
SERVED = ["dense", "dense+int8", "dense+fp8-channel", "moe", "delta-net", "mla", "wide-heads"]


@pytest.fixture
def errors(cli):
    def run(config, options="", flags="avx2"):
        host = host_file(nodes=1, flags=flags)
        target = f"--host-file {host} --vllm-version 0.32.0 --set gpu-memory-utilization=0.5"
        report = cli(f"explain ./{model_folder(config)} {target} {options} --format json").json
        return {f["code"] for f in report["findings"] if f["severity"] == "error"}

    return run


@pytest.mark.parametrize(("model", "options"), CASES)
def test_what_died_is_refused(errors, model, options):
    assert errors(config_of(model), options) == {"no-kernel"}


@pytest.mark.parametrize("model", SERVED)
def test_what_served_is_not(errors, model):
    assert not errors(config_of(model))


@pytest.mark.parametrize(("width", "expected"), [(48, set()), (72, {"no-kernel"})])
def test_head_widths(errors, width, expected):
    assert errors(FAMILIES["dense"] | {"head_dim": width}) == expected


def test_awq_loads_with_avx512(errors):
    assert not errors(config_of("dense+awq"), flags="avx2 avx512f avx512bw avx512vl avx512dq")
