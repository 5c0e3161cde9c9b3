"""Write the configs whose gains on a GPU docs/benchmarks.md reports, ours beside upstream's.

    python benchmarks/gpu_gains.py PATH/TO/recipe_json_to_vllm_config.py MODELS OUTPUT

MODELS holds llama1b/ and llama8b/, with the config.json of Llama 3.2 1B and Llama 3.1 8B.
"""

import json
import subprocess
import sys
from pathlib import Path

import vllm_tune

CASES = {
    "many-users": ("llama1b", {"input_tokens": 96, "output_tokens": 160, "concurrency": 640}),
    "long-prompts": (
        "llama8b",
        {"input_tokens": 6000, "output_tokens": 256, "target_qps": 2.6}
        | {"ttft_sla_ms": 2500, "itl_sla_ms": 60},
    ),
    "chat": ("llama8b", {"input_tokens": 700, "output_tokens": 300, "concurrency": 48}),
    "small-chat": ("llama1b", {"input_tokens": 500, "output_tokens": 200, "concurrency": 160}),
    "busy-chat": ("llama8b", {"input_tokens": 300, "output_tokens": 200, "concurrency": 320}),
}

if __name__ == "__main__":
    script, models, output = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    for name, (model, load) in CASES.items():
        theirs, recipe = output / name / "upstream", output / name / "recipe.json"
        theirs.mkdir(parents=True, exist_ok=True)
        argv = ["vllm", "serve", str(models / model), "--max-model-len", "8192"]
        rendering = {"hardware": "h100", "deploy_type": "single_node", "env": {}, "argv": argv}
        recipe.write_text(json.dumps(rendering))
        # Upstream refuses to tune for an H100, so it only translates.
        outputs = ["--config-out", theirs / "config.yml", "--env-out", theirs / "env.sh"]
        subprocess.run([sys.executable, script, recipe, *outputs], check=True, capture_output=True)
        ours = vllm_tune.convert(
            recipe, gpu="h100", vllm_version="0.26.0", output=output / name / "ours", **load
        )
        print(name, *(f"\n  {change}" for change in ours.processes[0].changes))
