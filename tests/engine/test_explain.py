import pytest
from support import HYBRID, LLAMA_70B, llama, model_folder, write

MLA = llama(kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128)


@pytest.fixture
def explain(cli):
    def run(options, shape=None):
        folder = model_folder(shape or llama(), f"model{abs(hash(str(shape)))}")
        return cli(f"explain --no-recipe --format json --model {folder} {options}").json

    return run


def test_llama_8b_matches_its_real_start_on_an_h100(explain):
    report = explain("--gpu h100 --vllm-version 0.26.0")
    assert report["kv_cache_tokens"] == pytest.approx(462_944, rel=0.002)
    assert report["model"] == {"layers": 32, "attention_heads": 32, "kv_heads": 8, "head_size": 128}


@pytest.mark.parametrize(
    ("options", "tokens", "seqs"),
    [
        ("--gpu h100", 8192, 1024),
        ("--gpu a100", 2048, 256),
        ("--gpu gb10", 2048, 256),
        ("--gpu gb10 --vllm-version 0.32.0", 8192, 1024),
        ("--gpu b200", 16384, 1024),
        ("--gpu b200 --vllm-version 0.26.0", 8192, 1024),
        ("--gpu h100 --set performance-mode=throughput", 16384, 2048),
        ("--gpu h100 --set enable-chunked-prefill=false", 131072, 1024),
        ("--gpu h100 --set max-num-seqs=2 --max-model-len 512", 1024, 2),
        ("--gpu h100 --set max-num-batched-tokens=512", 512, 512),
    ],
)
def test_real_defaults(explain, options, tokens, seqs):
    report = explain(options)
    assert (report["max_num_batched_tokens"], report["max_num_seqs"]) == (tokens, seqs)


def test_tp_divides_a_gqa_cache_but_not_an_mla_one(explain):
    def tokens(shape, tp):
        return explain(f"--gpu h100:8 --set tp={tp} --set kv-cache-memory-bytes=18G", shape)[
            "kv_cache_tokens"
        ]

    assert tokens(llama(), 8) == 8 * tokens(llama(), 1)
    assert tokens(MLA, 8) == tokens(MLA, 1)


def test_a_misfit_lists_fixes_that_do_fit(explain):
    shape = {**LLAMA_70B, "quantization_config": {"quant_method": "fp8"}}
    report = explain("--gpu h100", shape)
    assert not report["fits"]
    assert len(report["fixes"]) >= 2
    for fix in report["fixes"]:
        assert explain(f"--gpu h100:2 {fix['options'].split(' on ')[0]}", shape)["fits"]


def test_a_draft_head_costs_weights_and_cache(explain):
    plain = explain("--gpu h100")
    drafted = explain('--gpu h100 --set sc={"method":"eagle3","num_speculative_tokens":3}')
    assert drafted["weights_bytes"] > plain["weights_bytes"]
    assert drafted["kv_cache_tokens"] < plain["kv_cache_tokens"] * 32 / 33


def test_the_workload_is_counted_in_requests_and_steps(explain):
    report = explain(
        "--gpu h100 --input-tokens 20000 --set long-prefill-token-threshold=4096", HYBRID
    )
    assert (
        report["workload"]["prefill_steps"],
        report["workload"]["prefill_steps_under_load"],
    ) == (3, 5)


@pytest.mark.parametrize(
    "shape",
    [
        llama(layer_types=["novel_attention"]),
        llama(rwkv_heads=4),
        llama(hidden="wide", model_type=None),
        {},
    ],
)
def test_an_unknown_layout_is_never_guessed(explain, shape):
    assert "cannot estimate" in explain("--gpu h100", shape or {"a": 1})["error"]["message"]


def test_the_hugging_face_cache_revision_overrides_and_real_sizes_are_used(cli):
    write("hub/models--org--m/refs/v2", "abc")
    write("hub/models--org--m/snapshots/abc/config.json", llama())
    write(
        "hub/models--org--m/snapshots/abc/model.safetensors.index.json",
        {"metadata": {"total_size": 17 * 10**9}},
    )
    command = "explain --no-recipe --model org/m --gpu h100 --format json"
    assert "--model-config" in cli(command).err
    report = cli(
        f"{command} --set revision=v2 --set hf-overrides.max_position_embeddings=4096"
    ).json
    assert report["max_model_len"] == 4096
    assert report["weights_bytes"] == pytest.approx(17e9, rel=0.001)


def test_the_text_fits_one_screen(cli):
    lines = cli("explain qwen3-8b-h100").out.splitlines()
    assert len(lines) <= 26
    assert len(cli("explain qwen3-8b-h100 --input-tokens 1000").out.splitlines()) <= 2 * 26
    assert any(line.startswith("Fits") for line in lines)


def test_defaults_and_shape_are_given_even_without_an_estimate(explain):
    report = explain("--gpu trillium")
    assert (report["fits"], report["max_num_batched_tokens"], report["model"]["layers"]) == (
        None,
        1024,
        32,
    )


def test_a_reported_14b_does_not_fit_its_context_on_two_4090s(explain):
    options = "--gpu rtx_4090_2x --set tp=2 --set gpu-memory-utilization=0.98 --vllm-version 0.26.0"
    report = explain(options, llama(48, 5120, 13824, 40, vocab_size=152064))
    assert not report["fits"]
    assert report["weights_bytes"] / 2**30 == pytest.approx(13.9476, rel=0.02)
