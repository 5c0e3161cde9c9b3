import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    MULTI_NODE,
    PREFILL_DECODE,
    llama,
    model_folder,
    read_config,
    rendering,
    serve,
    write,
)

STORE = {
    "deploy_type": "kv_store_lb",
    "instances": 2,
    "env": {"MOONCAKE_CONFIG_PATH": "$MOONCAKE_CONFIG_PATH"},
    "vllm_argv": serve("-tp 2 --nnodes 2 --master-addr $VLLM_INSTANCE_1"),
    "vllm_worker_argvs": [serve("-tp 2 --nnodes 2 -r 1 --master-addr $VLLM_INSTANCE_1")],
    "master": {"command": "# a comment\nmooncake_master \\\n -rpc_port=50051"},
    "mooncake_config": {"master_server_address": "$MASTER:50051"},
}


@pytest.fixture
def launch(monkeypatch):
    """Run a script with a `vllm` that prints its arguments and its Mooncake config."""
    fake = Path(write("bin/vllm", '#!/bin/sh\necho "$@"\ncat "${MOONCAKE_CONFIG_PATH:-/dev/null}"'))
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", str(fake.parent.absolute()), prepend=":")

    def run(*command, **env):
        for variable in env.items():
            monkeypatch.setenv(*variable)
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_an_unfilled_placeholder_is_read_at_launch_or_named(cli, launch):
    cli("convert", write("r.json", MULTI_NODE))
    assert "master-addr" not in read_config("worker-1/config.yml")
    assert "IFACE_NAME" in launch("worker-1/serve.sh").stderr
    assert "HEAD_IP" in launch("worker-1/serve.sh", IFACE_NAME="lo").stderr
    assert launch("worker-1/serve.sh", HEAD_IP="a b").stdout.endswith("--master-addr a b\n")


def test_var_fills_a_placeholder_with_its_type(cli):
    cli("convert --var DECODE_DP_RPC_PORT=99", write("r.json", PREFILL_DECODE))
    assert read_config("decode/config.yml")["data-parallel-rpc-port"] == 99


def test_the_later_nodes_of_a_role_are_derived(cli):
    cli("convert", write("r.json", PREFILL_DECODE))
    follower, replica = (
        read_config(f"{role}-worker-1/config.yml") for role in ("prefill", "decode")
    )
    assert (follower["node-rank"], follower["headless"]) == (1, True)
    assert (replica["data-parallel-start-rank"], "headless" in replica) == (8, False)
    assert "DECODE_NODE_2" in Path("decode-worker-1/env.sh").read_text()
    readme = Path("README.md").read_text()
    assert readme.index("prefill/") < readme.index("decode/") < readme.index("router/")


def test_zero_nodes_means_that_both_roles_share_a_machine(cli):
    role = {"nodes": 0, "argv": serve("-tp 2"), "env": {"CUDA_VISIBLE_DEVICES": "0,1"}}
    cli("convert", write("r.json", {**PREFILL_DECODE, "prefill": role, "decode": role}))
    assert "half of its GPUs" in Path("README.md").read_text()
    assert not list(Path().glob("*worker*"))


def test_each_store_instance_has_its_own_address_and_a_filled_config(cli, launch):
    cli("convert", write("r.json", STORE))
    output = launch("instance-2-worker-1/serve.sh", VLLM_INSTANCE_2="two", MASTER="m").stdout
    arguments, _, config = output.partition("\n")
    assert arguments.endswith("--master-addr two")
    assert json.loads(config) == {"master_server_address": "m:50051"}
    assert cli("convert r.json --var MASTER=n").status == 0


def test_a_process_that_the_recipe_lost_is_removed(cli):
    cli("convert", write("r.json", MULTI_NODE))
    cli("convert", write("r.json", PREFILL_DECODE))
    assert not Path("worker-1/config.yml").exists()


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_scripts_are_clean_under_shellcheck(cli):
    odd = rendering("--api-key k", env={"A": 'it\'s `x` $(y) \\ "z"', "B": "~/$C", "D": "{'a': 1}"})
    for name, recipe in {"a": STORE, "b": PREFILL_DECODE, "c": odd}.items():
        cli(f"convert -o {name}", write("r.json", recipe))
    cli("convert smollm2-cpu --detect-hardware -o d")
    subprocess.run(["shellcheck", *Path().rglob("*.sh")], check=True)


def test_serve_becomes_vllm_and_finds_the_files_that_the_recipe_names(launch):
    write("r/recipe.json", rendering("--chat-template t.jinja"))
    command = (sys.executable, "-m", "vllm_tune", "serve", "r/recipe.json", "-o", "out")
    missing = launch(*command)
    assert (missing.returncode, "hf download org/Model t.jinja" in missing.stderr) == (1, True)
    write("r/t.jinja", "")
    assert launch(*command).stdout == f"serve --config {Path('out/config.yml').absolute()}\n"
    assert read_config("out/config.yml")["chat-template"] == str(Path("r/t.jinja").absolute())


def test_an_edited_file_of_a_lost_process_is_kept(cli):
    cli("convert", write("r.json", MULTI_NODE))
    edited = Path("worker-1/config.yml").read_text() + "seed: 1\n"
    write("worker-1/config.yml", edited)
    assert cli("convert", write("r.json", PREFILL_DECODE)).status == 0
    assert Path("worker-1/config.yml").read_text() == edited


def test_each_role_is_predicted_for_its_own_part_of_a_request(cli):
    roles = {role: {"nodes": 0, "argv": serve("")} for role in ("prefill", "decode")}
    recipe = write("r.json", PREFILL_DECODE | roles)
    load = "--gpu h100 --input-tokens 8000 --output-tokens 200 --concurrency 8 --format json"

    def speed(source, *words):
        result = cli(f"explain {load} --model-config", model_folder(llama()), source, *words)
        return json.loads(result.out)["performance"]

    prefill, decode = (speed(recipe, "--process", role) for role in roles)
    assert prefill["output_tokens"] == 1
    assert decode["itl_ms"]["p99"] < speed(write("one.json", rendering()))["itl_ms"]["p99"] / 5
    assert "as a decode server" in decode["caveats"][0]
