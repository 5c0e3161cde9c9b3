"""A checkpoint's real size corrects the shape's, but for what vLLM does not load from it."""

from dataclasses import replace

import pytest
from subjects import evaluation
from support import llama

# vLLM 0.36's own count for Llama 3.1 8B, and for its embedding and one of its layers.
WHOLE, EMBEDDING, LAYER = 16_060_522_496, 2 * 128256 * 4096, 2 * 218_112_000


@pytest.mark.parametrize(
    ("config", "stored", "loaded"),
    [
        ({}, 1.1 * WHOLE, 1.1 * WHOLE),
        ({"torch_dtype": "float32"}, 2.2 * WHOLE, 1.1 * WHOLE),
        # The files are in another dtype than the config says.
        ({}, 2.02 * WHOLE, 1.01 * WHOLE),
        ({"torch_dtype": "float32"}, 1.01 * WHOLE, 1.01 * WHOLE),
        ({"tie_word_embeddings": True}, WHOLE, WHOLE - EMBEDDING),
        ({"num_nextn_predict_layers": 3}, WHOLE + 3 * LAYER, WHOLE),
    ],
)
def test_weights_follow_the_checkpoint(config, stored, loaded):
    source = evaluation(model=llama(max_position_embeddings=8192, **config))
    model = replace(source.scenario.model, checkpoint_bytes=round(stored))
    found = replace(source, scenario=replace(source.scenario, model=model))
    assert found.estimate.budget.weights_bytes == pytest.approx(loaded, rel=1e-3)
