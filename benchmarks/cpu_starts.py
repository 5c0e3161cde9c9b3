"""Start the CPU build on many architectures and record the cache that it reports.

tests/engine/test_cpu_starts.py holds the engine's predictions to this record.
"""

import re

import psutil
from harness import save, server_for
from shapes import SHAPES

from vllm_tune.errors import TuneError

BY_FRACTION = {"enforce-eager": True, "gpu-memory-utilization": 0.4}
BY_SIZE = {**BY_FRACTION, "kv-cache-memory-bytes": 1_000_000_000}
ARCHITECTURES = "llama-1b qwen3 qwen3-moe phi3 mistral gemma3 gpt2 deepseek-v2 qwen3-next"
RUNS = [
    *((shape, BY_FRACTION) for shape in ARCHITECTURES.split()),
    *((shape, BY_SIZE) for shape in ("qwen3", "mistral", "gemma3", "deepseek-v2", "qwen3-next")),
    ("llama-1b", {**BY_FRACTION, "dtype": "float32"}),
    ("qwen3", {**BY_FRACTION, "dtype": "float32", "max-num-batched-tokens": 4096}),
]

results = []
for shape, flags in RUNS:
    try:
        with server_for(flags, {"VLLM_CPU_NUM_OF_RESERVED_CPU": 0}, SHAPES[shape]) as server:
            log = server.log.read_text()
    except TuneError as error:
        print(shape, error, error.log[-6000:], flush=True)
        continue
    resident = re.search(r"([\d.]+) GiB memory was consumed", log)
    run = {
        "shape": shape,
        "flags": flags,
        "host_memory_bytes": psutil.virtual_memory().total,
        "kv_cache_tokens": int(re.search(r"KV cache size: ([\d,]+)", log)[1].replace(",", "")),
        "resident_gib": resident and float(resident[1]),
    }
    print(run, flush=True)
    results.append(run)
    save("cpu_starts", results)
