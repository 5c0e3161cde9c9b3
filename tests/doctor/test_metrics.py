import itertools
import json
import lzma
import re
import tarfile
from pathlib import Path

import pytest
import yaml
from support import ROOT, SHARED, host_file, needs_shared, read_config, web_server, write

SCRAPES = Path(__file__).with_name("scrapes")


def scrape(
    requests,
    running,
    waiting=0,
    usage=0.1,
    preemptions=0,
    prompt=200,
    engines=1,
    step=40,
    gap=0.01,
    **more,
):
    """A server that has finished `requests`, each with 100 output tokens."""
    series = {
        "num_requests_running": running,
        "num_requests_waiting": waiting,
        "kv_cache_usage_perc": usage,
        "num_preemptions_total": preemptions,
        "request_success_total": requests,
        "generation_tokens_total": 100 * requests,
        **more,
    }
    means = {"request_prompt_tokens": prompt, "request_generation_tokens": 100}
    means |= {"iteration_tokens_total": step, "inter_token_latency_seconds": gap}
    for name, mean in means.items():
        series |= {f"{name}_count": requests, f"{name}_sum": requests * mean}
    return "".join(
        f'vllm:{k}{{engine="{e}"}} {v}\n' for k, v in series.items() for e in range(engines)
    )


@pytest.fixture
def doctor(cli):
    def run(scrapes, options=""):
        return cli(
            f"doctor --format json {options} --metrics",
            *(write(f"{n}.prom", s) for n, s in enumerate(scrapes)),
        )

    return run


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("healthy", "healthy"),
        ("starved-cache", "kv-cache-bound"),
        ("narrow-batch", "batch-width-bound"),
        ("small-budget", "token-budget-bound"),
    ],
)
def test_faults_provoked_on_a_real_server(cli, name, limit, with_config):
    config = ["--config", SCRAPES / name / "config.yml"] * with_config
    result = cli(
        "doctor --format json", *config, "--metrics", *sorted((SCRAPES / name).glob("*.prom"))
    )
    assert result.codes == {limit}
    assert "--input-tokens 100 --output-tokens 48" in result.json["workload"]


def test_a_reported_full_cache_is_not_met_with_a_wider_batch(doctor):
    (finding,) = doctor([scrape(5000, 72, 184, 1.0, preemptions=480)]).json["findings"]
    assert finding["code"] == "kv-cache-bound"
    assert "max-num-seqs=72" in finding["fix"]
    assert "watermark" in finding["fix"]


def test_reported_long_prompts_one_at_a_time_are_bound_by_the_budget(doctor):
    assert doctor([scrape(n, 1, 7, prompt=10_500, step=2000) for n in (10, 20)]).codes == {
        "token-budget-bound"
    }


def test_a_busy_front_end(doctor):
    scrapes = [scrape(100 * n, 4) + f"process_cpu_seconds_total {n}\n" for n in (1, 2)]
    assert "api-server-count=2" in doctor(scrapes).json["findings"][0]["fix"]


@pytest.mark.parametrize(("served_s", "limit"), [(1, "front-end-bound"), (2.9, "healthy")])
def test_time_outside_the_engine_shows_a_front_end_with_no_cpu_figure(doctor, served_s, limit):
    def timed(n):
        means = {"e2e_request_latency_seconds": 3, "request_inference_time_seconds": served_s}
        sums = {f"{name}_sum": n * mean for name, mean in means.items()}
        return scrape(n, 2, **sums, **{f"{name}_count": n for name in means})

    assert doctor(map(timed, (10, 20))).codes == {limit}


def test_saturation_idleness_and_thin_evidence_are_said_plainly(doctor):
    assert doctor([scrape(n, 8) for n in (10, 20)], "--tpot-sla-ms 5").codes == {
        "hardware-saturated"
    }
    assert doctor([scrape(10, 0)] * 2).codes == {"idle"}
    assert doctor([scrape(10, 0)]).codes == {"too-little-evidence"}


def test_counter_resets_and_engines(doctor):
    seen = doctor([scrape(n, 4, engines=2) for n in (100, 110, 5)]).json["observed"]
    assert (seen["requests"], seen["in_flight"], seen["input_tokens"]) == (30, 8, 200)


@pytest.mark.parametrize("label", ["engine", "pod"])
def test_each_engine_is_advised_for_its_own_share(doctor, label):
    scrapes = (scrape(n, 2, 6, engines=4).replace("engine=", f"{label}=") for n in (10, 20))
    assert "max-num-seqs=16 " in doctor(scrapes).json["findings"][0]["fix"]


def test_one_reading_of_a_full_cache_is_not_a_limit(doctor):
    scrapes = [scrape(10 * n, 2, 6, usage=1 if n == 2 else 0.01) for n in (1, 2, 3, 4)]
    assert doctor(scrapes).codes == {"batch-width-bound"}


