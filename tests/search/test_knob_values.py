"""The values that each knob offers, as docs/fitting.md promises them."""

from dataclasses import replace

import pytest
from families import FAMILIES, config_of
from subjects import evaluation
from support import GIB, HYBRID, MOE, llama

from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.hardware.processors import parse_cpu_option
from vllm_tune.search.knobs import KNOBS, LAYOUT, Freedom
from vllm_tune.search.layouts import layout_change, layouts
from vllm_tune.settings.ranks import Layout

XEON6, NODE = parse_cpu_option("xeon6"), parse_cpu_option("xeon6:32")
GPU_HOST = replace(parse_cpu_option("xeon6:12"), accelerators=parse_gpu_option("h100:4"))
BUDGET, SEQS, THRESHOLD = (
    "--max-num-batched-tokens",
    "--max-num-seqs",
    "--long-prefill-token-threshold",
)
GAP, NGRAM = {"itl_sla_ms": 50}, "--spec-method ngram --spec-tokens 2"


def offered(name, words, subject):
    (knob,) = (knob for knob in KNOBS if knob.name == name)
    values = [[s.value for s in c.settings] for c in knob.changes(evaluation(words, **subject))]
    return [each[0] if len(each) == 1 else tuple(each) for each in values]


def users(count, prompt=None, **more):
    return {"concurrency": count, "input_tokens": prompt, **more}


