import itertools
from pathlib import Path

import pytest
from support import web_server, write

SCRAPES = Path(__file__).with_name("scrapes")


def scrape(
    requests, running, waiting=0, usage=0.1, preemptions=0, prompt=200, engines=1, step=40, **more
):
    """A server that has finished `requests`, each with 100 output tokens at 10 ms a token."""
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
    means |= {"iteration_tokens_total": step, "inter_token_latency_seconds": 0.01}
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


def test_saturation_idleness_and_thin_evidence_are_said_plainly(doctor):
    assert doctor([scrape(n, 8) for n in (10, 20)], "--tpot-sla-ms 5").codes == {
        "hardware-saturated"
    }
    assert doctor([scrape(10, 0)] * 2).codes == {"idle"}
    assert doctor([scrape(10, 0)]).codes == {"too-little-evidence"}


def test_counter_resets_and_engines(doctor):
    seen = doctor([scrape(n, 4, engines=2) for n in (100, 110, 5)]).json["observed"]
    assert (seen["requests"], seen["in_flight"], seen["input_tokens"]) == (30, 8, 200)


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
    assert "max-num-seqs=16" in result.json["findings"][0]["fix"]
    assert "cannot reach" in cli("doctor --url", url).err


def test_a_page_that_is_not_metrics(cli):
    with web_server(lambda _: (200, {}, "<html>")) as url:
        assert "is not vLLM's metrics" in cli("doctor --url", url).err
