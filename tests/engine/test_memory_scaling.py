"""How each term of a rank's memory grows: by the size of its tensors, whatever was fitted."""

from dataclasses import replace

import pytest
from families import FAMILIES
from pytest import approx
from subjects import evaluation
from support import GIB, MOE, llama

from vllm_tune.engine import cpu_backend
from vllm_tune.engine.estimate import estimate
from vllm_tune.engine.overheads import Overheads
from vllm_tune.hardware.processors import parse_cpu_option

NO_OVERHEADS = Overheads(*[0] * len(Overheads._fields))
XEON6, MILAN = parse_cpu_option("xeon6"), parse_cpu_option("epyc-milan")
# With nothing compiled and few sequences to sample, the forward pass is the peak.
FORWARD = "--enforce-eager --max-num-seqs 1 --max-num-batched-tokens"


def budget(words, model=None, on="h200:8", release="0.36.0", **terms):
    found = evaluation(words, on, model, release=release)
    return estimate(found.launch, found.scenario, NO_OVERHEADS._replace(**terms)).budget


def peak_for_each_token(words, model, **terms):
    few, many = (budget(f"{FORWARD} {n} {words}", model, **terms) for n in (40_000, 50_000))
    return (many.activation_bytes - few.activation_bytes) / 10_000


@pytest.mark.parametrize(
    ("words", "model", "elements"),
    [
        # The gate's output, the up projection's and their product, beside five hidden states.
        ("", None, 3 * 14336 + 5 * 4096),
        ("-tp 4", None, 3 * 14336 / 4 + 5 * 4096),
        ("--dtype float32", None, 2 * (3 * 14336 + 5 * 4096)),
        ("", FAMILIES["mamba"], 2 * 6144 + 5 * 3072),
        # Two buffers, for each of a token's four experts, of every replica's tokens.
        ("-dp 3", MOE, 3 * 6144 + 5 * 2048 + 2 * 4 * 3 * 2048),
        ("-tp 2", MOE | {"moe_intermediate_size": 6144}, 3 * 3072 + 5 * 2048 + 2 * 4 * 6144),
    ],
)
def test_a_forward_pass(words, model, elements):
    assert peak_for_each_token(words, model, hidden_tensors=5) == approx(2 * elements, rel=1e-4)


@pytest.mark.parametrize(
    ("words", "tp"), [("", 1), ("-tp 4", 4), ("-tp 4 --mm-encoder-tp-mode data", 1)]
)
def test_a_vision_tower_sees_four_patches_a_token_and_keeps_three_outputs(words, tp):
    patches, outputs = 4 * (2 * 4304 / tp + 4 * 1152), 3 * 3072
    assert peak_for_each_token(words, FAMILIES["vision"]) == approx(2 * (patches + outputs))


@pytest.mark.parametrize("tp", [1, 4])
def test_compiling_copies_the_embedding_and_sampling_holds_every_logit_on_every_rank(tp):
    compiled = budget(f"-tp {tp} --max-num-seqs 1 --max-num-batched-tokens 64")
    assert compiled.activation_bytes == approx(2 * 128256 * 4096 / tp, rel=0.005)
    narrow, wide = (
        budget(f"-tp {tp} --max-num-seqs {n}", sampler_logit_bytes=20) for n in (900, 1000)
    )
    assert wide.activation_bytes - narrow.activation_bytes == 100 * 128256 * 20


def test_latent_attention_expands_a_chunk_of_its_context_into_whole_heads():
    """mla_attention.py: 64K tokens, of a 128-wide key and value for each of 64 heads."""
    peaks = [budget(f"{FORWARD} 64 -tp {tp}", FAMILIES["mla"]).activation_bytes for tp in (1, 4)]
    assert peaks == approx([65536 * 64 * 256 * 2, 65536 * 16 * 256 * 2], rel=0.01)


