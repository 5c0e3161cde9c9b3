"""Against vLLM 0.36's own engine code, as scripts/compare-with-vllm recorded its answers."""

import json
from pathlib import Path

import judged

ROWS = list(map(json.loads, Path(__file__).with_name("judged.jsonl").read_text().splitlines()))


def test_no_verdict_differs_and_only_one_figure():
    found = ((row["case"], judged.differences(row["case"], row["answer"])) for row in ROWS)
    # We count a vision tower on every pipeline stage, and this class keeps it on the first.
    known = [("block-sparse", {"weights": 1.154})]
    assert [(case["model"], wrong) for case, wrong in found if wrong] == known


def test_the_sample_has_both_verdicts_and_few_unknowns():
    verdicts = [judged.evaluation_of(row["case"]).fits for row in ROWS]
    assert min(verdicts.count(True), verdicts.count(False)) > len(ROWS) / 5
    assert verdicts.count(None) < len(ROWS) / 20


def test_vllm_puts_each_ranks_memory_beside_the_cores_that_we_bind():
    bound = [row for row in ROWS if "VLLM_CPU_OMP_THREADS_BIND" in row["case"]["env"]]
    accepted = [row for row in bound if "nodes" in row["answer"]]
    assert len(accepted) > 5
    for row in accepted:
        host = judged.host_of(row["case"]["target"])
        lists = row["case"]["env"]["VLLM_CPU_OMP_THREADS_BIND"].split("|")
        firsts = (int(cpus.partition("-")[0]) for cpus in lists)
        own = [next(node.id for node in host.numa_nodes if cpu in node.cpus) for cpu in firsts]
        assert row["answer"]["nodes"] == own
