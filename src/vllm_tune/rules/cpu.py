"""The CPU back end against the host's nodes and limits."""

from collections import Counter
from collections.abc import Iterator

from vllm_tune.engine.cpu_backend import (
    SMALL_RANK_CORES,
    front_end_bytes,
    reserved_by_node,
    shared_memory_bytes,
)
from vllm_tune.engine.cpu_placement import (
    SIMULATED_NODES,
    VISIBLE_NODES,
    binds_automatically,
    listed_nodes,
    place,
)
from vllm_tune.engine.defaults import CACHE_BYTES, CPU_CACHE_GIB, FRACTION, resolve
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.host import Host
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Problem, RuleSet
from vllm_tune.settings.placeholders import is_deferred
from vllm_tune.settings.ranks import BIND, TP, bound_cpus, local_ranks
from vllm_tune.units import MIB, format_ids, gib

RULES: RuleSet[Evaluation] = RuleSet("CPU hosts")
X86_BUILDS = {"avx2", "avx512", "amx"}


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
    """Automatic binding gives rank N the Nth allowed memory node, and from 0.33 gives
    data-parallel ranks the node ids 0, 1, 2 and so on, allowed or not. It fails when a rank
    gets no node, or one with no allowed CPU. A warning when ranks share their cores, as
    all replicas do before 0.33."""
    scenario, host = _target(evaluation)
    launch = evaluation.launch
    if not binds_automatically(launch) or launch.is_on(SIMULATED_NODES):
        return
    ranks, listed = place(launch, host, scenario.version), listed_nodes(launch)
    fix = f"Use fewer ranks, or list each rank's CPUs in {BIND} and its node in {VISIBLE_NODES}."
    if not all(rank.memory_node for rank in ranks):
        usable = format_ids(node.id for node in host.usable_nodes)
        message = f"{len(ranks)} ranks need a NUMA node each, and the usable nodes are {usable}"
        if listed or len(ranks) <= len(host.usable_nodes):
            asked = format_ids(set(listed or range(len(ranks))))
            yield Problem(VISIBLE_NODES, f"{message}; vLLM would take {asked}", fix)
        else:
            yield Problem(TP, message, fix)
    elif empty := [rank.memory_node.id for rank in ranks if rank.memory_node and not rank.cpu_node]:
        yield Problem(BIND, f"a rank would land on node {empty[0]}, which has no CPU for it", fix)
    elif len(set(ranks)) < len(ranks):
        yield Problem(BIND, "several ranks would bind to the same cores", fix, "warning")


@RULES.rule("error")
def memory_node_misplaced(evaluation: Evaluation) -> Iterator[Problem]:
    """Whatever the thread binding, a rank takes its memory from the nodes that vLLM assigns
    it: from 0.33, literal node ids for each data-parallel replica. It is refused if none of
    them is allowed. A warning when its memory is on another node than its cores."""
    scenario, host = _target(evaluation)
    launch = evaluation.launch
    if binds_automatically(launch):
        return
    ranks = place(launch, host, scenario.version)
    own = ",".join(str(rank.cpu_node.id) for rank in ranks if rank.cpu_node)
    fix = f"List each rank's node: --env {VISIBLE_NODES}={own or 'IDS'}"
    if not all(rank.memory_node for rank in ranks):
        yield Problem(VISIBLE_NODES, "vLLM would assign a rank no NUMA node that it may use", fix)
    elif launch.env[BIND] != "nobind" and any(r.cpu_node and not r.is_local for r in ranks):
        taken = ",".join(str(rank.memory_node.id) for rank in ranks if rank.memory_node)
        message = f"the ranks run on nodes {own}, and vLLM would put their memory on {taken}"
        yield Problem(VISIBLE_NODES, message, fix, "warning")


@RULES.rule("warning")
def no_core_for_engine(evaluation: Evaluation) -> Iterator[Problem]:
    """A manual binding gives OpenMP every core. The scheduler and the API server then
    compete with one rank's threads, and all ranks wait for that one."""
    _, host = _target(evaluation)
    try:
        groups = bound_cpus(evaluation.launch) or ()
    except ValueError:
        return  # binding-mismatch reports it
    bound = {cpu for group in groups for cpu in group}
    if min(map(len, groups), default=0) > SMALL_RANK_CORES and bound >= set(host.allowed_cpus):
        fewer = "|".join(format_ids(group[:-1]) for group in groups)
        fix = f"Use {BIND}='{fewer}', or auto, which leaves one core of each rank free."
        yield Problem(BIND, "the binding leaves no core for the scheduler and the API server", fix)


@RULES.rule("error")
def cpu_lacks_avx2(evaluation: Evaluation) -> Iterator[Problem]:
    """On x86, vLLM's kernels are built for AVX2 at the least. On an older CPU, or a virtual
    machine that hides it, the worker dies of an illegal instruction."""
    _, host = _target(evaluation)
    sets = host.instruction_sets
    if host.architecture == "x86_64" and sets is not None and not X86_BUILDS.intersection(sets):
        fix = "Use a newer CPU; in a virtual machine, pass the host's CPU type through."
        yield Problem(None, "this CPU has no AVX2, which vLLM's x86 kernels need", fix)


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
    if quota is None or not host.is_throttled or is_deferred(launch.env.get(BIND, "")):
        return
    ranks, asked = local_ranks(launch), launch.env.get("OMP_NUM_THREADS", "")
    is_free = launch.env.get(BIND) == "nobind" and asked.isdecimal()
    if not is_free or int(asked) * ranks > max(quota, ranks):
        message = f"the CPU quota is {quota:g}, and {len(host.allowed_cores)} cores are visible"
        threads = max(int(quota) // ranks, 1)
        yield Problem(BIND, message, f"Use --env {BIND}=nobind --env OMP_NUM_THREADS={threads}")


@RULES.rule("error")
def shm_too_small(evaluation: Evaluation) -> Iterator[Problem]:
    """`/dev/shm` cannot hold one of the queues between the engine and its workers, as with
    Docker's default of 64 MiB, or the buffers that ranks exchange tensors through. A warning
    when it holds each queue, and would run out only once they all fill."""
    scenario, host = _target(evaluation)
    least, most = shared_memory_bytes(evaluation.launch, host, scenario.version)
    if host.shm_bytes is not None and host.shm_bytes < most:
        message = f"/dev/shm has {host.shm_bytes // MIB} MiB, and vLLM needs {most // MIB} MiB"
        fix = "Use --shm-size 4g, or an emptyDir with medium: Memory."
        yield Problem(None, message, fix, "error" if host.shm_bytes < least else "warning")


@RULES.rule("warning")
def openmp_not_preloaded(evaluation: Evaluation) -> Iterator[Problem]:
    """On x86, speculative decoding takes about twice as long a token without Intel OpenMP."""
    launch = evaluation.launch
    is_x86 = _target(evaluation)[1].architecture == "x86_64"
    has_openmp = launch.preloads or "libiomp" in launch.env.get("LD_PRELOAD", "")
    if is_x86 and evaluation.effective.speculation.method and not has_openmp:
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