def test_a_few_requests_that_waited_are_not_health(doctor):
    def waited(n):
        means = {"e2e_request_latency_seconds": 9, "request_queue_time_seconds": 5}
        sums = {f"{name}_sum": n * mean for name, mean in means.items()}
        text = scrape(n, 2, **sums, **{f"{name}_count": n for name in means})
        return re.sub(r"(iteration_tokens_total_count\S*) .*", rf"\1 {20 * n}", text)

    assert doctor(map(waited, (10, 12))).codes == {"too-little-evidence"}


def test_rejected_drafts(doctor):
    drafts = {"spec_decode_num_drafts_total": 1000, "spec_decode_num_accepted_tokens_total": 50}
    assert "drafts-rejected" in doctor([scrape(50, 4, **drafts)]).codes


def test_a_live_server_is_only_asked_for_its_metrics(cli):
    counter, paths = itertools.count(), set()

    def answer(request):
        paths.add(request.path)
        return 200, {}, scrape(next(counter), 4, 12)

    with web_server(answer) as url:
        result = cli("doctor --format json --window 0.2s --url", f"{url}/v1")
    assert (paths, result.codes) == ({"/metrics"}, {"batch-width-bound"})
    assert "max-num-seqs=32" in result.json["findings"][0]["fix"]
    assert "cannot reach" in cli("doctor --url", url).err


def test_a_page_that_is_not_metrics(cli):
    with web_server(lambda _: (200, {}, "<html>")) as url:
        assert "is not vLLM's metrics" in cli("doctor --url", url).err


@pytest.mark.parametrize(
    "fault", ["healthy", "batch-width-bound", "kv-cache-bound", "token-budget-bound"]
)
def test_no_one_reading_of_a_gauge_changes_the_verdict(doctor, fault):
    stored = ROOT / f"benchmarks/results/doctor_scrapes/{fault}.json.xz"
    recording = json.loads(lzma.decompress(stored.read_bytes()))
    scrapes = [text for _, text in recording["main"][30:61:6]]
    config = f"--config {write('config.yml', yaml.safe_dump(recording['flags']))}"
    for index, gauge in enumerate(
        ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    ):
        zeroed = re.sub(rf"({gauge}{{.*}}) .*", r"\1 0", scrapes[index])
        assert zeroed != scrapes[index]
        assert (
            doctor([*scrapes[:index], zeroed, *scrapes[index + 1 :]], config).json["limit"] == fault
        )


@needs_shared
@pytest.mark.parametrize("options", ["", "--config config.yml"])
def test_a_narrow_batch_caught_between_batches(doctor, options):
    with tarfile.open(SHARED / "cases/narrow-batch-scrapes.tar.xz") as archive:
        files = sorted(filter(tarfile.TarInfo.isfile, archive), key=lambda file: file.name)
        scrapes = [archive.extractfile(file).read().decode() for file in files]
    write("config.yml", "model: org/Model\nmax-num-seqs: 2\n")
    for order in (scrapes, scrapes[::-1]):
        assert "max-num-seqs=16" in doctor(order, options).json["findings"][0]["fix"]


def test_one_huge_request_is_not_met_with_a_batch_of_one(doctor):
    (finding,) = doctor([scrape(10, 1, 14, usage=0.77)]).json["findings"]
    assert finding["code"] == "kv-cache-bound"
    assert "length of answers" in finding["fix"] and "max-num-seqs" not in finding["fix"]


def qwen(more=""):
    write("config.yml", f"model: Qwen/Qwen3-8B\n{more}")
    return "--config config.yml --gpu h100"


def test_advice_is_a_change_with_its_gain_and_its_cost(doctor):
    result = doctor([scrape(n, 4, 28, usage=0.01) for n in (10, 50)], qwen("max-num-seqs: 4")).json
    assert "--set max-num-seqs=64" in result["findings"][0]["fix"]
    advice = result["advice"]
    assert 2 < advice["throughput"] < 8 and advice["ttft"] < 1 < advice["tpot"]
    assert result["speed"]["tpot_ms"]["observed"] == pytest.approx(10)
    assert result["speed"]["tpot_ms"]["predicted"] > 0


def test_a_server_far_slower_than_its_hardware(doctor):
    assert doctor([scrape(n, 4) for n in (10, 50)], qwen()).codes == {"healthy"}
    slow = [scrape(n, 4, gap=0.06) for n in (10, 50)]
    assert "throttling" in doctor(slow, qwen()).json["findings"][1]["fix"]
    finding = doctor(slow, qwen("enforce-eager: true")).json["findings"][1]
    assert (finding["code"], finding["key"]) == ("slower-than-hardware", "enforce-eager")


