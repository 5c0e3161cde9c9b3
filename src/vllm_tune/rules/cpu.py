"""The CPU back end against the host's nodes and limits."""

from collections import Counter
from collections.abc import Iterator

from vllm_tune.engine.cpu_backend import (
    SIMULATED_NODES,
    auto_nodes,
    front_end_bytes,
    reserved_by_node,
)
from vllm_tune.engine.defaults import CACHE_BYTES, CPU_CACHE_GIB, FRACTION, resolve
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.host import Host
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Problem, RuleSet
from vllm_tune.settings.ranks import BIND, TP, bound_cpus, local_ranks
from vllm_tune.units import MIB, format_ids, gib

RULES: RuleSet[Evaluation] = RuleSet("CPU hosts")
# A ring of ten 16 MiB chunks to the workers, and one of ten 24 MiB chunks from each.
SHM_BYTES, SHM_BYTES_PER_RANK = 160 * MIB, 240 * MIB


def _target(evaluation: Evaluation) -> tuple[Scenario, Host]:
    assert evaluation.scenario.cpu_host
    return evaluation.scenario, evaluation.scenario.cpu_host


def _memory_key(evaluation: Evaluation) -> str:
    if CPU_CACHE_GIB in evaluation.launch.env:
        return CPU_CACHE_GIB
    return CACHE_BYTES if CACHE_BYTES in evaluation.launch.flags else FRACTION


def _reserved(evaluation: Evaluation) -> Counter[int]:
    scenario, host = _target(evaluation)
    budget = evaluation.estimate and evaluation.estimate.budget
    resident = budget.weights_bytes + budget.runtime_bytes if budget else 0
    return reserved_by_node(evaluation.launch, host, scenario, resident)


@RULES.rule("error")
def no_usable_node(evaluation: Evaluation) -> Iterator[Problem]:
    """No NUMA node has both memory and CPUs that the process may use, and vLLM binds each
    rank to the memory of its own CPUs."""
    if not _target(evaluation)[1].usable_nodes:
        message = "no NUMA node has both allowed CPUs and allowed memory"
        yield Problem(None, message, "Widen the cpuset; `vllm-tune detect` shows each node.")


@RULES.rule("error")
def node_overcommitted(evaluation: Evaluation) -> Iterator[Problem]:
    """The ranks on a NUMA node reserve more than it has available. Memory is bound to
    the node, so the worker fails or is killed however much the host has elsewhere."""
    _, host = _target(evaluation)
    reserved = _reserved(evaluation)
    for node in host.memory_nodes:
        if reserved[node.id] > node.available_bytes:
            message = (
                f"node {node.id} must hold {gib(reserved[node.id])}, and has "
                f"{gib(node.available_bytes)} available of {gib(node.memory_bytes)}"
            )
            key = _memory_key(evaluation)
            yield Problem(key, message, f"Lower {key}, which applies to each rank.")
            return


@RULES.rule("error")
def memory_limit_exceeded(evaluation: Evaluation) -> Iterator[Problem]:
    """All ranks together, with the API server and engine, exceed the cgroup's memory
    limit. vLLM gives each rank the whole limit, and misses a nested limit altogether."""
    scenario, host = _target(evaluation)
    front_end = front_end_bytes(evaluation.launch, resolve(evaluation.launch, scenario))
    reserved = sum(_reserved(evaluation).values())
    if host.memory_limit_bytes and reserved + front_end > host.memory_limit_bytes:
        message = (
            f"{local_ranks(evaluation.launch)} rank(s) reserve {gib(reserved)} and the front end "
            f"needs {gib(front_end)}, above the limit of {gib(host.memory_limit_bytes)}"
        )
        key = _memory_key(evaluation)
        yield Problem(key, message, f"Lower {key}, which applies to each rank, or raise the limit.")


