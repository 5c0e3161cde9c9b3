import json
import re
from pathlib import Path

import pytest
import yaml
from support import SHARED, llama, model_folder, needs_shared, shared_cases, write

from vllm_tune.measure.doctor import log
from vllm_tune.measure.doctor.causes import known_causes

BEGIN = "INFO [model.py:1] Resolved architecture: LlamaForCausalLM\n"
LOADED = BEGIN + "INFO [gpu.py:1] Model loading took 15.0 GiB memory and 3 seconds\n"
SIZED = LOADED + (
    "INFO [kv.py:1] GPU KV cache size: 462,944 tokens, "
    "Maximum concurrency for 131,072 tokens per request: 3.53x\n"
)
READY = SIZED + "INFO:     Application startup complete.\n"
WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above.\n"
OOM = "ERROR [core.py:1] torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1 GiB\n"
FAILURES = [
    (code, line)
    for code, lines in yaml.safe_load(Path(__file__).with_name("failures.yml").read_text()).items()
    for line in lines
]
PLACES = [
    ("no-kernel", "vllm/model_executor/layers/quantization/fp8.py:apply"),
    ("speculation-refused", "vllm/config/speculative.py:__post_init__"),
    ("adapter-unsupported", "vllm/lora/peft_helper.py:from_dict"),
    ("processor-mismatch", "vllm/multimodal/registry.py:create_processor"),
    ("checkpoint-mismatch", "vllm/model_executor/models/llama.py:load_weights"),
    ("tokenizer-unreadable", "vllm/tokenizers/hf.py:from_pretrained"),
    ("binding-mismatch", "vllm/utils/ompmultiprocessing.py:__init__"),
    ("cpu-expert-layout", "vllm/distributed/base_device_communicator.py:all_gatherv"),
    ("cpu-eager-pipeline", "vllm/gpu_model_runner.py:sync_and_gather_intermediate_tensors"),
    ("compiler-missing", "flashinfer/jit/core.py:build"),
    ("library-mismatch", "transformers/integrations/hub_kernels.py:<module>"),
    ("peers-missing", "torch/distributed/distributed_c10d.py:init_process_group"),
    ("compilation-fails", "torch/_inductor/graph.py:run"),
    ("setting-refused", "vllm/config/parallel.py:__post_init__"),
]
LOG_CASES = [
    case
    for case in shared_cases("cases/cases.json")
    if "--log" in case.values[0]["command"] and "exit_code" in case.values[0]["expect"]
]
H100_CAUSES = {
    "qwen3-32b-eager-len131072": "context-exceeds-cache",
    "qwen3-32b-default": "context-exceeds-cache",
    "llama70b-bf16-eager": "weights-out-of-memory",
    "llama8b-eager-util1.0": "device-occupied",
    "qwen3.5-27b-default": "too-few-mamba-blocks",
    "llama8b-util0.98": "warm-up-out-of-memory",
}


def traceback(*frames):
    lines = (frame.split(":") for frame in ("vllm/entrypoints/cli/main.py:<module>", *frames))
    return "Traceback (most recent call last):\n" + "".join(
        f'  File "/venv/site-packages/{file}", line 7, in {name}\n    call()\n'
        for file, name in lines
    )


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


@pytest.mark.parametrize(("code", "line"), FAILURES, ids=[code for code, _ in FAILURES])
def test_each_known_failure(doctor, code, line):
    result = doctor(f"{BEGIN}(EngineCore pid=7) {line}\n{WRAPPER}")
    assert (result.status, result.codes) == (1, {code})


def test_a_cause_that_another_rank_repeats_during_the_stop_is_still_found(doctor):
    error = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    lines = [
        "INFO:     Application startup complete.",
        f"(Worker_DP0 pid=7) {error}",
        "(ApiServer_0 pid=5) vllm.v1.engine.exceptions.EngineDeadError: See the root cause.",
        "(ApiServer_0 pid=5) INFO [shutdown] API server: shutdown triggered",
        f"(Worker_DP1 pid=8) {error}",
    ]
    assert doctor(BEGIN + "\n".join(lines)).codes == {"serving-out-of-memory"}


def test_every_cause_has_a_source_and_a_line_that_it_explains_first():
    causes = known_causes()
    first = (next(cause for cause in causes if cause.shows_in(line)) for _, line in FAILURES)
    assert set(map(causes.index, first)) == {n for n, cause in enumerate(causes) if cause.signs}
    assert {code for code, _ in PLACES} == {cause.code for cause in causes if cause.raised_in}
    assert all(cause.source for cause in causes)


@pytest.mark.parametrize(("code", "frame"), [*PLACES, ("unknown-failure", "vllm/envs.py:get")])
@pytest.mark.parametrize("error", ["ValueError: novel", "NotImplementedError"])
def test_an_unknown_error_in_a_tail_is_placed_by_its_traceback(doctor, code, frame, error):
    tail = f"{traceback(frame, 'torch/_ops.py:__call__')}{error}\n{traceback()}{WRAPPER}"
    (finding,) = doctor(tail).json["findings"]
    assert (finding["code"], finding["message"]) == (code, error)


@pytest.mark.parametrize(
    ("code", "functions"),
    [
        ("weights-out-of-memory", "load_model"),
        ("no-memory-for-cache", "profile_run"),
        ("encoder-out-of-memory", "profile_run embed_multimodal"),
        ("warm-up-out-of-memory", "compile_or_warm_up_model"),
        ("serving-out-of-memory", "run_busy_loop"),
    ],
)
def test_a_tail_shows_when_memory_ran_out(doctor, code, functions):
    frames = (f"vllm/v1/worker/gpu_worker.py:{name}" for name in functions.split())
    assert doctor(traceback(*frames) + OOM).codes == {code}


