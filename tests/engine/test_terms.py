"""Each memory term beyond plain weights and cache, and what is named as not modelled."""

import json
import re
import statistics

import pytest
from families import FAMILIES, config_of
from support import GIB, ROOT, SHARED, llama, model_folder, needs_shared, shared_cases

from vllm_tune.engine.overheads import FITTED
from vllm_tune.engine.unmodelled import FLAGS
from vllm_tune.engine.weights import checkpoint_bytes
from vllm_tune.models.reader import ModelFiles, read_shape
from vllm_tune.settings.flags import load_table

MIB = 1 << 20
OLD = "--vllm-version 0.26.0"
CASES = [c for c in shared_cases("cases/cases.json") if c.id in ("g12", "g15", "g16", "g19", "g33")]


@pytest.fixture
def explain(cli):
    def run(options, shape=None):
        folder = model_folder(shape or llama(), f"model{abs(hash(str(shape)))}")
        return cli(f"explain --no-recipe --format json --model {folder} {options}").json

    return run


def test_lora_slots_weigh_what_they_did_on_an_h200(explain):
    plain, adapted = (explain(f"--gpu h200 {OLD} --set enable-lora={on}") for on in (0, 1))
    assert (adapted["weights_bytes"] - plain["weights_bytes"]) / MIB == pytest.approx(88, abs=1)
    many = "--set enable-lora=1 --set max-loras=16 --set max-lora-rank=256 --max-model-len 2048"
    assert explain(f"--gpu l4 {many}")["fits"] is False


def test_ngram_raises_the_peak_as_it_did_on_an_h200(explain):
    drafts = '--set sc={"method":"ngram","num_speculative_tokens":4}'
    report = explain(f"--gpu h200 {OLD} --set enforce-eager=1 {drafts}")
    assert report["activation_bytes"] / MIB == pytest.approx(3942, rel=0.05)


def test_every_spelling_of_a_draft_costs_the_same(explain):
    draft = model_folder(llama(16, 2048, 8192), "draft")
    spellings = (
        f"--set spec-model={draft} --set spec-tokens=3",
        f"--set spec-model={draft} --set spec-method=draft_model --set spec-tokens=3",
        f"--set sc.model={draft} --set sc.num_speculative_tokens=3",
    )
    sizes = {explain(f"--gpu h100 {spelling}")["weights_bytes"] for spelling in spellings}
    assert len(sizes) == 1
    assert sizes.pop() > explain("--gpu h100")["weights_bytes"] + 2 * GIB


def test_encoders_are_profiled_unless_they_are_left_out(explain):
    whole, text, skipped = (
        explain(f"--gpu h100 --vllm-version 0.32.0 {more}", FAMILIES["vision"])["activation_bytes"]
        for more in ("", "--set language-model-only=1", "--set skip-mm-profiling=1")
    )
    assert whole > text + GIB
    assert skipped == text


def test_a_pooling_model_needs_no_output_layer_or_sampler(explain):
    plain, pooled = explain("--gpu h100"), explain("--gpu h100 --set runner=pooling")
    assert plain["weights_bytes"] - pooled["weights_bytes"] == 128256 * 4096 * 2
    assert pooled["activation_bytes"] < plain["activation_bytes"]


def test_mxfp4_on_load_shrinks_the_layers(explain):
    assert explain("--gpu h100 --set quantization=mxfp4")["weights_bytes"] < 6 * GIB


@pytest.mark.parametrize(
    ("options", "fraction"),
    [
        ("--gpu h100", 1),
        ("--gpu b70", 0.92),
        ('--gpu h100 --set kv-transfer-config={"kv_connector":"NixlConnector"}', 0.92),
    ],
)
def test_where_the_cache_is_extensible(explain, options, fraction):
    assert explain(options)["settings"]["gpu-memory-utilization"]["value"] == fraction


def test_searched_blocks_have_their_own_sizes():
    whole = {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 5.25}}
    half = {"attention": {"no_op": True}, "ffn": {"ffn_mult": 5.25}}
    searched, plain = (
        read_shape(ModelFiles(config))
        for config in (llama(2, block_configs=[whole, half]), llama(2))
    )
    assert searched.layers[0] == plain.layers[0]
    assert searched.layers[1] == ((), {"mlp": plain.layers[1].parameters["mlp"]})


@needs_shared
@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("nvidia/Llama-3_3-Nemotron-Super-49B-v1", 49),
        ("meta-llama/Llama-3.2-11B-Vision-Instruct", 11),
    ],
)
def test_models_that_the_judge_cannot_build_have_the_size_in_their_names(model, billions):
    config = json.loads((SHARED / "models" / model / "config.json").read_text())
    assert checkpoint_bytes(read_shape(ModelFiles(config))) / 2e9 == pytest.approx(
        billions, rel=0.04
    )


