"""The directions here were measured on real servers; docs/benchmarks.md has the figures."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import PREFILL_DECODE, catalogue, llama, model_folder, read_config, write

SMALL = llama(16, 2048, 8192, tie_word_embeddings=True)
LONG_PROMPTS = "--input-tokens 8000 --output-tokens 200 --target-qps 1.5"
CHAT = "--input-tokens 2000 --output-tokens 300 --concurrency 200"


def speed(cli, source, options):
    return cli(f"explain {source} {options} --format json").json["performance"]


def test_a_gap_objective_lowers_the_budget_and_the_comment_says_what_that_gains(cli):
    options = f"--gpu h100 {LONG_PROMPTS} --ttft-sla-ms 3000 --itl-sla-ms 100"
    assert speed(cli, "qwen3-8b-h100", options)["meets_objectives"] is False
    assert cli(f"convert qwen3-8b-h100 {options}").status == 0
    assert read_config()["max-num-batched-tokens"] <= 2048
    assert "# policy: predicted p99 gap" in Path("config.yml").read_text()
    assert speed(cli, "config.yml", options)["meets_objectives"] is True


def test_a_small_model_with_hundreds_of_users_gets_api_servers(cli):
    load = "--concurrency 512 --input-tokens 128 --output-tokens 128"
    cli(f"convert {model_folder(SMALL)} --gpu h100 {load}")
    assert read_config()["api-server-count"] >= 4


@pytest.mark.parametrize("load", ["", "--concurrency 20", f"{LONG_PROMPTS} --itl-sla-ms 2000"])
def test_a_recipe_that_is_good_enough_stays_as_it_is(cli, load):
    result = cli(f"convert qwen3-8b-h100 --gpu h100 {load} --format json")
    assert result.json["processes"][0]["changes"] == []


def test_lossy_changes_are_suggested_until_they_are_allowed(cli):
    command = "convert qwen3-8b-h100 --gpu l40s --concurrency 64 --input-tokens 8000"
    assert (
        "--allow-lossy, but it can alter the output: --set kv-cache-dtype=fp8" in cli(command).err
    )
    assert "kv-cache-dtype" not in read_config()
    cli(f"{command} --allow-lossy")
    assert read_config()["kv-cache-dtype"] == "fp8"


def test_a_quantized_variant_is_used_only_once_its_own_config_is_known(cli):
    def cache(name, shape):
        write(f"hub/models--org--{name}/refs/main", "0")
        write(f"hub/models--org--{name}/snapshots/0/config.json", shape)

    command = f"convert org/Model --api-base {catalogue()} --gpu h100 --concurrency 4 --allow-lossy"
    cache("Model", llama())
    cli(command)
    assert read_config()["model"] == "org/Model"
    cache("Model-FP8", llama(quantization_config={"quant_method": "fp8"}))
    cli(command)
    assert read_config()["model"] == "org/Model-FP8"


def test_what_is_out_of_reach_exits_3_with_hardware_that_would_do(cli):
    command = f"convert qwen3-8b-h100 --gpu l4 {CHAT} --ttft-sla-ms 2000 --tpot-sla-ms 40"
    result = cli(command)
    assert (result.status, "at best" in result.err, Path("config.yml").exists()) == (3, True, False)
    advice = result.err.splitlines()[-1].partition(" is predicted")[0]
    assert cli(command, *shlex.split(advice)).status == 0
    assert cli("convert qwen3-8b-h100 --gpu l4 --tpot-sla-ms 1 --target-qps 10000").status == 3


def test_a_near_miss_is_a_warning(cli):
    options = "--gpu h100 --concurrency 1"
    p99 = speed(cli, "qwen3-8b-h100", options)["tpot_ms"]["p99"]
    result = cli(f"convert qwen3-8b-h100 {options} --tpot-sla-ms {0.98 * p99}")
    assert (result.status, "[objective-missed]" in result.err) == (0, True)


def test_what_was_not_evaluated_or_used_is_named(cli):
    assert "[objectives-unverified]" in cli("convert smollm2-cpu --tpot-sla-ms 1").err
    assert "7 of the 8 GPUs stay idle" in cli("convert qwen3-8b-h100 --gpu h100:8").err


def test_a_rate_that_is_not_kept_up_is_a_finding_of_check(cli):
    cli("convert qwen3-8b-h100")
    assert "rate-not-sustained" in cli("check . --gpu h100 --target-qps 500 --format json").codes


def test_each_size_is_written_by_its_command_meets_the_objectives_and_has_no_slack(cli):
    load = f"{CHAT} --ttft-sla-ms 3000 --tpot-sla-ms 40"
    sizes = cli(f"size qwen3-8b-h100 --gpu h100,l40s,mi300x {load} --format json").json
    assert [option["hardware"] for option in sizes["options"]] == ["h100", "l40s"]
    assert list(sizes["ruled_out"]) == ["mi300x"]
    for option in sizes["options"]:
        assert option["performance"]["meets_objectives"]
        assert cli("", *option["convert"][1:], "--format", "json").codes <= {"requests-queue"}
    fewer = sizes["options"][0]["count"] - 1
    assert "objective-missed" in str(
        cli(f"convert qwen3-8b-h100 --gpu h100:{fewer} {load} --format json")
    )


def test_prices_rank_the_sizes(cli):
    command = f"size {model_folder(SMALL)} --gpu h100 --gpu l4 --cpu xeon6:32 --concurrency 4"
    prices = "--price H100=3 --price l4=0.5 --price xeon6:32=1"
    options = cli(f"{command} {prices} --format json").json["options"]
    assert [(o["hardware"], o["cost_per_hour"]) for o in options] == [
        ("l4", 0.5),
        ("xeon6:32", 1),
        ("h100", 3),
    ]
    tokens_an_hour = 3600 * options[0]["performance"]["output_tokens_per_s"]
    assert options[0]["cost_per_million_tokens"] == pytest.approx(0.5e6 / tokens_an_hour)
    assert "Per M tokens" in cli(f"{command} {prices}").out
    assert cli(f"{command} --price h100=free").status == 2
    assert cli(f"{command} --tpot-sla-ms 0.01").status == 3


def test_more_memory_never_turns_a_fit_into_a_refusal(cli):
    for memory in (24, 32, 64):
        command = f"convert qwen3-1.7b-cpu --cpu xeon6:8 --memory {memory}Gi --concurrency 100000"
        assert cli(command).status == 0


def test_a_load_that_a_router_divides_is_never_refused_on_one_servers_figures(cli):
    options = f"--gpu h100:8 --model-config {model_folder(llama())} --target-qps 100000"
    result = cli(f"convert {write('r.json', PREFILL_DECODE)} {options}")
    assert (result.status, "the router's split is not modelled" in result.err) == (0, True)


def test_size_widens_a_narrow_batch_before_it_adds_hardware(cli):
    write("run.sh", f"vllm serve {model_folder(llama())} --max-num-seqs 4")
    (option,) = cli("size run.sh --gpu h100 --concurrency 64 --format json").json["options"]
    assert option["count"] == 1


def test_size_puts_no_more_gpus_in_a_server_than_one_holds(cli):
    load = "--concurrency 4000 --tpot-sla-ms 20 --gpu gb200,gh200 --format json"
    offers = cli(f"size qwen3-8b-h100 {load}").json["options"]
    each = {offer["hardware"]: offer["count"] / offer["servers"] for offer in offers}
    assert (each["gh200"], each["gb200"] <= 4) == (1, True)


def test_a_pooling_model_is_sized_in_requests_and_priced_by_its_input(cli):
    folder = model_folder(llama(architectures=["LlamaModel"]))
    words = "--set runner=pooling --target-qps 5 --input-tokens 1000 --gpu h100 --price h100=3.6"
    assert "Requests/s" in cli(f"size {words}", folder).out
    (offer,) = cli(f"size {words} --format json", folder).json["options"]
    assert offer["cost_per_million_tokens"] == pytest.approx(0.001 / 5000 * 1e6, rel=0.01)


def test_a_model_too_large_for_one_machine_is_sized_as_the_catalogue_lays_it_out(
    cli, real_catalogue
):
    words = "deepseek-ai/DeepSeek-V3 --gpu h100,h200 --concurrency 8 --tpot-sla-ms 80"
    one, spanning = cli(f"size {words} --format json").json["options"]
    assert [(o["hardware"], o["count"]) for o in (one, spanning)] == [("h200", 8), ("h100", 16)]
    assert cli("", *spanning["convert"][1:]).status == 0
    assert read_config("worker-1/config.yml")["tensor-parallel-size"] == 16


def test_size_reads_a_piped_source_once_for_all_kinds():
    command = [sys.executable, "-m", "vllm_tune", "size", "-", "--gpu", "l40s,h100"]
    launch = f"vllm serve {model_folder(llama())}"
    listed = subprocess.run(command, input=launch, capture_output=True, text=True, check=True)
    assert "l40s" in listed.stdout
