"""Every fix that is printed works when it is followed."""

import shlex

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from support import HYBRID, LLAMA_70B, MOE, llama, model_folder, write

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SHAPES = [
    llama(),
    LLAMA_70B,
    HYBRID,
    MOE | {"quantization_config": FP8},
    llama(64, 5120, 25600, 64),
]
TARGETS = [
    "--gpu t4",
    "--gpu l4:2",
    "--gpu rtx_4090:3",
    "--gpu a100-40:8",
    "--gpu h100",
    "--cpu xeon6:8",
]
FLAGS = ["", "tp=3", "tp=8", "gpu-memory-utilization=0.2", "dtype=bfloat16", "max-model-len=200000"]


@settings(max_examples=40)
@given(
    st.sampled_from(range(len(SHAPES))),
    st.sampled_from(TARGETS),
    st.lists(st.sampled_from(FLAGS), max_size=2),
    st.sampled_from(["0.26.0", "0.36.0"]),
)
def test_a_fix_works_when_followed(cli, shape, target, flags, release):
    sets = " ".join(f"--set {flag}" for flag in flags if flag)
    model = model_folder(SHAPES[shape], f"model{shape}")
    command = f"explain {model} {target} {sets} --vllm-version {release} --format json"
    for fix in cli(command).json["fixes"]:
        event("a fix was followed")
        after = cli(command, *shlex.split(fix["options"])).json
        assert after["fits"], fix
        assert f"{after['kv_cache_tokens']:,} KV tokens" in fix["outcome"]


def test_more_gpus_are_the_fewest_that_will_do(cli):
    model = model_folder(llama(64, 5120, 25600, 64, head_dim=128, max_position_embeddings=40960))
    fixes = cli(f"explain {model} --gpu rtx_4090:3 --format json").json["fixes"]
    assert [fix["options"].split(" --")[0] for fix in fixes][-1] == "--gpu rtx_4090:4"


@pytest.mark.parametrize(
    "line", ["limit-mm-per-prompt: image=2", "bogus: 1", 'enforce-eager: "true"']
)
def test_explain_and_check_agree_on_a_config_as_it_is_written(cli, line):
    write("config.yml", f"model: {model_folder(llama())}\nport: 1\n{line}\n")
    explained = cli("explain config.yml --gpu h100 --format json")
    assert (explained.status, explained.json["fits"]) == (3, False)
    assert explained.codes == cli("check config.yml --gpu h100 --format json").codes
    assert "to spare" not in cli("explain config.yml --gpu h100").out
