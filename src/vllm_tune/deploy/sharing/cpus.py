"""Divide a machine's NUMA nodes, cores and memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_tune.deploy import confinement
from vllm_tune.deploy.plan import Plan
from vllm_tune.deploy.sharing.tenant import Tenant, changed, refusal
from vllm_tune.engine.cpu_placement import memory_nodes
from vllm_tune.errors import CannotRunError
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.search.cpu_threads import worker_nodes
from vllm_tune.search.host_share import held_to_share, rank_cpus, share_of, with_siblings
from vllm_tune.settings.ranks import BIND, bound_cpus
from vllm_tune.units import GIB, gib

# For a model that cannot be sized.
UNKNOWN_NEED_BYTES = 16 * GIB


class Share(NamedTuple):
    cores: Sequence[int]
    memory_bytes: float


def divide_cpus(tenants: Sequence[Tenant], gpu_plans: Sequence[Plan]) -> dict[str, Plan]:
    if not tenants:
        return {}
    host = tenants[0].scenario.host
    assert host
    bound = [t for t in tenants if t.launch.is_pinned(BIND) and bound_cpus(t.launch)]
    free = _free_shares(host, bound, gpu_plans)
    others = [tenant for tenant in tenants if tenant.name not in {t.name for t in bound}]
    shares = _allot(others, free) if others else {}
    # A limit is on all the nodes together, and what was held back counts against it.
    held = sum(map(_usable_bytes, worker_nodes(host))) - sum(share.memory_bytes for share in free)
    room = (host.memory_limit_bytes or math.inf) - held
    needs = {tenant.name: _need(tenant) for tenant in others}
    shares = {
        name: Share(share.cores, min(share.memory_bytes, room * needs[name] / sum(needs.values())))
        for name, share in shares.items()
    }
    return {tenant.name: _plan_share(tenant, host, shares[tenant.name]) for tenant in others}


def _free_shares(host: Host, bound: Sequence[Tenant], gpu_plans: Sequence[Plan]) -> list[Share]:
    """What each node has left, after the servers that users bound and those on GPUs."""
    nodes = worker_nodes(host)
    memory = {node.id: _usable_bytes(node) for node in host.memory_nodes}
    owners: dict[int, str] = {}
    for tenant in bound:
        process = tenant.alone.processes[0]
        for cpu in with_siblings(host, itertools.chain(*rank_cpus(process.evaluation))):
            if owners.setdefault(cpu, tenant.name) != tenant.name:
                raise refusal(f"{owners[cpu]} and {tenant.name} are both bound to CPU {cpu}")
        estimate = process.evaluation.estimate
        for node in memory_nodes(tenant.launch, host, tenant.scenario.version):
            total = estimate.budget.total_bytes if estimate else node.memory_bytes
            memory[node.id] -= total * process.evaluation.effective.fraction
            if memory[node.id] < 0:
                raise refusal(
                    f"with {tenant.name}, the servers bound to node {node.id} overfill it"
                )
    launches = [plan.processes[0].launch for plan in gpu_plans]
    held_cores = math.ceil(sum(map(confinement.cores_beside_gpus, launches)) / len(nodes))
    held_bytes = sum(map(confinement.gib_beside_gpus, launches)) * GIB / len(nodes)
    shares = (
        Share(
            [c for c in host.cores_of(node)[held_cores:] if c not in owners],
            memory[node.id] - held_bytes,
        )
        for node in nodes
    )
    return [share for share in shares if share.cores and share.memory_bytes > 0]


def _usable_bytes(node: NumaNode) -> float:
    """In tenths of the node, so that shares do not follow every change in free memory."""
    available = math.floor(10 * node.available_bytes / node.memory_bytes) / 10
    return node.memory_bytes * min(available, confinement.MEMORY_SHARE)


def _allot(tenants: Sequence[Tenant], nodes: list[Share]) -> dict[str, Share]:
    """Whole nodes if there are enough; else the small servers divide nodes among them."""
    if not nodes:
        raise refusal(f"no cores and memory are left for {tenants[0].name}")
    needs = {tenant.name: _need(tenant) for tenant in tenants}
    node_bytes = min(node.memory_bytes for node in nodes)
    counts = {
        t.name: min(
            max(math.ceil(needs[t.name] / node_bytes), confinement.fewest_nodes(t.alone)),
            len(nodes),
        )
        for t in tenants
    }
    while sum(counts.values()) < len(nodes):
        counts[max(counts, key=lambda name: needs[name] / counts[name])] += 1
    is_crowded = sum(counts.values()) > len(nodes)
    small = {name: needs[name] for name, count in counts.items() if is_crowded and count == 1}
    shares = {}
    for name in (name for name in counts if name not in small):
        own, nodes = nodes[: counts[name]], nodes[counts[name] :]
        if len(own) < counts[name] or (small and not nodes):
            listed = ", ".join(f"{name} needs {gib(need)}" for name, need in needs.items())
            raise refusal(f"the machine has too few NUMA nodes of {gib(node_bytes)}: {listed}")
        shares[name] = Share(
            [c for node in own for c in node.cores], sum(n.memory_bytes for n in own)
        )
    return shares | dict(_pack(small, nodes))


def _need(tenant: Tenant) -> float:
    return confinement.least_bytes(tenant.alone.processes[0]) or UNKNOWN_NEED_BYTES


def _pack(needs: dict[str, float], nodes: list[Share]) -> Iterator[tuple[str, Share]]:
    """The largest first, each onto the emptiest node, which is then divided by need."""
    residents: list[dict[str, float]] = [{} for _ in nodes]
    for name in sorted(needs, key=lambda name: -needs[name]):
        min(residents, key=lambda others: sum(others.values()))[name] = needs[name]
    for node, sharers in zip(nodes, residents, strict=True):
        total, spare = sum(sharers.values()), len(node.cores) - len(sharers)
        if spare < 0:
            raise refusal(f"{', '.join(sharers)} would share {len(node.cores)} core(s)")
        start, so_far = 0, 0.0
        for position, (name, need) in enumerate(sharers.items(), 1):
            so_far += need
            end = position + round(spare * so_far / total)
            yield name, Share(node.cores[start:end], node.memory_bytes * need / total)
            start = end


def _plan_share(tenant: Tenant, host: Host, share: Share) -> Plan:
    try:
        plan = tenant.build(share_of(host, *share, tenant.is_enclosed), ())
    except CannotRunError as error:
        size = f"{len(share.cores)} core(s) and {gib(share.memory_bytes)}"
        raise refusal(f"{tenant.name} does not run on its share, {size}: {error.cause}") from None
    return changed(plan, held_to_share(plan.processes[0].evaluation))