@pytest.mark.parametrize(("words", "layers"), [("", 32), ("-pp 2", 16)])
def test_each_layer_of_each_graph_has_a_record(words, layers):
    """Each of three sizes is captured twice: piece by piece, and whole."""
    words += " --cudagraph-capture-sizes 1 2 16"
    plain, recorded = (budget(words, graph_bytes=n) for n in (0, 1000))
    assert recorded.graph_bytes - plain.graph_bytes == 1000 * layers * 3 * 2
    assert plain.graph_bytes == 16 * 3 * 14336 * 2


@pytest.mark.parametrize(
    ("words", "on", "size"),
    [
        ("-dp 2", "h100:2", 7),
        ("", "mi300x", 11),
        ("-tp 2", "h100:2", 7 + 400),
        ("-tp 2", "mi300x:2", 11 + 400),
        ("-tp 2", "l40s:2", 7 + 100),
        ("-tp 2 --disable-custom-all-reduce", "h100:2", 7 + 80),
        ("--mm-ipc-gpu-memory-gb 1.5", "h100", 7 + 1.5 * GIB),
    ],
)
def test_what_a_rank_holds_outside_torch(words, on, size):
    terms = {"non_torch_bytes": 7, "rocm_non_torch_bytes": 11, "all_reduce_bytes": 400}
    assert budget(words, None, on, nccl_bytes=80, **terms).runtime_bytes == size


@pytest.mark.parametrize(("on", "floor"), [("h100", GIB), ("mi300x", 2 * GIB)])
@pytest.mark.parametrize("tokens", [64, 60_000])
def test_an_extensible_cache_leaves_its_margin_and_the_devices_context(on, floor, tokens):
    found = budget(
        f"--max-num-seqs 1 --max-num-batched-tokens {tokens}", None, on, non_torch_bytes=1e9
    )
    left = found.total_bytes - sum(found[1:6]) - max(floor, 0.75 * found.activation_bytes)
    assert left / GIB == approx(0.5, abs=0.03)


def test_the_margin_widens_with_each_thing_that_was_not_measured():
    def share(words="", on="h100:2", model=None, release="0.36.0"):
        found = budget(words, model, on, release)
        return found.uncertainty_bytes / found.total_bytes

    assert 0 < share(release="0.26.0") < share() == share("-dp 2") == share(model=MOE)
    assert share() < share("-tp 2") == share("-pp 2") < share("-tp 2", model=MOE) < 0.05
    assert share() < share("-dp 2", model=MOE) < share(on="gb10") < 0.05
    assert share("--kv-cache-memory-bytes 9G") == 0


def test_a_cpu_step_allocates_for_its_tokens_and_its_float32_logits():
    def size(tokens, seqs):
        words = f"-tp 2 --max-num-batched-tokens {tokens} --max-num-seqs {seqs}"
        found = evaluation(words, XEON6)
        return cpu_backend.step_bytes(found.scenario.model, found.effective)

    assert size(1000, 9) - size(1000, 2) == 7 * 128256 * 4
    assert size(1007, 2) - size(1000, 2) == 7 * 2 * 3 * (14336 // 2 + 4096)


def test_repacking_on_a_cpu_keeps_small_tensors_and_a_tied_embedding():
    def kept(words="", **config):
        model = llama(8, 1024, 2048, 8, **config)
        plain = replace(XEON6, instruction_sets=MILAN.instruction_sets)
        packed, unpacked = (budget(words, model, on).runtime_bytes for on in (XEON6, plain))
        return packed - unpacked

    layers_bytes = 8 * 2 * (4 * 1024 * 1024 + 3 * 1024 * 2048)
    assert kept() == approx(cpu_backend.RETAINED_SHARE * layers_bytes, rel=0.01)
    assert kept("-tp 2 -pp 2") == approx(kept() / 4)
    assert kept("-tp 2", tie_word_embeddings=True) - kept("-tp 2") == approx(128256 * 1024)


def test_nccl_alone_holds_less_than_the_custom_all_reduce_and_more_than_no_peers():
    layouts = ("", "-tp 2 --disable-custom-all-reduce", "-tp 2")
    alone, nccl, custom = (evaluation(w, "h100:2").estimate.budget.runtime_bytes for w in layouts)
    assert alone + GIB / 4 < nccl < custom
