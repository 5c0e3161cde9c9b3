"""A mixture of experts on a CPU, where vLLM dies under data or expert parallelism."""

import shlex
from pathlib import Path

import pytest
from support import GIB, MOE, host_file, model_folder, read_config, rendering, sourced, write

from vllm_tune.units import parse_ids

BIND, NODES = "VLLM_CPU_OMP_THREADS_BIND", "CPU_VISIBLE_MEMORY_NODES"
CORES = 32


@pytest.fixture
def convert(cli):
    def run(options="", words="", **machine):
        write("r.json", rendering(words, "xeon6", env={}))
        host = host_file(cores=CORES, **machine)
        return cli(
            f"convert r.json --host-file {host} --model-config {model_folder(MOE)} {options}"
        )

    return run


def servers():
    folders = [Path(), *sorted(Path().glob("server-*"))]
    return [(read_config(f / "config.yml"), sourced(f / "env.sh")) for f in folders]


@pytest.mark.parametrize("load", ["", "--concurrency 96", "--target-qps 3"])
@pytest.mark.parametrize("words", ["", "-dp 2 --enable-expert-parallel", "-tp 4 -ep"])
def test_independent_servers_fill_the_host(convert, cli, load, words):
    assert "independent servers share the host" in convert(load, words).err
    found = servers()
    ranks = [
        (parse_ids(cores), int(node))
        for _, env in found
        for cores, node in zip(env[BIND].split("|"), env[NODES].split(","), strict=True)
    ]
    assert sorted(node for _, node in ranks) == list(range(6))
    assert all({core // CORES for core in cores} == {node} for cores, node in ranks)
    assert [config.get("port", 8000) for config, _ in found] == [*range(8000, 8000 + len(found))]
    for config, _ in found:
        assert "data-parallel-size" not in config
        assert not (config.get("enable-expert-parallel") and config["tensor-parallel-size"] > 1)
    assert "no findings" in cli("check . --host-file host.json --model-config model").out


def test_only_one_group_of_two_crosses_the_sockets(convert):
    convert("--concurrency 96 --set tp=2 --set port=9000")
    found = [(config["port"], env[NODES]) for config, env in servers()]
    assert found == [(9000, "0,1"), (9001, "3,4"), (9002, "2,5")]


def test_together_they_stay_under_a_memory_limit(convert):
    limit = 200 * GIB
    convert("--concurrency 96", files={"sys/fs/cgroup/memory.max": str(limit)})
    found = servers()
    taken = [c["gpu-memory-utilization"] * 128 * GIB * len(e[NODES].split(",")) for c, e in found]
    assert len(found) > 1
    assert limit / 2 < sum(taken) < limit


@pytest.mark.parametrize(
    "options",
    [
        "--concurrency 1",
        "--emit compose",
        "--config-out config.yml",
        "--no-auto-fit-parallelism",
        "--set uds=/run/vllm.sock",
        f"--env {NODES}=3,4,5",
    ],
)
def test_one_server_is_written_where_several_would_not_do(convert, options):
    assert convert(options).status == 0
    assert len(servers()) == 1


def test_servers_that_are_no_longer_needed_go(convert):
    convert(), convert("--concurrency 1")
    assert not [*Path().glob("server-*"), *Path().glob("README.md")]


def test_a_manifest_divides_the_host_itself(convert, cli):
    convert()
    defaults = {"source": "r.json", "host-file": "host.json", "model-config": "model"}
    write("m.json", {"defaults": defaults, "deployments": [{"output": "a"}, {"output": "b"}]})
    assert cli("convert --manifest m.json").status == 0
    assert not list(Path().glob("[ab]/server-*"))


@pytest.mark.parametrize("pinned", ["--set dp=2", "--set tp=2 --set enable-expert-parallel=true"])
def test_a_layout_that_would_die_is_refused(convert, pinned):
    result = convert(f"{pinned} --format json")
    assert (result.status, result.json["error"]["code"]) == (3, "cpu-expert-layout")


def test_size_counts_machines_and_its_command_meets_the_load(cli):
    load = "--cpu xeon6 --target-qps 30 --input-tokens 256 --output-tokens 128"
    (offer,) = cli(f"size ./{model_folder(MOE)} {load} --format json").json["options"]
    assert 1 < offer["count"] < offer["servers"]
    written = cli(f"{shlex.join(offer['convert'][1:])} --format json").json["processes"]
    assert len(written) * offer["count"] >= offer["servers"]
    assert all(process["performance"]["sustained"] for process in written)


@pytest.mark.parametrize("given", ["--gpu l4 --replicas 2", "--cpu xeon6"])
def test_the_replicas_that_a_refusal_advises_are_for_the_whole_load(cli, given):
    command = f"convert ./{model_folder(MOE)} {given} --target-qps 100"
    advice = cli(command).err.splitlines()[-1].partition(" is predicted")[0]
    assert "--replicas" in advice
    assert cli(f"{command} {advice}").status == 0
