"""What can be wrong with a server whatever its limit is."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_tune.engine.cpu_placement import place
from vllm_tune.engine.defaults import EAGER
from vllm_tune.measure.doctor.metrics import Observation
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.launch import Change
from vllm_tune.settings.ranks import BIND, bound_cpus

POOR_ACCEPTANCE = 0.3
# Slower than predicted by this factor, beyond the prediction's own error.
FAR_SLOWER = 1.5
# Uneven by this factor, and by this many standard deviations of an even random split.
UNEVEN, BEYOND_CHANCE = 1.5, 3
MOST_OF_THE_WINDOW = 0.75
GPU_CAUSES = (
    "eager mode (the log shows no graph capture); power or thermal throttling (nvidia-smi -q -d "
    "PERFORMANCE); another process on the GPU; an engine short of CPU, or on the other socket"
)
CPU_CAUSES = (
    "eager mode; throttling by a CPU quota (nr_throttled in cpu.stat) or other work on its cores; "
    "remote memory (numastat -p); threads on both hyper-threads of a core"
)


class Figure(NamedTuple):
    # Means, under the observed load.
    observed: float | None
    predicted: float | None


def compare(seen: Observation, loaded: Evaluation) -> dict[str, Figure] | None:
    if not (predicted := loaded.performance):
        return None
    copies = seen.copies(loaded.effective.layout.dp)
    return {
        "ttft_ms": Figure(seen.ttft_s and 1e3 * seen.ttft_s, predicted.ttft_ms.mean),
        "tpot_ms": Figure(seen.tpot_s and 1e3 * seen.tpot_s, predicted.tpot_ms.mean),
        "output_tokens_per_s": Figure(
            seen.output_tokens_per_s, predicted.output_tokens_per_s * copies
        ),
    }


def symptoms(seen: Observation, loaded: Evaluation) -> Iterator[Finding]:
    yield from _slowness(seen, loaded)
    yield from _imbalance(seen)
    if seen.accepted_per_draft is not None and seen.accepted_per_draft < POOR_ACCEPTANCE:
        message = (
            f"a draft gains only {seen.accepted_per_draft:.2f} tokens, which does not repay it"
        )
        change = Change.of({"speculative-config": None})
        fix = f"Use {change.options()}"
        yield Finding(
            "drafts-rejected", "warning", "speculative-config", message, fix, change=change
        )


def _slowness(seen: Observation, loaded: Evaluation) -> Iterator[Finding]:
    if not (seen.tpot_s and seen.input_tokens and seen.most_running):
        return
    # What the hardware allows: the prediction for the config itself includes the config's faults.
    causes = dict(_evident_causes(loaded))
    mended = replace(loaded, launch=loaded.launch.without(causes))
    if not (best := mended.performance) or not best.tpot_ms.mean:
        return
    slowdown = 1e3 * seen.tpot_s / best.tpot_ms.mean
    if slowdown < FAR_SLOWER * (1 + best.error.tpot):
        return
    message = (
        f"a token takes {1e3 * seen.tpot_s:,.0f} ms, {slowdown:.1f} times the "
        f"{best.tpot_ms.mean:,.0f} ms predicted for this hardware and load"
    )
    usual = CPU_CAUSES if loaded.scenario.cpu_host else GPU_CAUSES
    fix = f"Likely: {'; '.join(causes.values())}." if causes else f"Look for: {usual}."
    yield Finding("slower-than-hardware", "warning", next(iter(causes), None), message, fix)


def _evident_causes(server: Evaluation) -> Iterator[tuple[str, str]]:
    """Each with the setting that is behind it."""
    launch, scenario = server.launch, server.scenario
    if launch.switch(EAGER):
        yield EAGER, f"eager mode, which --unset {EAGER} ends"
    if not (host := scenario.cpu_host):
        return
    if any(finding.code == "threads-exceed-quota" for finding in server.start_findings):
        yield (
            "OMP_NUM_THREADS",
            f"throttling, since it has more threads than its quota of {host.cpu_quota:g}",
        )
    if not all(rank.is_local for rank in place(launch, host, scenario.version)):
        yield (
            "CPU_VISIBLE_MEMORY_NODES",
            "remote memory, since a rank's node is not that of its cores",
        )
    cpus = set() if server.errors else {cpu for rank in bound_cpus(launch) or () for cpu in rank}
    if any(len(cpus.intersection(core)) > 1 for core in host.smt_siblings):
        yield BIND, f"hyper-threads, since {BIND} names two of one core"


def _imbalance(seen: Observation) -> Iterator[Finding]:
    # A replica that was seen for less time has finished fewer requests.
    loads = [
        load
        for load in seen.loads
        if (load.seconds or 0) >= MOST_OF_THE_WINDOW * (seen.seconds or 0)
    ]
    if len(loads) < 2:
        return
    for counted, unit in (("in_flight", "requests in flight"), ("requests", "requests finished")):
        (least, idlest), *_, (most, busiest) = sorted(
            (getattr(load, counted), load.name) for load in loads
        )
        if most > UNEVEN * least and most - least > BEYOND_CHANCE * math.sqrt(most + least):
            message = f"{busiest} has {most:,.0f} {unit}, and {idlest} only {least:,.0f}"
            fix = (
                "Balance by request, not by connection, and look for session affinity. "
                "If both get as many requests, one is slower: examine each alone."
            )
            yield Finding("replica-imbalance", "warning", None, message, fix)
            return
