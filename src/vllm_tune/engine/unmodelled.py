"""What bears on a launch's memory and is left out of its estimate."""

from collections.abc import Iterator

from vllm_tune.engine.scenario import Scenario
from vllm_tune.settings.launch import Launch

# Flags that take or move device memory in ways that the estimate does not follow.
FLAGS = {
    "aux-output-config": "buffers for auxiliary outputs",
    "diffusion-config": "a diffusion model's canvases",
    "enable-dbo": "a second micro-batch's workspace",
    "enable-elastic-ep": "buffers for elastic scaling",
    "enable-eplb": "redundant experts and their transfer buffers",
    "enable-tower-connector-lora": "adapters on the encoders",
    "engram-config": "n-gram embedding tables",
    "kv-cache-dtype-skip-layers": "a cache of mixed precision",
    "mm-encoder-only": "a server without its language model",
    "model-class-overrides": "a model class of your own",
    "model-share-config": "weights shared between processes",
    "offload-group-size": "weights offloaded by layer",
    "quantization-config": "quantization on load, layer by layer",
    "ubatch-size": "micro-batches' workspaces",
    "use-replayssm": "replay buffers for recurrent state",
    "worker-cls": "a worker class of your own",
}


def unmodelled(launch: Launch, scenario: Scenario) -> Iterator[str]:
    for flag, what in FLAGS.items():
        if launch.flags.get(flag) not in (None, False, 0, "auto", {}, []):
            yield f"{flag}: {what}"
