"""The part of a CPU host that a deployment gets, and the plan for that part."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from vllm_tune.deploy.plan import Plan, Process
from vllm_tune.engine.cpu_backend import front_end_bytes, step_bytes
from vllm_tune.engine.estimate import Estimate
from vllm_tune.errors import CannotRunError, UsageError
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.search.cpu_memory import LARGEST_FRACTION
from vllm_tune.search.cpu_threads import worker_nodes
from vllm_tune.search.host_share import rank_cpus, with_siblings
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import DP, PP, TP, local_ranks
from vllm_tune.units import GIB, MIB, ceil_div, round_up

Build = Callable[[Host | None], Plan]
# What servers may take of a machine's memory. The rest is the system's.
MEMORY_SHARE = 0.85
# A core reads about 10 GiB a second, so these pass over the weights 40 times a second.
CORES_PER_GIB, FEWEST_CORES = 4, 4
# The cache that a server gets when no workload is stated.
TYPICAL_REQUESTS, TYPICAL_REQUEST_TOKENS = 32, 4096
# For requests above the mean, and for cached prefixes.
CACHE_HEADROOM = 1.5
FRONT_END_GIB, GPU_WORKER_GIB = 8, 6


def plan_inside(kinds: Collection[str], host: Host, build: Build) -> Plan:
    """vLLM applies its fraction to a limit that it can see, so the plan must know of it."""
    plan = build(replace(host, memory_limit_is_nested="systemd" in kinds))
    if not plan.processes[0].evaluation.scenario.cpu_host:
        return plan
    if "systemd" in kinds and len(set(kinds)) > 1:
        raise UsageError(
            "on a CPU, containers and systemd need different memory fractions",
            "Emit systemd into a folder of its own.",
        )
    if "kubernetes" not in kinds:
        return plan
    return _plan_pod(replace(host, memory_limit_is_nested=False), plan, build)


def _plan_pod(host: Host, whole: Plan, build: Build) -> Plan:
    """The smallest pod that does the job. A limit in the host file is kept as it is."""
    estimate = whole.processes[0].evaluation.estimate
    if estimate and whole.is_single and not (host.cpu_quota or is_confined(host)):
        for part in _parts(host, whole, estimate):
            with contextlib.suppress(CannotRunError):
                plan = _with_memory_limit(part, build)
                if _does_the_job(plan, whole):
                    return plan
    return _with_memory_limit(host, build)


def _parts(host: Host, whole: Plan, estimate: Estimate) -> Iterator[Host]:
    """Smallest first. The last leaves out only the nodes on which the whole plan has no thread."""
    busy = set(itertools.chain(*rank_cpus(whole.processes[0].evaluation)))
    nodes = [node for node in worker_nodes(host) if busy.intersection(node.cpus)]
    used = [core for node in nodes for core in host.cores_of(node)]
    weights = estimate.budget.weights_bytes * estimate.effective.layout.replica_ranks
    cores = max(math.ceil(CORES_PER_GIB * weights / GIB), FEWEST_CORES)
    while cores < len(used):
        yield _slice(host, cores, fewest_nodes(whole))
        cores *= 2
    if 0 < len(used) < len(host.allowed_cores):
        yield _confined(host, nodes, used)


def _does_the_job(plan: Plan, whole: Plan) -> bool:
    part, full = (each.processes[0].evaluation for each in (plan, whole))
    is_too_slow = part.performance is not None and part.performance.meets_objectives is False
    return part.effective.max_model_len >= full.effective.max_model_len and not is_too_slow


def _slice(host: Host, cores: int, least_nodes: int) -> Host:
    """Some cores of one node, or whole nodes: a rank must not straddle two."""
    nodes = worker_nodes(host)
    node_cores = len(host.cores_of(nodes[0]))
    nodes = nodes[: max(round(cores / node_cores), least_nodes)]
    each = max(cores // len(nodes), FEWEST_CORES) if cores < node_cores else None
    return _confined(host, nodes, (core for node in nodes for core in host.cores_of(node)[:each]))


def _confined(host: Host, nodes: Iterable[NumaNode], cores: Iterable[int]) -> Host:
    return replace(
        host,
        allowed_cpus=with_siblings(host, cores),
        allowed_nodes=tuple(sorted(node.id for node in nodes)),
    )


def _with_memory_limit(host: Host, build: Build) -> Plan:
    if host.memory_limit_bytes:
        return build(host)
    most = int(MEMORY_SHARE * sum(node.memory_bytes for node in host.usable_nodes)) // MIB * MIB
    roomy = build(replace(host, memory_limit_bytes=most))
    needs = [needed_bytes(process) or most for process in roomy.processes]
    if max(needs) < most:
        with contextlib.suppress(CannotRunError):
            snug = build(replace(host, memory_limit_bytes=max(needs)))
            if _does_the_job(snug, roomy):
                return snug
    return roomy


def needed_bytes(process: Process) -> int | None:
    """The memory for a CPU server's weights and its workload's cache; None if it is unknown."""
    estimate, workload = process.evaluation.estimate, process.evaluation.scenario.workload
    if not estimate:
        return None
    cache, context = estimate.cache, estimate.effective.max_model_len
    requests = ceil_div(workload.in_flight or TYPICAL_REQUESTS, estimate.effective.layout.dp)
    length = min(workload.request_tokens or TYPICAL_REQUEST_TOKENS, context)
    blocks = max(
        CACHE_HEADROOM * requests * cache.request_blocks(length), cache.request_blocks(context)
    )
    # vLLM counts the checkpoint's page cache against a limit that it can see.
    page_cache = round_up(
        estimate.budget.weights_bytes * estimate.effective.layout.replica_ranks, GIB
    )
    return _server_bytes(process, estimate, local_ranks(process.launch), blocks) + page_cache


def least_bytes(process: Process) -> int | None:
    """The memory for one copy of the model and one typical request."""
    if not (estimate := process.evaluation.estimate):
        return None
    blocks = estimate.cache.request_blocks(
        min(TYPICAL_REQUEST_TOKENS, estimate.effective.max_model_len)
    )
    return _server_bytes(process, estimate, estimate.effective.layout.replica_ranks, blocks)


def _server_bytes(process: Process, estimate: Estimate, ranks: int, blocks: float) -> int:
    budget, effective = estimate.budget, estimate.effective
    cache_bytes = effective.cache_bytes or blocks * estimate.cache.block_bytes
    rank = budget.weights_bytes + budget.runtime_bytes + 2 * budget.uncertainty_bytes + cache_bytes
    steps = ranks * step_bytes(process.evaluation.scenario.model, effective)
    beside = front_end_bytes(process.launch, effective) + steps
    return round_up(math.ceil(ranks * rank / LARGEST_FRACTION + beside), GIB)


def fewest_nodes(plan: Plan) -> int:
    """A layout that the user chose needs a node for each rank."""
    launch = plan.processes[0].launch
    return math.prod(launch.number(key, 1) for key in (TP, PP, DP) if launch.is_pinned(key))


def cores_beside_gpus(launch: Launch) -> int:
    """vLLM's docs ask for two, and one more for each GPU."""
    return 2 + local_ranks(launch)


def gib_beside_gpus(launch: Launch) -> int:
    """The host memory of a GPU server's processes, and of what it offloads."""
    sizes = (launch.flags.get(key) for key in ("cpu-offload-gb", "kv-offloading-size"))
    weights, cache = (math.ceil(size) if isinstance(size, int | float) else 0 for size in sizes)
    return FRONT_END_GIB + cache + (GPU_WORKER_GIB + weights) * local_ranks(launch)


def is_confined(host: Host) -> bool:
    return len(host.allowed_cpus) < host.logical_cpus
