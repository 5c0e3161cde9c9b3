import json
import re
from pathlib import Path

import pytest
from support import SHARED, llama, model_folder, needs_shared, shared_cases, write

from vllm_tune.measure.doctor import log

BEGIN = "INFO [model.py:1] Resolved architecture: LlamaForCausalLM\n"
LOADED = BEGIN + "INFO [gpu.py:1] Model loading took 15.0 GiB memory and 3 seconds\n"
SIZED = LOADED + (
    "INFO [kv.py:1] GPU KV cache size: 462,944 tokens, "
    "Maximum concurrency for 131,072 tokens per request: 3.53x\n"
)
READY = SIZED + "INFO:     Application startup complete.\n"
WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above.\n"
OOM = "ERROR [core.py:1] torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1 GiB\n"
H100_CAUSES = {
    "qwen3-32b-eager-len131072": "context-exceeds-cache",
    "qwen3-32b-default": "context-exceeds-cache",
    "llama70b-bf16-eager": "weights-out-of-memory",
    "llama8b-eager-util1.0": "device-occupied",
    "qwen3.5-27b-default": "too-few-mamba-blocks",
    "llama8b-util0.98": "warm-up-out-of-memory",
}


@pytest.fixture
def doctor(cli):
    return lambda text, *more: cli("doctor --format json --log", write("vllm.log", text), *more)


@pytest.mark.parametrize("run", shared_cases("h100/runs.json"))
def test_real_h100_logs(cli, run):
    result = cli("doctor --format json --log", SHARED / f"h100/logs/{run['id']}.log")
    assert result.codes == set(filter(None, [H100_CAUSES.get(run["id"])]))
    for key in ("kv_cache_tokens", "max_concurrency", "max_model_len"):
        assert result.json["log"][key] == run["figures"].get(key)


@needs_shared
@pytest.mark.parametrize(
    ("name", "tokens", "gib"),
    [("comp_default", 223_232, 4.79), ("two_ranks_6gib_limit", 479_104, 4.11)],
)
def test_real_cpu_logs(cli, name, tokens, gib):
    result = cli("doctor --format json --log", SHARED / f"cpu/{name}.log")
    assert (
        result.codes,
        result.json["log"]["kv_cache_tokens"],
        result.json["log"]["kv_cache_gib"],
    ) == (set(), tokens, gib)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (LOADED + "ValueError: No available memory for the cache blocks.\n", "no-memory-for-cache"),
        (BEGIN + OOM, "weights-out-of-memory"),
        (SIZED + OOM, "warm-up-out-of-memory"),
        (
            READY + OOM + "vllm.v1.EngineDeadError: EngineCore encountered an issue\n",
            "serving-out-of-memory",
        ),
        ("vllm: error: unrecognized arguments: --swap-space 4\n", "unknown-flag"),
        (
            BEGIN + "pydantic_core.ValidationError: 1 validation error for VllmConfig\n"
            "  Value error, Total"
            " number of attention heads (9) must be divisible by tensor parallel size (2).\n",
            "tp-heads",
        ),
        (
            BEGIN + "ERROR Worker proc VllmWorker-0 died unexpectedly (exit code: -9)\n",
            "worker-killed",
        ),
        (BEGIN + "RuntimeError: Insufficient space in /dev/shm for a buffer\n", "shm-too-small"),
        (BEGIN + "KeyError: 'novel'\n", "unknown-failure"),
    ],
    ids=lambda value: value[-30:],
)
def test_the_root_cause_is_found_under_its_wrappers(doctor, text, code):
    result = doctor(text + WRAPPER * 40)
    assert (result.status, result.codes) == (1, {code})


@pytest.mark.parametrize(
    "dress",
    [
        lambda line: f"2027-01-01T00:00:00Z [pod/a] \x1b[36m(EngineCore pid=7)\x1b[0m {line}\r",
        lambda line: f"Jan 01 host sh[7]: Loading:  50%|#| 1/2\r{line}",
        lambda line: json.dumps({"log": f"{line}\n"}),
    ],
)
def test_prefixes_colours_and_chunk_edges_do_not_matter(doctor, monkeypatch, dress):
    clean = doctor(READY).json
    monkeypatch.setattr(log, "CHUNK_CHARACTERS", 7)
    assert doctor("\n".join(map(dress, READY.splitlines()))).json == clean


def test_the_last_start_counts(doctor):
    assert doctor(BEGIN + OOM + READY).codes == set()
    assert doctor(READY + BEGIN + OOM).codes == {"weights-out-of-memory"}
    assert doctor(BEGIN + OOM + BEGIN).codes == {"weights-out-of-memory", "still-starting"}
    assert doctor(READY + "ERROR ValueError: this prompt is too long\n").codes == set()


def test_a_blocked_numa_call_is_not_a_crash(doctor):
    result = doctor("Warning: numa_migrate_pages failed. errno: 1\n" + READY)
    assert (result.status, result.codes) == (0, {"numa-not-permitted"})


def test_the_prediction_stands_beside_the_logged_figure(cli):
    write("config.yml", f"model: {model_folder(llama())}"), Path("l").write_text(READY, "utf-16")
    output = cli("doctor --log l --config config.yml --gpu h100 --vllm-version 0.26.0").out
    assert re.search(r"KV tokens +462,944 +predicted: 46\d,\d+", output)


def test_secrets_are_not_echoed(doctor):
    text = (
        "non-default args: {'api_key': ['hunter2']}\nvllm: error: unrecognized arguments: --x "
        "--api-key hunter2"
    )
    assert "hunter2" not in str(doctor(text))


def test_another_programs_log_is_refused(doctor):
    assert "does not look like a vLLM log" in doctor("GET / 200\nKeyError: 'a'\n").err
