"""Provoke each limit on the real CPU build, follow `doctor`'s advice, and measure the gain.

Also saves the trimmed scrapes that tests/doctor uses.
"""

import json
import re
import subprocess
import sys
import threading

import yaml
from harness import ROOT, drive, save, server_for

BASE = {"enforce-eager": True, "dtype": "float32", "max-model-len": 512}
BASE |= {"gpu-memory-utilization": 0.3, "kv-cache-memory-bytes": 1 << 29}
ENV = {"VLLM_CPU_NUM_OF_RESERVED_CPU": 0}
LOAD = (100, 48, 12, 24)
FAULTS = {
    "healthy": {},
    "starved-cache": {"kv-cache-memory-bytes": 30 << 20},
    "narrow-batch": {"max-num-seqs": 2},
    "small-budget": {"max-num-batched-tokens": 16, "max-num-seqs": 16},
}
KEEP = re.compile(
    r"process_cpu|vllm:(num_requests_(running|waiting)\{|kv_cache_usage|num_preemptions_total"
    r"|(prompt|generation)_tokens_total|cache_config|request_success_total.*length"
    r"|(request_(prompt|generation)_tokens|iteration_tokens_total|\w+_seconds)_(sum|count))"
)


def trimmed(scrape):
    lines = (line for line in scrape.splitlines() if KEEP.match(line))
    wanted = r"(engine|block_size|num_gpu_blocks|kv_cache_memory_bytes|kv_cache_size_tokens)"
    return "".join(
        re.sub(
            r"\{.*\}",
            lambda m: "{" + ",".join(x[0] for x in re.finditer(rf'\b{wanted}="\w*"', m[0])) + "}",
            line,
        )
        + "\n"
        for line in lines
    )


def run(flags):
    scrapes, done = [], threading.Event()
    with server_for(flags, ENV) as server:

        def sample():
            while not done.wait(1.5):
                scrape = server.get("/metrics") or ""
                if re.search(r"num_requests_running\{.*\} [1-9]", scrape) and re.search(
                    r'"length".*\} [1-9]', scrape
                ):
                    scrapes.append(scrape)

        threading.Thread(target=sample).start()
        try:
            return drive(server, *LOAD), scrapes
        finally:
            done.set()


results = []
for name, fault in FAULTS.items():
    flags = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", **BASE, **fault}
    before, scrapes = run(flags)
    folder = ROOT / "tests/doctor/scrapes" / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yml").write_text(yaml.safe_dump(flags))
    for index in range(4):
        (folder / f"{index}.prom").write_text(
            trimmed(scrapes[len(scrapes) * (index * 2 + 1) // 10])
        )
    command = [sys.executable, "-m", "vllm_tune", "doctor", "--format", "json", "--detect-hardware"]
    command += ["--vllm-version", "0.32.0", "--config", folder / "config.yml"]
    report = json.loads(
        subprocess.check_output([*command, "--metrics", *sorted(folder.glob("*.prom"))])
    )
    advice = {
        k: int(v) for k, v in re.findall(r"--set ([\w-]+)=(\d+)", report["findings"][0]["fix"])
    }
    result = {"fault": name, "limit": report["limit"], "advice": advice, "before": vars(before)}
    if advice:
        result["after"] = vars(run(flags | advice)[0])
    print(result, flush=True)
    results.append(result)
    save("doctor_faults", results)
