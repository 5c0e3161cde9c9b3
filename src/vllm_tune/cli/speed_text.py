"""A prediction of speed in words and rows, for the terminal and the HTML page alike."""

from vllm_tune.commands.explain import Explanation
from vllm_tune.engine.speed.curve import LoadPoint
from vllm_tune.engine.speed.performance import Limit, Performance
from vllm_tune.units import figure

LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "Token gap"}
LATENCY_HEADING = ("ms", "mean", "p50", "p99", "error", "objective")
LIMITS = {
    Limit.CACHE: "the KV cache, which holds too few requests",
    Limit.BATCH: "max-num-seqs, which lets too few requests run",
    Limit.BUDGET: "the token budget, which lets prompts in too slowly",
    Limit.FRONT_END: "the API server, which cannot stream any faster",
    Limit.BANDWIDTH: "memory bandwidth",
    Limit.COMPUTE: "arithmetic",
    Limit.LINKS: "the links between ranks",
    Limit.OVERHEAD: "the fixed time of each step",
}
BAND = "Nine in ten runs that were left out of the fit came within the stated error."


def load_line(report: Explanation, found: Performance) -> str:
    stated = report.stated_workload
    rate = f"{stated.target_qps:,g} requests/s" if stated.target_qps else ""
    users = f"{stated.concurrency:,} user(s)" if stated.concurrency else ""
    run = f"{stated.requests:,} requests in all" if stated.requests else ""
    load = ", ".join(filter(None, (rate, users, run))) or "1 user"
    reply = f" and {found.output_tokens:,} out" if found.output_tokens > 1 else ""
    return f"{load}, {found.input_tokens:,} tokens in{reply}"


def throughput_line(found: Performance) -> str:
    tokens = f"{figure(found.output_tokens_per_s)} output tokens/s and "
    band = f", give or take {found.error.output_tokens_per_s:.0%}"
    return (
        f"{tokens if found.output_tokens > 1 else ''}{figure(found.requests_per_s)} requests/s"
        f"{'' if found.sustained else band}; "
        f"{figure(found.running)} running and {figure(round(found.waiting, 1))} waiting."
    )


def limit_line(found: Performance) -> str:
    preempted = found.preemptions_per_request
    more = f", with {figure(preempted)} preemptions a request" if preempted else ""
    return f"The limit is {LIMITS[found.limit]}{more}."


def shown_latencies(found: Performance) -> list[str]:
    """A request that ends with its prompt has only the one."""
    return list(LATENCIES) if found.output_tokens > 1 else ["ttft"]


def latency_rows(found: Performance) -> list[tuple[str, ...]]:
    rows = []
    for name in shown_latencies(found):
        verdict = ""
        if objective := found.objectives.get(name):
            verdict = f"{objective:,g}: {'missed' if name in found.missed else 'met'}"
        error = f"{getattr(found.error, name):.0%}"
        rows.append((LATENCIES[name], *map(figure, found.latency(name)), error, verdict))
    return rows


def step_shares(found: Performance) -> list[tuple[str, float]]:
    shares = found.step_shares.items()
    return [(name.replace("_", " "), share) for name, share in shares if share >= 0.005]


def load_name(point: LoadPoint) -> str:
    return "requests/s" if point.target_qps else "users"