def test_two_threads_on_a_core_are_named_as_the_cause(doctor):
    write("config.yml", "model: Qwen/Qwen3-8B\nmax-model-len: 4096\ngpu-memory-utilization: 0.5")
    write("env.sh", "export VLLM_CPU_OMP_THREADS_BIND=0-3,48-51")
    result = doctor(
        [scrape(n, 4, gap=9) for n in (10, 50)], f"--config config.yml --host-file {host_file()}"
    )
    assert "Likely: hyper-threads" in result.json["findings"][1]["fix"]


@pytest.mark.parametrize(("second", "is_uneven"), [(35, False), (2, True)])
def test_replicas_are_added_up_and_compared(cli, second, is_uneven):
    def replica(running):
        counter = itertools.count()
        return web_server(lambda _: (200, {}, scrape(running * next(counter), running)))

    with replica(40) as busy, replica(second) as other:
        result = cli("doctor --format json --window 0.1s --url", busy, other)
    assert result.json["observed"]["in_flight"] == 40 + second
    assert [busy in f["message"] for f in result.json["findings"][1:]] == [True] * is_uneven


def process(started, cpu_s=0):
    return f"process_start_time_seconds {started}\nprocess_cpu_seconds_total {cpu_s}\n"


def test_the_cpu_time_of_a_restart_is_not_a_busy_front_end(doctor):
    lives = [(100, 1, 90), (110, 1, 90), (10, 2, 30)]
    assert doctor(scrape(n, 4) + process(*more) for n, *more in lives).codes == {"healthy"}


def test_a_load_balancers_address_is_taken_apart(cli):
    pages = (scrape(1000 * pod + n, 4) + process(pod) for n in range(8) for pod in (1, 2))
    with web_server(lambda _: (200, {}, next(pages))) as url:
        result = cli("doctor --format json --window 0.1s --url", url)
    assert (result.json["observed"]["requests"], result.json["observed"]["in_flight"]) == (14, 8)
    assert "from 2 servers" in result.json["notes"][0]


def test_a_replica_that_stops_answering_is_named_and_left_out(cli):
    counter, last = itertools.count(), iter([(200, {}, scrape(9000, 4))])
    with (
        web_server(lambda _: (200, {}, scrape(next(counter), 4))) as well,
        web_server(lambda _: next(last, (200, {}, "<html>"))) as gone,
    ):
        result = cli("doctor --format json --window 0.1s --url", well, gone)
    assert (result.codes, result.json["observed"]["requests"]) == ({"healthy"}, 15)
    assert "only 1 of 16" in result.json["notes"][0]


def test_the_observed_load_reaches_a_plan(cli, doctor):
    def loaded(n):
        counters = {"prefix_cache_queries_total": 200 * n, "prefix_cache_hits_total": 50 * n}
        counters |= {
            "spec_decode_num_draft_tokens_total": 10 * n,
            "spec_decode_num_accepted_tokens_total": 7 * n,
        }
        shares = {100: 0, 150: 0.25, 200: 0.5, 500: 1}
        buckets = (
            f'vllm:request_prompt_tokens_bucket{{le="{le}"}} {n * s}\n' for le, s in shares.items()
        )
        return scrape(n, 12, **counters) + "".join(buckets)

    assert doctor(map(loaded, (100, 200)), "--workload-out load.yml --ttft-sla-ms 900").status == 0
    written = read_config("load.yml")
    assert written.pop("observed")["share_of_prompts_up_to"] == {150: 0.25, 200: 0.5, 500: 1}
    assert written == {
        "format_version": 1, "input_tokens": 200, "output_tokens": 100, "concurrency": 12,
        "ttft_sla_ms": 900, "length_spread": 0.5, "shared_prefix_tokens": 50,
        "acceptance_rate": 0.7,
    }  # fmt: skip
    assert cli("convert qwen3-8b-h100 --gpu h100 --workload load.yml").status == 0


def test_random_arrivals_are_written_as_a_rate(cli):
    counter, running = itertools.count(), itertools.cycle([3, 9, 6, 12])
    with web_server(lambda _: (200, {}, scrape(next(counter), next(running)))) as url:
        cli("doctor --window 0.3s --workload-out load.yml --url", url)
    written = read_config("load.yml")
    assert "concurrency" not in written
    assert written["target_qps"] == pytest.approx(15 / written["observed"]["seconds"], rel=0.25)


def test_a_workload_replaces_no_other_file_and_needs_requests(doctor):
    write("notes.yml", "mine")
    assert doctor([scrape(n, 4) for n in (10, 20)], "--workload-out notes.yml").status == 1
    assert doctor([scrape(10, 0)] * 2, "--workload-out load.yml").status == 1
    assert (Path("notes.yml").read_text(), Path("load.yml").exists()) == ("mine", False)
