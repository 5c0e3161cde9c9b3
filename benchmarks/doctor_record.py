"""Provoke each limit on the real CPU build, and keep its scrapes for doctor_faults.py to score.

usage: doctor_record.py [FAULT...] [LOAD...]
"""

import contextlib
import json
import lzma
import random
import re
import sys
import threading
import time
from typing import NamedTuple

import requests
from harness import ROOT, server_for

RECORDINGS = ROOT / "benchmarks/results/doctor_scrapes"
WINDOW_S, SCRAPES_PER_WINDOW, WARM_UP_S = 10, 15, 10
BASE = {"model": "distilbert/distilgpt2", "enforce-eager": True, "dtype": "float32"}
BASE |= {"max-model-len": 512, "gpu-memory-utilization": 0.15, "kv-cache-memory-bytes": 1 << 29}
FAULTS = {
    "healthy": {},
    "batch-width-bound": {"max-num-seqs": 2},
    "kv-cache-bound": {"kv-cache-memory-bytes": 32 << 20},
    "token-budget-bound": {"max-num-batched-tokens": 16, "max-num-seqs": 16},
    "front-end-bound": {},
}
# That fault is in the load: long documents, which the API server tokenizes and then cuts short.
DOCUMENT_WORDS = {"front-end-bound": 100_000}
UNUSED = re.compile(r"#|python_|http_|\S+_created\b|vllm:(request_params|request_max_num)")


class Load(NamedTuple):
    users: int
    input_tokens: int
    output_tokens: int
    windows: int


# The rules were written against the first two. The last only checks them.
LOADS = {
    "main": Load(8, 100, 32, 20),
    "other": Load(14, 200, 16, 5),
    "held-out": Load(10, 60, 24, 5),
}


@contextlib.contextmanager
def loaded(server, load, document_words=0):
    """Users who each send when their last reply ends, with lengths within half of the mean."""
    done = threading.Event()

    def user(seed):
        draw = random.Random(f"{load} {seed}")
        while not done.is_set():
            prompt, answer = (round(mean * draw.uniform(0.5, 1.5)) for mean in load[1:3])
            body = {"prompt": draw.choices(range(1000, 30000), k=prompt), "max_tokens": answer}
            body |= {"ignore_eos": True, "temperature": 0}
            if document_words:
                words = " ".join(map(str, draw.choices(range(10**6), k=100))) + " "
                body |= {
                    "prompt": words * (document_words // 100),
                    "truncate_prompt_tokens": prompt,
                }
            requests.post(f"{server.url}/v1/completions", json=body, timeout=300).raise_for_status()

    users = [threading.Thread(target=user, args=(seed,)) for seed in range(load.users)]
    for thread in users:
        thread.start()
    try:
        time.sleep(WARM_UP_S)
        yield
    finally:
        done.set()
        for thread in users:
            thread.join()


def sample(server, windows):
    """Each scrape, with its time in seconds."""
    scrapes, began = [], time.monotonic()
    for index in range(windows * SCRAPES_PER_WINDOW + 1):
        time.sleep(max(began + index * WINDOW_S / SCRAPES_PER_WINDOW - time.monotonic(), 0))
        lines = (server.get("/metrics") or "").splitlines(keepends=True)
        text = "".join(line for line in lines if not UNUSED.match(line))
        scrapes.append((round(time.monotonic() - began, 3), text))
    return scrapes


def named(choices):
    return [name for name in choices if name in sys.argv] or choices


if __name__ == "__main__":
    RECORDINGS.mkdir(exist_ok=True)
    for fault in named(FAULTS):
        path = RECORDINGS / f"{fault}.json.xz"
        recording = json.loads(lzma.decompress(path.read_bytes())) if path.exists() else {}
        recording["flags"] = BASE | FAULTS[fault]
        with server_for(recording["flags"]) as server:
            for name in named(LOADS):
                with loaded(server, LOADS[name], DOCUMENT_WORDS.get(fault, 0)):
                    recording[name] = sample(server, LOADS[name].windows)
        path.write_bytes(lzma.compress(json.dumps(recording).encode()))
        print(fault, flush=True)
