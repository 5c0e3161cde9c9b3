import re
from html.parser import HTMLParser

import pytest
from support import host_file, llama, model_folder, write

from vllm_tune.documents.charts import text_bar, ticks

LOAD = "--input-tokens 1000 --output-tokens 200"


@pytest.fixture
def explain(cli):
    def run(words, model="org/model"):
        config = write("config.yml", f"model: '{model}'\nmax-model-len: 8192\n")
        return cli(f"explain {config} --model-config {model_folder(llama())} {words}")

    return run


def test_json_has_the_promised_keys(explain):
    report = explain(f"--gpu h100 {LOAD} --concurrency 32 --format json").json
    found = report["performance"]
    # An H100 gave 2,802 tokens/s for this load.
    assert found["output_tokens_per_s"] == pytest.approx(2802, rel=0.05)
    assert [list(found[f"{name}_ms"]) for name in ("ttft", "tpot", "itl")] == [
        ["mean", "p50", "p99"]
    ] * 3
    assert (found["meets_objectives"], found["limit"][-6:]) == (None, "-bound")
    rates = [point["output_tokens_per_s"] for point in report["load_curve"]]
    assert rates[0] < 200 < 0.85 * rates[-1] < rates[-2]


def test_without_a_workload_there_is_no_performance(explain):
    report = explain("--gpu h100 --format json").json
    assert (report["performance"], report["load_curve"]) == (None, [])


def test_hopeless_objectives_exit_3_though_the_config_fits(explain):
    result = explain("--gpu l4 --ttft-sla-ms 1 --tpot-sla-ms 1 --target-qps 10000 --format json")
    assert (result.status, result.json["fits"]) == (3, True)
    assert result.json["performance"]["meets_objectives"] is False


def test_the_text_gives_a_verdict_for_each_objective(explain):
    out = explain(f"--cpu xeon6:32 {LOAD} --concurrency 4 --ttft-sla-ms 60000 --tpot-sla-ms 20").out
    assert re.search(r"TTFT .* 60,000: met\n +TPOT .* 20: missed", out)
    assert re.search(r"users +tokens/s +TTFT p99", out)


def test_a_device_without_figures_is_named(explain):
    host = host_file(nodes=1, flags="sse2")
    result = explain(f"--host-file {host} --concurrency 4")
    assert "Speed is not predicted: we have no speed figures" in result.out


def test_the_page_is_whole_and_keeps_text_as_text(explain):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    words = f"--gpu h100 {LOAD} --target-qps 9 --itl-sla-ms 90 --format html"
    parser.feed(explain(words, "<script>x</script>").out)
    names = [tag for tag, _ in tags]
    assert (names.count("svg"), "script" in names) == (4, False)
    assert not [found for _, found in tags if {"src", "href"} & found.keys()]
    assert [found.get("class") for _, found in tags].count("bar") == 2


@pytest.mark.parametrize(
    ("largest", "expected"),
    [
        (1600, [0, 500, 1000, 1500, 2000]),
        (0.3, [0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3]),
        (7, [0, 2, 4, 6, 8]),
    ],
)
def test_ticks_are_round(largest, expected):
    assert ticks(largest) == expected


def test_a_text_bar_marks_its_objective():
    assert text_bar(5, 10, 10, mark=8) == "#####   | "
