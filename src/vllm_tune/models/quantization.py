"""How many bits a checkpoint spends on each part of each layer."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vllm_tune.errors import CannotEstimateError
from vllm_tune.models.fields import Fields
from vllm_tune.models.shape import Format, Quantization

FP8 = Format(8, kind="fp8")
INT8 = Format(8, kind="int8")
MXFP8 = Format(8 + 8 / 32, 32, "mxfp8")
NVFP4 = Format(4 + 8 / 16, 16, "nvfp4")
MXFP4 = Format(4 + 8 / 32, kind="mxfp4")  # vLLM pads its shards to whole blocks
NF4 = Format(4.13, kind="nf4")
# A word in a format's name; the first match wins.
NAMED = {"nvfp4": NVFP4, "fp4": MXFP4, "mxfp8": MXFP8, "int8": INT8, "fp8": FP8}
NAMED |= {"4": Format(4.125, kind="int4"), "8": FP8}
IGNORE_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "exclude")
# The parts that a module name or pattern stands for; the first match wins.
PARTS = {
    r"visual|vision|audio|projector|mtp|embed|norm|indexer|router|conv1d": (),
    r"lm_head": ("head",),
    r"shared?_(expert|mlp)(?!_gate)": ("shared",),
    r"experts": ("experts",),
    r"(linear_attn|mamba)(?!.*proj_[ab])|mixer\.(in|out)_proj": ("recurrent",),
    r"_a_proj": ("latent",),
    r"[._][kv]_proj": ("key_value",),
    r"[._]q(_b)?_proj": ("attention",),
    r"(self_attn|attention)\W*$": ("attention", "key_value", "latent"),
    r"(mlp|feed_forward|mixer).*(up|down)|mlp\W*$": ("mlp",),
}
# What `--quantization` does to a 16-bit checkpoint as it loads: to dense layers, and to experts.
ON_LOAD = {
    name: Quantization(name, dense, {(None, "experts"): experts})
    for name, (dense, experts) in {
        "fp8": (FP8, FP8),
        "fp8_per_tensor": (FP8, FP8),
        "fp8_per_block": (FP8, FP8),
        "fp8_per_channel": (FP8, FP8),
        "mxfp8": (MXFP8, MXFP8),
        "mxfp4": (MXFP4, MXFP4),
        "mxfp4_hadamard32": (MXFP4, None),
        "nvfp4_weight_only": (NVFP4, None),
        "nvfp4_per_token": (None, NVFP4),
        "experts_int8": (None, INT8),
        "int8_per_channel_weight_only": (None, INT8),
        "bitsandbytes": (NF4, NF4),
    }.items()
}


def read_quantization(config: Fields, sidecar: Mapping[str, Any] | None) -> Quantization | None:
    """`sidecar` is the hf_quant_config.json that ModelOpt writes beside config.json."""
    scheme = config.section("quantization_config")
    scheme = scheme if scheme.values else config.decoder().section("quantization_config")
    if scheme.values and not scheme.get("quant_method"):
        return None  # vLLM ignores it, and builds 16-bit layers
    scheme = scheme if scheme.values else Fields(sidecar or {})
    scheme = scheme.section("quantization") if scheme.get("quantization") else scheme
    if not scheme.values:
        return None
    method = str(scheme.get("quant_method") or "modelopt").lower()
    default, exceptions = _formats(method, scheme)
    ignored = (name for key in IGNORE_KEYS for name in scheme.get(key) or ())
    exceptions |= dict.fromkeys(_parts(ignored))
    # DeepSeek-V4 names its experts' format outside the scheme.
    if config.decoder().get("expert_dtype") == "fp4" and not scheme.get("quantized_layers"):
        exceptions.setdefault((None, "experts"), MXFP4)
    if config.get("model_type") == "kimi_k3" and scheme.get("format") == "mxfp4-pack-quantized":
        method = "mxfp4"  # as vLLM renames it for this class
    cache = scheme.get("kv_cache_quant_algo") or scheme.get("kv_cache_scheme")
    cache = cache.get("num_bits") if isinstance(cache, dict) else cache
    return Quantization(method, default, exceptions, fp8_cache=cache in ("FP8", 8))


def _parts(modules: Iterable[str]) -> Iterator[tuple[int | None, str]]:
    for module in modules:
        name = module.replace("\\", "")
        layer = re.search(r"layers\.(\d+)\b", name)
        parts = next((parts for pattern, parts in PARTS.items() if re.search(pattern, name)), ())
        yield from ((int(layer[1]) if layer else None, part) for part in parts)


def _formats(
    method: str, scheme: Fields
) -> tuple[Format | None, dict[tuple[int | None, str], Format | None]]:
    exceptions: dict[tuple[int | None, str], Format | None] = {}
    default = None
    if groups := scheme.section("config_groups").values:
        for group in groups.values():
            stored, targets = (
                _group_format(Fields(group["weights"])),
                group.get("targets", ["Linear"]),
            )
            default = stored if "Linear" in targets else default
            exceptions |= dict.fromkeys(_parts(targets), stored)
    elif layers := scheme.section("quantized_layers").values:
        for name, layer in layers.items():
            exceptions |= dict.fromkeys(_parts([name]), _named_format(layer["quant_algo"]))
    elif "mxfp4" in method:
        exceptions[None, "experts"] = MXFP4
    elif bits := scheme.size("bits w_bit"):  # AWQ, GPTQ and their kin: a scale and a zero point
        group_size = scheme.size("group_size q_group_size")
        scale_bits = (16 + bits) / group_size if group_size else 0
        default = Format(bits + scale_bits, group_size or 1, f"int{bits}")
    elif method == "fp8":
        default = FP8._replace(block=scheme.size("weight_block_size", 1))
    elif method == "bitsandbytes":
        default = NF4 if scheme.get("load_in_4bit") else INT8
    else:
        weight = scheme.section("global_quant_config").section("weight")  # Quark
        default = _named_format(scheme.get("quant_algo") or weight.get("dtype") or method)
    return default, exceptions


def _group_format(weights: Fields) -> Format:
    bits, group_size = weights.require("num_bits"), weights.size("group_size")
    is_float = weights.get("type") == "float"
    family = {0: "fp", 16: "nvfp", 32: "mxfp"}.get(group_size, "fp") if is_float else "int"
    if not group_size:
        return Format(bits, weights.size("block_structure", 1), f"{family}{bits}")
    return Format(bits + (8 if is_float else 16) / group_size, group_size, f"{family}{bits}")


def _named_format(name: str) -> Format:
    for word, stored in NAMED.items():
        if word in name.lower():
            return stored
    raise CannotEstimateError(f"we do not know how {name} quantization stores weights")
