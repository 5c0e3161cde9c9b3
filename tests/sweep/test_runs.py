import errno
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import llama, model_folder, read_config, stand_in_vllm, write

from vllm_tune.measure.sweep.server import free_port

SWEEP = (
    "sweep config.yml --vllm ./vllm --gpu h100 --concurrency 8 --input-tokens 16 --stage scheduler"
)
JOURNAL = Path("sweep/journal.jsonl")


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    """Also holds every test to this: no process outlives the sweep."""
    stand_in_vllm()
    write("config.yml", "model: <b>org/m\nmax-num-seqs: 2\nhost: 0.0.0.0\n")
    pids = Path(write("pids", "")).absolute()
    monkeypatch.setenv("PIDS", str(pids))
    yield
    eventually(lambda: all(is_gone(int(pid)) for pid in pids.read_text().split()))


def test_a_proven_gain_is_written_beside_the_input(cli):
    results = cli(f"{SWEEP} --stage concurrency --tpot-sla-ms 50 --format json").json
    assert (results["speedup"], results["options"]) == (4, "--set max-num-seqs=16")
    assert (results["highest_concurrency"], results["server_starts"]) == (20, 6)
    assert read_config("config.tuned.yml") == {**read_config(), "max-num-seqs": 16}
    assert "# measured:" in Path("config.tuned.yml").read_text()
    assert "<b>" not in Path("sweep/report.html").read_text()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crash", "No available memory"),
        ("hang", "did not answer"),
        ("failed requests", "16 of 16 requests failed"),
        ("hung load", "did not end"),
    ],
)
def test_a_faulty_candidate_never_wins(cli, monkeypatch, fault, cause):
    monkeypatch.setenv("FAULT", fault)
    if fault == "hung load":
        monkeypatch.setattr("vllm_tune.measure.sweep.search.GIVE_UP_SLACK_S", 1)
    result = cli(f"{SWEEP} --timeout {5 if fault == 'hang' else 60}")
    assert (result.status, cause in result.err, "already as good" in result.out) == (0, True, True)
    assert not Path("config.tuned.yml").exists()


def test_a_secret_in_a_failed_servers_log_is_not_repeated(cli, monkeypatch):
    monkeypatch.setenv("FAULT", "leak")
    result = cli(SWEEP)
    stored = (Path("sweep", name) for name in ("journal.jsonl", "results.json", "report.html"))
    for text in (result.err, *map(Path.read_text, stored)):
        assert "cannot reach redis" in text
        assert "hunter" not in text


def test_an_input_that_does_not_serve_stops_the_sweep_and_is_tried_again(cli, monkeypatch):
    monkeypatch.setenv("FAULT", "broken input")
    assert "the input config does not serve" in cli(SWEEP).err
    monkeypatch.delenv("FAULT")
    assert cli(f"{SWEEP} --format json").json["improved"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_resumes_with_nothing_lost(cli, stop):
    command = [sys.executable, "-m", "vllm_tune", *SWEEP.split(), "--vllm-version=0.36.0"]
    # A suite that a script runs in the background would pass on that Ctrl-C is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sweep = subprocess.Popen(command, env={**os.environ, "FAULT": "hang"})
    log = Path("sweep/trial-2/server.log")
    eventually(lambda: log.exists() and "hanging" in log.read_text())
    assert "another sweep" in cli(SWEEP).err
    sweep.send_signal(stop)
    sweep.wait(30)
    recorded = JOURNAL.read_text()
    assert cli(f"{SWEEP} --format json").json["server_starts"] == 5
    assert JOURNAL.read_text().startswith(recorded)


def test_a_full_disk_loses_only_the_trial_in_flight(cli, monkeypatch):
    def fill_up(descriptor):
        if len(JOURNAL.read_text().splitlines()) == 3:
            os.ftruncate(descriptor, JOURNAL.stat().st_size - 20)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        assert "run this again to resume" in cli(SWEEP).err
    assert "Resuming after 1 trial" in cli(SWEEP).err
    assert all(map(json.loads, JOURNAL.read_text().splitlines()))


def test_a_journal_for_other_inputs_is_refused(cli):
    cli(SWEEP)
    assert "the workload changed" in cli(f"{SWEEP} --output-tokens 9").err


def test_the_longest_context_is_proven_by_a_request(cli):
    write("config.yml", "model: m\nmax-model-len: 4096")
    command = SWEEP.replace("scheduler", "context")
    assert cli(f"{command} --format json").json["longest_context"] == 4096


def test_the_model_orders_the_trials_and_the_report_shows_it_beside_them(cli):
    write("config.yml", f"model: {model_folder(llama())}\nmax-num-seqs: 2\n")
    first, second, *_ = cli(f"{SWEEP} --port {free_port()} --format json").json["trials"]
    assert second["step"]["candidate"]["max-num-seqs"] >= 8
    assert (
        second["predicted"]["output_tokens_per_s"] > 2 * first["predicted"]["output_tokens_per_s"]
    )
    assert re.search(r"<td>400 \([\d,]+\)", Path("sweep/report.html").read_text())


def test_the_first_move_lifts_limits_that_hide_each_other(cli):
    # On an H200, neither more API servers nor a wider batch came near both together.
    write("config.yml", f"model: {model_folder(llama(16, 2048, 8192))}\nmax-num-seqs: 96\n")
    load = "--concurrency 300 --input-tokens 200 --output-tokens 100 --vllm-version 0.26.0"
    plan = cli(f"sweep config.yml --gpu h100 {load} --dry-run").out
    assert re.search(
        r"api-server-count=4, max-num-seqs=512|max-num-seqs=512, api-server-count=4", plan
    )


def test_a_port_in_use_is_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot use port" in cli(f"{SWEEP} --port {taken.getsockname()[1]}").err


def test_a_dry_run_starts_nothing_and_a_missing_vllm_is_named(cli):
    assert "max-num-seqs=8" in cli(f"{SWEEP} --dry-run").out
    assert not Path("sweep").exists()
    assert "--vllm PATH" in cli(f"{SWEEP} --vllm absent").err


def test_lossy_knobs_need_permission(cli):
    command = f"{SWEEP} --stage runtime --dry-run"
    assert "fp8" not in cli(command).out
    assert "fp8" in cli(f"{command} --allow-lossy").out