@RULES.rule("error")
def auto_binding_misplaces(evaluation: Evaluation) -> Iterator[Problem]:
    """Automatic binding gives rank N the Nth allowed memory node. It fails with fewer
    nodes than ranks or with a node that has no allowed CPU, and before 0.33 it puts
    every data-parallel replica on the same cores."""
    scenario, host = _target(evaluation)
    launch = evaluation.launch
    if launch.env.get(BIND, "auto") != "auto" or launch.is_on(SIMULATED_NODES):
        return
    nodes, ranks = auto_nodes(launch, host, scenario), local_ranks(launch)
    fix = f"Use fewer ranks, or list each rank's CPUs in {BIND}."
    if len(nodes) < ranks:
        message = f"{ranks} ranks need a NUMA node each, and there are {len(host.memory_nodes)}"
        yield Problem(TP, message, fix)
    elif empty := [node.id for node in nodes if not host.cores_of(node)]:
        yield Problem(BIND, f"a rank would land on node {empty[0]}, which has no CPU for it", fix)
    elif len(set(nodes)) < ranks:
        yield Problem(BIND, "every replica would bind to the same cores", fix, "warning")


@RULES.rule("error")
def binding_not_allowed(evaluation: Evaluation) -> Iterator[Problem]:
    """A manual binding names CPUs that the process may not use. A warning when two ranks
    share a CPU."""
    _, host = _target(evaluation)
    try:
        cpus = [cpu for group in bound_cpus(evaluation.launch) or () for cpu in group]
    except ValueError:
        return  # binding-mismatch reports it
    fix = f"Give each rank its own CPUs among {format_ids(host.allowed_cpus)}."
    if outside := set(cpus).difference(host.allowed_cpus):
        yield Problem(BIND, f"CPUs {format_ids(outside)} are not allowed here", fix)
    elif len(set(cpus)) < len(cpus):
        yield Problem(BIND, "two ranks are bound to the same CPU", fix, "warning")


@RULES.rule("warning")
def threads_exceed_quota(evaluation: Evaluation) -> Iterator[Problem]:
    """vLLM ignores a CPU quota: it starts a thread on every core that it can see, gets
    throttled, and pins itself to the same cores as its neighbours."""
    _, host = _target(evaluation)
    launch, quota = evaluation.launch, host.cpu_quota
    if quota is None or not host.is_throttled:
        return
    ranks, asked = local_ranks(launch), launch.env.get("OMP_NUM_THREADS", "")
    is_free = launch.env.get(BIND) == "nobind" and asked.isdecimal()
    if not is_free or int(asked) * ranks > max(quota, ranks):
        message = f"the CPU quota is {quota:g}, and {len(host.allowed_cores)} cores are visible"
        threads = max(int(quota) // ranks, 1)
        yield Problem(BIND, message, f"Use --env {BIND}=nobind --env OMP_NUM_THREADS={threads}")


@RULES.rule("warning")
def shm_too_small(evaluation: Evaluation) -> Iterator[Problem]:
    """`/dev/shm` cannot hold the queues between the engine and its workers. Docker's
    default of 64 MiB never can."""
    _, host = _target(evaluation)
    needed = SHM_BYTES + SHM_BYTES_PER_RANK * local_ranks(evaluation.launch)
    if host.shm_bytes is not None and host.shm_bytes < needed:
        message = f"/dev/shm has {host.shm_bytes // MIB} MiB, and vLLM needs {needed // MIB} MiB"
        yield Problem(None, message, "Use --shm-size 4g, or an emptyDir with medium: Memory.")


@RULES.rule("warning")
def openmp_not_preloaded(evaluation: Evaluation) -> Iterator[Problem]:
    """On x86, speculative decoding takes about twice as long a token without Intel OpenMP."""
    launch = evaluation.launch
    is_x86 = _target(evaluation)[1].architecture == "x86_64"
    has_openmp = launch.preloads or "libiomp" in launch.env.get("LD_PRELOAD", "")
    if is_x86 and "speculative-config" in launch.flags and not has_openmp:
        message = "speculative decoding runs without Intel OpenMP"
        yield Problem("speculative-config", message, "Add libiomp5.so to LD_PRELOAD.")


@RULES.rule("warning")
def float16_on_cpu(evaluation: Evaluation) -> Iterator[Problem]:
    """Few x86 CPUs compute float16 quickly, and vLLM's Zen platform refuses it without
    AVX512-FP16."""
    host = _target(evaluation)[1]
    is_fast = host.architecture != "x86_64" or "amx_fp16" in (host.instruction_sets or ())
    if evaluation.launch.text("dtype") in ("half", "float16") and not is_fast:
        yield Problem("dtype", "this CPU has no fast float16", "Use bfloat16 or float32.")
