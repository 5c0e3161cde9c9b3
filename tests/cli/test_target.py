import pytest
from support import read_config, write

EXPLAIN = "explain qwen3-8b-h100 --gpu h100 --format json"
LOAD = "format_version: 1\ninput_tokens: 500\noutput_tokens: 50\nconcurrency: 12\n"


def test_a_named_processor_takes_a_size(cli):
    command = "explain llama-3.1-8b-xeon6 --set tp=1 --cpu xeon6:32 --format json --memory"
    small, large = (cli(command, size).json["kv_cache_tokens"] for size in ("64Gi", "128 GiB"))
    assert small < large / 2


@pytest.mark.parametrize(
    "options", ["--memory 1Gi", "--cpu xeon6 --memory 128", "--cpu xeon6 --detect-hardware"]
)
def test_a_target_that_makes_no_sense(cli, options):
    assert cli(f"convert smollm2-cpu {options}").status == 2


@pytest.mark.parametrize(
    ("more", "same"),
    [("", "--concurrency 12"), ("--target-qps 3", "--target-qps 3")],
)
def test_a_workload_file_is_its_options_and_yields_to_others(cli, more, same):
    saved = cli(f"{EXPLAIN} {more} --workload", write("load.yml", LOAD)).json
    assert saved == cli(f"{EXPLAIN} --input-tokens 500 --output-tokens 50 {same}").json


def test_a_manifest_finds_its_workload_beside_it(cli):
    write("repo/load.yml", LOAD)
    entry = "deployments: [{name: a, source: qwen3-8b-h100, gpu: h100, workload: load.yml}]"
    assert cli("convert --manifest", write("repo/m.yml", entry)).status == 0
    assert read_config("repo/a/config.yml")


@pytest.mark.parametrize(
    "text",
    ["format_version: 2\nconcurrency: 1", "users: 3", "concurrency: -1", "[]", "observed: {}"],
)
def test_a_bad_workload_file_is_named(cli, text):
    result = cli(f"{EXPLAIN} --workload", write("load.yml", text))
    assert (result.status, "load.yml" in result.err) == (1, True)