@pytest.mark.parametrize(
    ("options", "shape", "named"),
    [
        ("--set enable-dbo=1", None, "enable-dbo"),
        ("--set all2all-backend=deepep_low_latency", None, "all2all-backend"),
        ("--set spec-method=eagle3 --set spec-tokens=3", None, "eagle3 draft"),
        ("", llama(novel_kv_pool_size=4), "novel_kv_pool_size"),
        ("", llama(architectures=["NovelForCausalLM"]), "NovelForCausalLM"),
    ],
)
def test_what_is_not_modelled_is_named_and_is_no_plain_fit(explain, options, shape, named):
    report = explain(f"--gpu h100 {options}", shape)
    assert (report["fits"], report["kv_cache_tokens"] > 0) == (None, True)
    assert named in " ".join(report["unmodelled"])


@pytest.mark.parametrize(
    ("options", "model", "fits"),
    [
        ("--gpu b70", "dense+nvfp4", False),
        ("--gpu b70", "dense+awq", True),
        ("--gpu b70", "moe+awq", None),
        ("--gpu b70", "sparse-mla", None),
        ("--gpu b70 --set kv-cache-dtype=fp8", "sparse-mla", False),
        ("--gpu mi300x", "dense+nvfp4", None),
        ("--gpu mi300x", "sinks+mxfp4", True),
        ("--gpu mi300x --set dtype=float32", "mla", False),
        ("--gpu mi300x", "sparse-mla", None),
        ("--gpu mi300x --env VLLM_ROCM_USE_AITER=1", "sparse-mla", True),
        ("--gpu mi355x", "sparse-mla", True),
    ],
)
def test_amd_and_intel_gpus_load_what_vllms_source_says(explain, options, model, fits):
    assert explain(f"{options} --max-model-len 4096", config_of(model))["fits"] is fits


def test_a_class_that_cuts_its_shared_expert_does_so_across_replicas_too(explain):
    """vLLM 0.36 refuses the first, for shards of 192 in blocks of 128, and takes the second."""
    options = "--gpu h100:16 --set tp=8 --set dp=2 --set enable-expert-parallel=1"
    assert explain(options, config_of("shared-moe+fp8"))["fits"] is False
    assert explain(options, config_of("mla+fp8"))["fits"] is True


def test_windows_in_blocks_that_the_cpu_kernel_does_not_take_are_refused(explain):
    verdicts = [
        explain(f"--cpu xeon6 --set block-size={size}", FAMILIES["siglip"])["fits"]
        for size in (24, 32)
    ]
    assert verdicts == [False, True]


@needs_shared
def test_kimi_k3_needs_what_the_mxfp4_method_does(explain):
    config = json.loads((SHARED / "models/moonshotai/Kimi-K3/config.json").read_text())
    assert "no-kernel" in [finding["code"] for finding in explain("--gpu t4", config)["findings"]]


def test_each_flag_is_modelled_or_unmodelled_or_known_to_take_no_memory():
    """A new release's flags fail this until someone has decided which they are."""
    sources = [
        *(ROOT / "src/vllm_tune/engine").glob("*.py"),
        ROOT / "src/vllm_tune/settings/ranks.py",
    ]
    read = {flag for path in sources for flag in re.findall(r'"([\w-]+)"', path.read_text())}
    listed = (ROOT / "tests/engine/flags_without_memory.txt").read_text().splitlines()
    harmless = {flag for line in listed if not line.startswith("#") for flag in line.split()}
    assert set(load_table("0.36.0").flags) - read - FLAGS.keys() - harmless == set()


@pytest.mark.parametrize("case", CASES)
def test_public_reports(cli, monkeypatch, tmp_path, case):
    monkeypatch.chdir(SHARED / "cases" / case["id"])
    command = case["command"].removeprefix("vllm-tune ").replace("-o out", f"-o {tmp_path}")
    result = cli(command)
    assert re.search(case["expect"].get("matches", ""), result.out + result.err)
    assert result.status == case["expect"].get("exit_code", result.status)


@needs_shared
def test_real_starts_are_within_their_targets_and_margins(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu_accuracy import outcome, read_starts

    outcomes = [(start.group, *outcome(start, FITTED)) for start in read_starts(SHARED)]
    hopper = [abs(error) for group, error, _ in outcomes if group.startswith("one H100")]
    several = [abs(error) for group, error, _ in outcomes if group.endswith("several GPUs")]
    assert statistics.median(hopper) < 0.01
    assert max(hopper) < 0.05
    assert statistics.median(several) < 0.03
    assert statistics.fmean(is_covered for *_, is_covered in outcomes) >= 0.95
