from pathlib import Path

import pytest
from support import (
    GIB,
    LLAMA_70B,
    host_file,
    llama,
    model_folder,
    pod,
    read_config,
    rendering,
    sourced,
    write,
)

BIND, FRACTION = "VLLM_CPU_OMP_THREADS_BIND", "gpu-memory-utilization"


@pytest.fixture
def convert(cli):
    def run(options="", shape=None, words="-tp 2", env=None, **machine):
        name = f"host{len(list(Path().glob('*.root')))}.json"
        model = f"--model-config {model_folder(shape or llama(), name + '.model')}" * (shape != {})
        write("r.json", rendering(words, "xeon6", env=env or {}))
        return cli(f"convert r.json --host-file {host_file(name, **machine)} {model} {options}")

    return run


def layout():
    return tuple(
        read_config().get(f"{kind}-parallel-size", 1) for kind in ("tensor", "pipeline", "data")
    )


@pytest.mark.parametrize(
    ("options", "shape", "machine", "expected"),
    [
        ("--concurrency 48", None, {}, (2, 1, 3)),
        ("--concurrency 1", None, {}, (4, 1, 1)),
        ("", llama(4, 576, 1536, 9, 3), {"nodes": 2}, (1, 1, 2)),
        ("", LLAMA_70B, {"gib": 40}, (2, 3, 1)),
        ("", {}, {"nodes": 1}, (1, 1, 1)),
        ("--set tp=1", None, {"nodes": 2}, (1, 1, 2)),
    ],
)
def test_layout(convert, options, shape, machine, expected):
    assert convert(options, shape, **machine).status == 0
    assert layout() == expected


def test_the_recipes_layout_can_be_kept_or_refused(convert):
    assert convert("--no-auto-fit-parallelism").status == 0
    assert layout() == (2, 1, 1)
    assert convert("--no-auto-fit-parallelism", nodes=1).status == 3


def test_all_ranks_together_stay_under_the_limit(convert):
    convert(nodes=4, files=pod(64))
    assert 40 * GIB < layout()[0] * layout()[2] * read_config()[FRACTION] * 64 * GIB < 62 * GIB


def test_a_nested_limit_is_met_with_a_fraction_of_the_node(convert):
    convert(
        nodes=1,
        files={"proc/self/cgroup": "0::/job", "sys/fs/cgroup/job/memory.max": str(48 * GIB)},
    )
    assert 30 < read_config()[FRACTION] * 128 < 46


def test_the_fraction_ignores_small_changes_and_follows_large_ones(convert):
    fractions = []
    for free in (0.99, 0.9, 0.5):
        convert(nodes=1, free=free)
        fractions.append(read_config()[FRACTION])
    assert fractions[0] == fractions[1] > 0.5 > fractions[2]


def test_weights_that_cannot_fit_exit_3_with_the_figures(convert):
    result = convert(nodes=1, gib=8)
    assert (result.status, "14.99 GiB for weights" in result.err) == (3, True)


def test_a_fixed_cache_that_does_not_fit_gives_way(convert):
    convert(nodes=1, gib=48, env={"VLLM_CPU_KVCACHE_SPACE": 40})
    assert "VLLM_CPU_KVCACHE_SPACE" not in sourced()


@pytest.mark.parametrize(
    ("options", "machine", "expected"),
    [
        ("", {"nodes": 2}, {BIND: None}),
        ("", {"nodes": 2, "cpuless": (2, 3)}, {BIND: None}),
        ("", {"nodes": 2, "cpuless": (1,)}, {BIND: "0-6|8-14"}),
        ("--set dp=2 --vllm-version 0.32.0", {"nodes": 2}, {BIND: "0-6|8-14"}),
        ("--set dp=2", {"nodes": 2}, {BIND: None}),
        ("", {"files": pod(cpus=12)}, {BIND: "nobind", "OMP_NUM_THREADS": "11"}),
        ("", {"nodes": 1, "cores": 2}, {BIND: None, "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}),
        ("", {"nodes": 1, "files": {"sys/devices/cpu_atom/cpus": "6-7,14-15"}}, {BIND: "0-5"}),
    ],
)
def test_threads(convert, options, machine, expected):
    assert convert(options, **machine).status == 0
    assert {name: sourced().get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("options", "shape", "machine", "dtype"),
    [
        ("--concurrency 32", None, {"flags": "avx2"}, "float32"),
        ("--concurrency 32", None, {}, None),
        ("--concurrency 32", None, {"flags": "avx2", "gib": 32}, None),
        # Measured on two cores: it costs a lone user of a 1B or 3B model a fifth.
        ("", llama(16, 2048, 8192), {"flags": "avx2", "cores": 2}, None),
        ("", llama(28, 3072, 8192, 24), {"flags": "avx2", "cores": 2}, None),
        (
            "",
            llama(30, 576, 1536, 9, 3, vocab_size=49152),
            {"flags": "avx2", "cores": 2},
            "float32",
        ),
        ("--concurrency 1 --input-tokens 8 --output-tokens 64", None, {"flags": "avx2"}, None),
        (
            "--concurrency 1 --input-tokens 256 --output-tokens 64",
            None,
            {"flags": "avx2"},
            "float32",
        ),
        (
            "--concurrency 32",
            llama(quantization_config={"quant_method": "awq", "bits": 4}),
            {"flags": "avx2 avx512f avx512bw avx512vl avx512dq"},
            None,
        ),
        ("--concurrency 32 --set dtype=bfloat16", None, {"flags": "avx2"}, "bfloat16"),
    ],
)
def test_float32_only_where_it_wins_and_fits(convert, options, shape, machine, dtype):
    convert(options, shape, nodes=1, **machine)
    assert read_config().get("dtype") == dtype


def test_with_no_load_a_gain_for_one_load_is_offered_and_not_taken(convert):
    result = convert("--set tensor-parallel-size=1", nodes=1, flags="avx2")
    assert "dtype" not in read_config()
    assert "--concurrency 32, at a cost to other loads: --set dtype=float32" in result.err


def test_libraries_are_preloaded_where_found_and_never_twice(convert):
    convert(nodes=1)
    library = Path(write("venv/lib/libiomp5.so", "")).absolute()
    assert str(library) not in Path("env.sh").read_text()
    once = sourced(VIRTUAL_ENV=str(library.parent.parent))["LD_PRELOAD"]
    assert str(library) in once
    assert sourced(VIRTUAL_ENV=str(library.parent.parent), LD_PRELOAD=once)["LD_PRELOAD"] == once


def test_a_stated_concurrency_is_not_a_cap(convert):
    convert("--concurrency 20", nodes=1)
    assert "max-num-seqs" not in read_config()
    convert("--concurrency 20", words="--max-num-seqs 4", nodes=1, cores=32)
    assert read_config()["max-num-seqs"] > 20
    convert("--concurrency 20 --no-tune-scheduler", words="--max-num-seqs 4", nodes=1)
    assert read_config()["max-num-seqs"] == 4


def test_a_pipeline_is_not_left_eager_where_that_kills_it(convert):
    convert("--vllm-version 0.32.0", LLAMA_70B, "--enforce-eager", gib=40)
    assert layout()[1] > 1
    assert "enforce-eager" not in read_config()


def test_absurd_sizes_are_refused_at_once(convert):
    assert convert("--set data-parallel-size=100000000").status == 1
