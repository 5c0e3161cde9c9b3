"""Fill in what a config.json leaves to its transformers class."""

import contextlib
import json
import sys
from typing import Any

from vllm_tune.documents import cache
from vllm_tune.models.encoders import TOWER_LAYERS, TOWERS
from vllm_tune.models.fields import NESTED_DECODERS, Fields
from vllm_tune.models.mixers import has_window, listed_layers

# A subprocess, because importing transformers may import torch. Only classes that
# ship with transformers are built: a model's own code never runs.
SCRIPT = """
import json, sys
from transformers import CONFIG_MAPPING
values = json.load(sys.stdin)
name = values["model_type"]
filled = CONFIG_MAPPING[name](**values).to_dict() if name in CONFIG_MAPPING else {}
print(json.dumps(filled, default=str))
"""
TIMEOUT_S = 120
TIED = "tie_word_embeddings"


def with_class_defaults(values: dict[str, Any]) -> dict[str, Any]:
    config = Fields(values)
    text = config.decoder()
    has_sizes = all(map(text.size, ("hidden", "heads", "vocab"))) and bool(
        text.size("layers") or listed_layers(text)
    )
    # A class may decide which layers slide, as Gemma 2's does.
    pattern_keys = ("layer_types", "sliding_window_pattern", "hybrid_layer_pattern")
    may_alternate = has_window(text) and not any(map(text.get, pattern_keys))
    # A nested config is saved without the values that equal its class's.
    hides_tying = text is not config and not any(TIED in part.values for part in (config, text))
    if any(_is_sparse(config.section(key)) for key in TOWERS) and config.get("model_type"):
        with contextlib.suppress(ValueError):  # a tower is a small part of the whole
            whole = Fields(_ask_transformers(values))
            towers = (key for key in TOWERS if config.section(key).values)
            values = values | {key: {**whole.section(key).values, **values[key]} for key in towers}
    if not text.get("model_type") or (has_sizes and not may_alternate and not hides_tying):
        return values
    try:
        filled = _ask_transformers(dict(text.values)) | dict(text.values)
    except ValueError:
        if not has_sizes or may_alternate:
            raise
        return values
    if text is config:
        return filled | {key: values[key] for key in TOWERS if key in values}
    nested = next(key for key in NESTED_DECODERS if config.section(key).values)
    return values | {nested: filled}


def _is_sparse(tower: Fields) -> bool:
    return bool(tower.values) and not tower.size("layers") and not tower.size(TOWER_LAYERS)


def _ask_transformers(values: dict[str, Any]) -> dict[str, Any]:
    question = json.dumps(values, sort_keys=True)
    if (answer := cache.recall("class-defaults", question)) is not None:
        return dict(answer)

    import subprocess

    try:
        output = subprocess.check_output(
            [sys.executable, "-c", SCRIPT],
            input=question.encode(),
            stderr=subprocess.DEVNULL,
            timeout=TIMEOUT_S,
            cwd="/",  # keeps a stray transformers.py in the user's folder off the path
        )
    except subprocess.SubprocessError:
        raise ValueError("transformers could not fill in its defaults") from None
    answer = json.loads(output.splitlines()[-1])
    cache.remember("class-defaults", question, answer)
    return dict(answer)
