"""Cases for vLLM's own engine code to judge, and where our evaluation differs from its answer."""

import functools
from dataclasses import replace

from families import FAMILIES, QUANTIZATIONS, config_of

from vllm_tune.engine.cpu_placement import place
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.support import LATE_NEEDS, unmet_needs
from vllm_tune.engine.weights import REPACKED_LAYER_BYTES
from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.models.locate import from_folder
from vllm_tune.models.reader import ModelFiles, read_shape
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.cpu_threads import threads
from vllm_tune.settings.flags import load_table
from vllm_tune.settings.launch import Launch, Origin

RELEASE, CACHE_BYTES = "0.36.0", 8 << 30
GPUS = ("t4", "a100-80", "l4", "h100", "b200", "rtx_pro_6000")
CPU_KINDS = {
    "avx2": ("avx2",),
    "avx512": ("avx2", "avx512"),
    "bf16": ("avx2", "avx512", "avx512_bf16"),
    "amx": ("avx2", "avx512", "avx512_bf16", "amx"),
}
# The ids of the six nodes, and those in the cpuset.
CPUSETS = {
    "whole": (range(6), range(6)),
    "upper": (range(6), (3, 4, 5)),
    "odd": (range(6), (1, 3, 5)),
    "one": (range(6), (4,)),
    "sparse": (range(0, 12, 2), range(0, 12, 2)),
}
TP, PP, DP = (f"{kind}-parallel-size" for kind in ("tensor", "pipeline", "data"))
EP = "enable-expert-parallel"
LAYOUTS = [{TP: 2}, {TP: 3}, {TP: 4}, {TP: 8}, {PP: 2}, {PP: 3}, {DP: 2}, {DP: 3}]
LAYOUTS += [{TP: 2, PP: 2}, {TP: 2, DP: 2}, {TP: 2, DP: 3}, {TP: 4, EP: True}, {DP: 4, EP: True}]
LAYOUTS += [{TP: 4, DP: 2, EP: True}]
EXTRAS = [
    {"dtype": "float16"},
    {"dtype": "float32"},
    {"kv-cache-dtype": "fp8_e5m2"},
    {"block-size": 32},
    {"block-size": 24},
    *({"attention-backend": name} for name in ("FLASH_ATTN", "FLASHINFER", "FLASHMLA")),
    {"enable-prefix-caching": False},
    {"max-num-seqs": 48, "max-num-batched-tokens": 4096},
    {"quantization": "fp8"},
    {"quantization": "mxfp4"},
    {"quantization": "awq"},
    {"enable-lora": True},
    {"language-model-only": True},
    {"kv-transfer-config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}},
    {"mm-encoder-tp-mode": "data"},
    {"decode-context-parallel-size": 2},
    {"disable-hybrid-kv-cache-manager": True},
    {"speculative-config": {"method": "ngram", "num_speculative_tokens": 3}},
]
# The judge profiles nothing and runs no forward pass, so it cannot confirm these.
BEYOND_THE_JUDGE = {
    "no-memory-for-cache", "warm-up-out-of-memory", "too-few-mamba-blocks", "device-occupied",
    "node-overcommitted", "cpu-group-size", "cpu-expert-layout",
}  # fmt: skip
# It mistakes these for refusals: a kernel library's stand-in was called, or a tokenizer read.
JUDGE_FAULTS = (
    "Mock",
    "libcuda.so",
    "'cutlass'",
    "num_valid_pages",
    "specialization",
    "tokenizer",
    "meta tensor",
)
SETTINGS = ("dtype", "max_num_seqs", "max_num_batched_tokens", "chunked_prefill", "prefix_caching")
WEIGHTS_TOLERANCE, TOKENS_TOLERANCE, SMALL_TENSORS_BYTES = 0.03, 0.01, 64 << 20


def host_of(target):
    kind, _, cpuset = target.partition(":")
    ids, allowed = CPUSETS[cpuset or "whole"]
    nodes = tuple(
        NumaNode(id_, tuple(range(8 * n, 8 * n + 8)), 256 << 30, 250 << 30)
        for n, id_ in enumerate(ids)
    )
    cpus = tuple(cpu for node in nodes if node.id in allowed for cpu in node.cpus)
    host = Host(sockets=2, physical_cores=48, logical_cpus=48, allowed_cpus=cpus, numa_nodes=nodes)
    return replace(host, allowed_nodes=tuple(allowed), instruction_sets=CPU_KINDS[kind])


@functools.cache
def shape_of(model):
    is_ours = model.partition("+")[0] in FAMILIES
    files = ModelFiles(config_of(model)) if is_ours else from_folder(model)
    return read_shape(files._replace(checkpoint_bytes=None))


def evaluation_of(case):
    scenario = Scenario(load_table(RELEASE), model=shape_of(case["model"]), has_target=True)
    if case["target"] in GPUS:
        scenario = replace(scenario, platform="cuda", gpus=parse_gpu_option(f"{case['target']}:8"))
    else:
        scenario = replace(scenario, platform="cpu", host=host_of(case["target"]))
    length = min(scenario.model.position_limit or 2048, 16384)
    flags = {"model": "m", "max-model-len": length, "kv-cache-memory-bytes": CACHE_BYTES}
    return Evaluation(Launch.of(flags | case["flags"], case["env"], Origin.USER), scenario)


def random_case(rng, folders=()):
    model = rng.choice(folders or list(FAMILIES))
    if model in ("dense", "moe", "shared-moe", "mla", "delta-net") and rng.random() < 0.7:
        model += f"+{rng.choice(list(QUANTIZATIONS))}"
    elif model == "sinks" and rng.random() < 0.7:
        model += "+mxfp4"
    cpu = f"{rng.choice(list(CPU_KINDS))}:{rng.choice(list(CPUSETS))}"
    flags = dict(rng.choice(LAYOUTS) if rng.random() < 0.7 else {})
    flags |= {"kv-cache-dtype": "fp8"} if rng.random() < 0.25 else {}
    flags |= rng.choice(EXTRAS) if rng.random() < 0.4 else {}
    case = {"model": model, "target": rng.choice([*GPUS, cpu, cpu, cpu]), "flags": flags, "env": {}}
    if case["target"] == cpu and rng.random() < 0.75:  # as `convert` would place it
        found = evaluation_of(case)
        placed = threads(found.launch, found.scenario.host, found.scenario)
        case["env"] = dict(found.launch.apply(placed).env)
    return case


def digest(answer):
    """What is compared, of all that the judge says."""
    if answer["verdict"] != "accepted":
        return {"refused": " ".join(answer.get("error", "crashed").split())[:240]}
    return {
        "settings": [answer["settings"][key] for key in SETTINGS],
        "graphs": len(answer["settings"]["capture_sizes"]),
        "weights": [stage["parameter_bytes"] + stage["buffer_bytes"] for stage in answer["stages"]],
        "tokens": answer["cache"]["tokens"],
        "nodes": [rank["memory_node"] for rank in answer.get("ranks", ())],
    }


def is_inconclusive(answer):
    return any(fault in answer.get("refused", "") for fault in JUDGE_FAULTS)


def differences(case, answer):
    """By kind. `fits` and `refused` are wrong verdicts; the others are wrong figures."""
    found = evaluation_of(case)
    errors = {finding.code for finding in found.errors} - BEYOND_THE_JUDGE
    if "refused" in answer:
        is_short = found.estimate and found.estimate.spare_bytes < 0
        is_known = errors or is_short or found.unmodelled or is_inconclusive(answer)
        return {} if is_known else {"fits": answer["refused"]}
    unmet = set(unmet_needs(found.scenario, found.effective))
    if unmet and unmet <= set(LATE_NEEDS):  # these fail after the judge has stopped
        errors.discard("no-kernel")
    if errors:
        return {"refused": [f.message for f in found.errors if f.code in errors]}
    if found.unmodelled:
        return {}
    estimate, host = found.estimate, found.scenario.host
    if found.effective.item_tokens > 2048:
        return {}  # without a processor's files, the judge does not size the budget for media
    ranks = place(found.launch, host, found.scenario.version) if host else ()
    weights = estimate.budget.weights_bytes
    nearest = min(answer["weights"], key=lambda stage: abs(stage - weights))
    pairs = {
        "settings": ([getattr(found.effective, key) for key in SETTINGS], answer["settings"]),
        "graphs": (len(found.effective.capture_sizes), answer["graphs"]),
        "nodes": ([rank.memory_node.id for rank in ranks], answer["nodes"]),
    }
    wrong = {kind: pair for kind, pair in pairs.items() if pair[0] != pair[1]}
    # The judge counts weights before a kernel repacks them, and without LoRA slots.
    weights -= estimate.budget.lora_bytes
    if found.effective.quantization is not found.scenario.model.quantization:
        weights = nearest  # or before they are quantized on load
    repacking = REPACKED_LAYER_BYTES * len(found.scenario.model.layers)
    tolerance = max(WEIGHTS_TOLERANCE * nearest, SMALL_TENSORS_BYTES)
    if not -tolerance < weights - nearest < tolerance + repacking:
        wrong["weights"] = round(weights / nearest, 3)
    if abs(estimate.kv_cache_tokens - answer["tokens"]) > TOKENS_TOLERANCE * answer["tokens"]:
        wrong["tokens"] = (estimate.kv_cache_tokens, answer["tokens"])
    return wrong