# fmt: off
OFFERS = [
    # Powers of two, nearest first, as far as the load's prompts can fill them.
    ("larger budget", f"{BUDGET} 1000", users(5, 1500), [1024, 2048, 4096, 8192]),
    ("larger budget", f"{BUDGET} 1024 -dp 3", users(6, 1500, on="h100:3"), [2048, 4096]),
    ("larger budget", f"{BUDGET} 4096", users(500), [8192, 16384]),
    ("larger budget", f"{BUDGET} 1024", users(None, 2048), [2048]),
    ("smaller budget", f"{BUDGET} 1025", users(50), [1024, 512, 256, 128]),
    ("smaller budget", "", users(3, 300), [512, 256, 128]),
    ("smaller budget", "", users(1, 32768), [4096, 2048, 1024]),
    # vLLM refuses a batch that was set above the budget, and a budget below one image.
    ("smaller budget", f"{BUDGET} 1024 {SEQS} 256", users(50), [512, 256, (128, 128)]),
    ("smaller budget", f"{BUDGET} 1024", users(50, model=FAMILIES["siglip"]), [512, 256]),
    ("smaller budget", "--no-enable-chunked-prefill", users(50), []),
    ("long prefills", "", users(9, 6000, **GAP), [4096, 2048, 1024]),
    ("long prefills", f"{BUDGET} 1024", users(9, 6000, **GAP), [512, 256]),
    ("long prefills", f"{THRESHOLD} 4096", users(9, 32768, **GAP), [2048, 1024]),
    ("long prefills", "", users(9, 6000), []),
    # Wider than the load, which is not a cap.
    ("wider batch", f"{SEQS} 4", users(31), [32, 16]),
    ("wider batch", f"{SEQS} 4", users(32), [64, 32]),
    ("wider batch", f"{SEQS} 64", users(32), []),
    ("wider batch", f"{SEQS} 64 {BUDGET} 256", users(300), [(512, 1024), 256]),
    ("wider batch", "", users(99_999), [4096, 2048]),
    ("wider batch", f"{SEQS} 32", {"target_qps": 0.1}, [128, 64]),
    ("wider batch", f"{SEQS} 4", users(100, target_qps=5.0), [256, 128]),
    ("narrower batch", "", users(24), [16, 12, 8, 6, 4, 3, 2, 1]),
    ("narrower batch", f"{SEQS} 7", {"target_qps": 0.01}, [6, 4, 3, 2, 1]),
    # 40 blocks of 64 tokens, beside the null block, hold five requests of 512.
    ("narrower batch", "--num-gpu-blocks-override 41", users(99, 512), [5, 4, 3, 2, 1]),
    ("leaner steps", "", {}, [(2048, 256)]),
    ("leaner steps", f"{SEQS} 9", {}, [(2048, 9)]),
    ("leaner steps", "", {"on": "l4"}, []),
    ("graphs", "--enforce-eager", {}, [None]),
    ("graphs", "--enforce-eager", {"on": NODE}, []),
    ("no graphs", "", {}, [True]),
    ("no graphs", "--enforce-eager", {}, []),
    # vLLM captures up to 512 tokens, and a drafted token counts.
    ("larger graphs", "", users(512), []),
    ("larger graphs", "", users(5000), [1024]),
    ("larger graphs", NGRAM, users(300), [1024]),
    ("larger graphs", NGRAM, users(1000), [1024, 2048]),
    ("larger graphs", "--cudagraph-capture-sizes 8", users(999), []),
    ("larger graphs", """-cc '{"max_cudagraph_capture_size": 8}'""", users(999), []),
    # While each has a core, beside the ranks and their engines.
    ("API servers", "", {}, [2, 4]),
    ("API servers", "-dp 3", {"on": "h100:3"}, [4, 8]),
    ("API servers", "-tp 3", {"on": GPU_HOST, "model": FAMILIES["dense"]}, [2, 4, 8]),
    ("API servers", "-tp 2 -dp 2", {"on": GPU_HOST}, [4]),
    ("API servers", "", {"on": replace(GPU_HOST, cpu_quota=5.5)}, [2]),
    ("API servers", "", {"on": XEON6}, [2, 4, 8, 16]),
    ("API servers", "--headless", {}, []),
    ("API servers", "--grpc", {}, []),
    ("API servers", "", {"env": {"VLLM_USE_RUST_FRONTEND": "1"}}, []),
    ("API servers", "", {"env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}}, []),
    ("stream interval", "--stream-interval 3", {}, [4]),
    ("stream interval", "--stream-interval 4", {}, []),
    ("stream interval", "--stream-interval 9", {}, []),
    ("dtype", "", {"on": NODE}, ["float32"]),
    ("dtype", "--dtype float16", {"on": NODE}, ["float32", "bfloat16"]),
    ("dtype", "--dtype float32", {"on": NODE}, []),
    ("dtype", "--kv-cache-dtype fp8", {"on": NODE}, []),
    *(("dtype", "", {"on": NODE, "model": m}, []) for m in (MOE, HYBRID, config_of("dense+int8"))),
    ("dtype", "", {}, []),
    ("narrower dtype", "--dtype float32", {}, ["bfloat16"]),
    ("narrower dtype", "--dtype float16", {}, []),
    ("reserved cores", "", {"on": NODE}, ["0", "2"]),
    ("reserved cores", "", {"on": parse_cpu_option("xeon6:2")}, ["0"]),
    ("reserved cores", "", {"on": NODE, "env": {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}}, ["1", "2"]),
    ("reserved cores", "", {"on": NODE, "env": {"VLLM_CPU_OMP_THREADS_BIND": "0-7"}}, []),
    ("fp8 cache", "--kv-cache-dtype fp8_e5m2", {}, []),
    ("fp8 cache", "", {"on": NODE}, []),
    ("larger cache", f"--kv-cache-memory-bytes {3 * GIB}", {}, [None, 12 * GIB, 6 * GIB]),
    ("larger cache", "--gpu-memory-utilization 0.3", {"on": NODE}, [0.8]),
]
# fmt: on


@pytest.mark.parametrize(("name", "words", "subject", "values"), OFFERS)
def test_a_knob_offers(name, words, subject, values):
    assert offered(name, words, subject) == values


@pytest.mark.parametrize(
    ("words", "subject", "lossy"),
    [
        ("--dtype float16", {"on": NODE}, ["--set dtype=bfloat16"]),
        ("--dtype float32", {"on": NODE}, []),
        (
            "--dtype float32",
            {"model": llama(torch_dtype="float16")},
            ["--set kv-cache-dtype=fp8", "--set dtype=bfloat16"],
        ),
    ],
)
def test_a_change_that_can_alter_the_output_is_marked(words, subject, lossy):
    changes = (change for knob in KNOBS for change in knob.changes(evaluation(words, **subject)))
    assert [change.options() for change in changes if change.is_lossy] == lossy


def test_convert_leaves_alone_what_needs_a_measurement_or_was_closed():
    def names(**freedom):
        return {knob.name for knob in Freedom(**freedom).knobs}

    advice = {"stream interval", "larger cache", "leaner steps", "no graphs"}
    assert {knob.name for knob in KNOBS} - names() == advice
    assert (names() - names(layout=False), names(speed=False)) == ({"layout"}, set())
    assert len(names() - names(scheduler=False)) == 5


@pytest.mark.parametrize(
    ("words", "subject", "expected"),
    [
        ("", {"on": "h100:8"}, []),
        ("-tp 4", {"on": "h100:8"}, [(1, 1, 4), (2, 1, 2)]),
        ("", users(99, on="h100:12"), [(1, 1, 12), (2, 1, 6), (4, 1, 3), (8, 1, 1)]),
        ("", users(3, on="h100:8"), [(1, 1, 3), (2, 1, 3), (4, 1, 2), (8, 1, 1)]),
        ("-pp 2", users(9, on="h100:4"), [(1, 1, 4), (1, 2, 2), (2, 1, 2), (2, 2, 1), (4, 1, 1)]),
        # With and without expert parallelism.
        ("", users(9, on="h100:2", model=MOE), [(1, 1, 2)] * 2 + [(2, 1, 1)] * 2),
        # A host is filled, with up to four replicas a node or quota, of 16 cores or more.
        ("", {"on": XEON6}, [(1, 1, 6), (1, 1, 12), (2, 1, 3)]),
        ("", {"on": parse_cpu_option("xeon4:47")}, [(1, 1, 2)]),
        ("", {"on": parse_cpu_option("graviton4")}, [(1, 1, 2), (1, 1, 3), (1, 1, 4)]),
        ("", {"on": replace(XEON6, cpu_quota=48.0)}, [(1, 1, 2), (1, 1, 3)]),
    ],
)
def test_the_layouts_that_are_tried(words, subject, expected):
    source = evaluation(words, **subject)
    tried = (source.launch.apply(change.settings) for change in LAYOUT.changes(source))
    assert sorted(map(Layout.of, tried)) == expected


@pytest.mark.parametrize(
    ("on", "reason"),
    [("h100", "on 1 GPU"), ("h100:4", "on 4 GPUs"), (XEON6, "on 6 NUMA nodes")],
)
def test_a_layout_says_what_it_was_chosen_for(on, reason):
    assert layout_change(evaluation("-tp 8", on), Layout()).reason.endswith(reason)


def test_one_rank_has_no_experts_to_spread():
    found = [layout for layout, _ in layouts(evaluation("", "h100:2", MOE), 2)]
    assert sorted(found) == [(1, 1, 1), (1, 1, 2), (1, 1, 2), (1, 2, 1), (2, 1, 1), (2, 1, 1)]


def test_a_cpus_all_reduce_takes_only_some_sizes_and_a_gpus_takes_any():
    def sizes(on):
        model = llama(hidden=3072, mlp=6144, heads=24, kv_heads=24)
        return sorted({layout.tp for layout, _ in layouts(evaluation("", on, model), 6)})

    assert (sizes(XEON6), sizes("h100:6")) == ([1, 2, 3, 4], [1, 2, 3, 4, 6])
