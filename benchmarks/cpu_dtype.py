"""Where does float32 stop beating bfloat16 on a CPU without bf16 instructions?"""

from harness import drive, save, server_for
from shapes import SHAPES

from vllm_tune.errors import TuneError

# One request at a time with a tiny prompt is float32's worst case: decoding is
# bound by memory, and float32 doubles the bytes.
LOADS = {"decode, 1 at a time": (4, 32, 1, 2), "64 in, 16 out, 4 at a time": (64, 16, 4, 4)}

results = []
for shape in ("llama-1b", "llama-3b", "llama-1b-w8a8", "llama-1b-awq", "qwen3-moe"):
    for dtype in ("bfloat16", "float32"):
        flags = {"enforce-eager": True, "kv-cache-memory-bytes": 1 << 30, "dtype": dtype}
        flags |= {"gpu-memory-utilization": 0.5, "max-model-len": 512}
        run = {"shape": shape, "dtype": dtype}
        try:
            with server_for(flags, {"VLLM_CPU_NUM_OF_RESERVED_CPU": 0}, SHAPES[shape]) as server:
                for name, load in LOADS.items():
                    run[name] = round(drive(server, *load).output_tokens_per_s, 2)
        except TuneError as error:
            run["failed"] = error.cause
            print(error.log[-6000:])
        print(run, flush=True)
        results.append(run)
        save("cpu_dtype", results)