def test_an_error_that_vllm_survives_is_no_cause(doctor):
    survived = "ERROR 01-01 [a.py:1] Failed to import Triton kernels. Error: No module named 'a'\n"
    assert doctor(BEGIN + survived).codes == {"still-starting"}


def test_any_failure_without_a_platform_is_for_want_of_a_device(doctor):
    text = "INFO 01-01 [a.py:1] No platform detected, vLLM is running on UnspecifiedPlatform\n"
    assert doctor(text + "NotImplementedError\n").codes == {"no-device"}


@pytest.mark.parametrize("case", LOG_CASES)
def test_public_failures(cli, case):
    result = cli("doctor --log", SHARED / "cases" / case["id"] / "server.log")
    assert result.status == case["expect"]["exit_code"]
    assert re.search(case["expect"]["matches"], result.out)
    assert not re.search(case["expect"]["not_matches"], result.out + result.err)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("ValueError: LoRA rank 48 is greater than max_lora_rank 16.", "--set max-lora-rank=64"),
        ("AssertionError: 151936 is not divisible by 5", "--set tensor-parallel-size=4"),
        ("RuntimeError: Invalid world size: 6", "--set tensor-parallel-size=4"),
        (OOM, "--set gpu-memory-utilization=0.8"),
        ("ValueError: No available memory for the cache blocks.", "--set max-num-seqs=32 "),
    ],
)
def test_a_fix_is_worked_out_from_the_logged_figures(doctor, line, options):
    given = "non-default args: {'max_num_seqs': 64, 'gpu_memory_utilization': 0.85}\n"
    (finding,) = doctor(given + SIZED + line).json["findings"]
    assert options in finding["fix"]


def test_a_setting_that_the_server_has_is_not_advised(doctor):
    text = "non-default args: {'enforce_eager': True}\nRuntimeError: CUDA error: misaligned address"
    (finding,) = doctor(text).json["findings"]
    assert (finding["code"], finding["change"]) == ("kernel-fault", None)


def test_a_fix_is_evaluated_on_the_config(doctor):
    write("config.yml", f"model: {model_folder(llama())}\nenable-lora: true\nmax-model-len: 8192")
    text = BEGIN + "ValueError: LoRA rank 512 is greater than max_lora_rank 16."
    roomy, tight = (
        doctor(text, "--config=config.yml", f"--gpu={gpu}").json["findings"][0]
        for gpu in ("h100", "l4")
    )
    assert "KV tokens, predicted" in roomy["fix"]
    assert ("is not enough" in tight["fix"], tight["change"]) == (True, None)


def test_only_the_log_level_makes_a_line_harmless(doctor):
    assert doctor(BEGIN + "DEBUG 01-01 [x.py:1] KeyError: 'a'\n").codes == {"still-starting"}
    nccl = "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO)\n"
    assert doctor(BEGIN + nccl).codes == {"nccl-failure"}
    detail = "host:7:7 [0] NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a\n"
    assert doctor(BEGIN + detail + nccl).codes == {"shm-too-small"}
    assert doctor(BEGIN + detail).codes == {"still-starting"}


def test_a_stop_is_a_failure_only_before_the_server_is_ready(doctor):
    stop = "KeyboardInterrupt: terminated\n"
    assert doctor(READY + stop + "Killed\n").codes == set()
    assert doctor(BEGIN + "KeyError: 'novel'\n" + stop).codes == {"unknown-failure"}


@pytest.mark.parametrize(
    ("text", "reason", "status", "code"),
    [
        (BEGIN, "OOMKilled", 137, "worker-killed"),
        (READY, "OOMKilled", 137, "worker-killed"),
        (BEGIN, "Error", 1, "cause-not-logged"),
        (BEGIN + "KeyError: 'novel'\n", "Error", 1, "unknown-failure"),
    ],
)
def test_a_pods_description_says_how_it_ended(doctor, text, reason, status, code):
    described = f"  Last State:     Terminated\n    Reason:  {reason}\n    Exit Code:    {status}\n"
    assert doctor(text + described).codes == {code}


def test_the_extended_cache_is_the_real_one(doctor):
    text = "Available KV cache memory: 60.1 GiB\nExtended KV cache to 7200 blocks (56.25 GiB).\n"
    assert doctor(BEGIN + text + READY).json["log"]["kv_cache_gib"] == 56.25


def test_the_last_start_counts(doctor):
    assert doctor(BEGIN + OOM + READY).codes == set()
    assert doctor(READY + BEGIN + OOM).codes == {"weights-out-of-memory"}
    assert doctor(BEGIN + OOM + BEGIN).codes == {"weights-out-of-memory", "still-starting"}
    assert doctor(READY + "ERROR ValueError: this prompt is too long\n").codes == set()


@pytest.mark.parametrize(
    "traffic",
    [
        "Avg prompt throughput: 9, Running: 1 reqs, Waiting: 0 reqs, GPU KV cache usage: 1%",
        '(APIServer pid=1) INFO:     127.0.0.1:4 - "POST /v1/completions HTTP/1.1" 200 OK',
    ],
)
def test_a_tail_with_traffic_is_of_a_server_that_started(doctor, traffic):
    result = doctor(f"{traffic}\n{traceback()}ValueError: this prompt is too long\n")
    assert (result.status, result.json["log"]["started"]) == (0, True)


def test_a_blocked_numa_call_is_not_a_crash(doctor):
    result = doctor("Warning: numa_migrate_pages failed. errno: 1\n" + READY)
    assert (result.status, result.codes) == (0, {"numa-not-permitted"})
    assert "seccomp" in result.json["findings"][0]["fix"]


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
