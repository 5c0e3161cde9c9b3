"""How many bits a checkpoint spends on each part of each layer."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vllm_tune.errors import CannotEstimateError
from vllm_tune.models.fields import Fields
from vllm_tune.models.shape import Format, Quantization

FP8 = Format(8)
NVFP4 = Format(4 + 8 / 16, 16)
MXFP4 = Format(4 + 8 / 32)  # vLLM pads its shards to whole blocks
IGNORE_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "exclude")
# The parts that a module name or pattern stands for; the first match wins.
PARTS = {
    r"visual|vision|audio|projector|mtp|embed|norm|indexer|router|conv1d": (),
    r"lm_head": ("head",),
    r"shared_(expert|mlp)(?!_gate)": ("shared",),
    r"experts": ("experts",),
    r"(linear_attn|mamba)(?!.*proj_[ab])|mixer\.(in|out)_proj": ("recurrent",),
    r"_a_proj": ("latent",),
    r"[._][kv]_proj": ("key_value",),
    r"[._]q(_b)?_proj": ("attention",),
    r"(self_attn|attention)\W*$": ("attention", "key_value", "latent"),
    r"(mlp|feed_forward|mixer).*(up|down)|mlp\W*$": ("mlp",),
}


def read_quantization(config: Fields, sidecar: Mapping[str, Any] | None) -> Quantization | None:
    """`sidecar` is the hf_quant_config.json that ModelOpt writes beside config.json."""
    scheme = config.section("quantization_config")
    scheme = scheme if scheme.values else config.decoder().section("quantization_config")
    scheme = scheme if scheme.values else Fields(sidecar or {})
    scheme = scheme.section("quantization") if scheme.get("quantization") else scheme
    if not scheme.values:
        return None
    method = str(scheme.get("quant_method") or "modelopt").lower()
    default, exceptions = _formats(method, scheme)
    ignored = (name for key in IGNORE_KEYS for name in scheme.get(key) or ())
    exceptions |= dict.fromkeys(_parts(ignored))
    cache = scheme.get("kv_cache_quant_algo") or scheme.section("kv_cache_scheme").get("num_bits")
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
            stored, targets = _group_format(Fields(group["weights"])), group["targets"]
            default = stored if "Linear" in targets else default
            exceptions |= dict.fromkeys(_parts(targets), stored)
    elif layers := scheme.section("quantized_layers").values:
        for name, layer in layers.items():
            exceptions |= dict.fromkeys(_parts([name]), _named_format(layer["quant_algo"]))
    elif "mxfp4" in method:
        exceptions[None, "experts"] = MXFP4
    elif bits := scheme.size("bits w_bit"):  # AWQ, GPTQ and their kin: a scale and a zero point
        group_size = scheme.size("group_size q_group_size")
        default = (
            Format(bits + (16 + bits) / group_size, group_size) if group_size else Format(bits)
        )
    elif method == "fp8":
        default = Format(8, scheme.size("weight_block_size", 1))
    elif method == "bitsandbytes":
        default = Format(4.13) if scheme.get("load_in_4bit") else FP8
    else:
        weight = scheme.section("global_quant_config").section("weight")  # Quark
        default = _named_format(scheme.get("quant_algo") or weight.get("dtype") or method)
    return default, exceptions


def _group_format(weights: Fields) -> Format:
    bits, group_size = weights.require("num_bits"), weights.size("group_size")
    if not group_size:
        return Format(bits, weights.size("block_structure", 1))
    scale_bits = 8 if weights.get("type") == "float" else 16
    return Format(bits + scale_bits / group_size, group_size)


def _named_format(name: str) -> Format:
    for word, stored in {"nvfp4": NVFP4, "fp4": MXFP4, "4": Format(4.125), "8": FP8}.items():
        if word in name.lower():
            return stored
    raise CannotEstimateError(f"we do not know how {name} quantization stores weights")
