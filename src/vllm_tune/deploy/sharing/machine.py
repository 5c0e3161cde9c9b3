"""Plan several servers for one machine."""

import itertools
from collections.abc import Sequence

from vllm_tune.deploy.plan import Plan
from vllm_tune.deploy.sharing.cpus import divide_cpus
from vllm_tune.deploy.sharing.gpus import divide_gpus
from vllm_tune.deploy.sharing.tenant import Tenant, changed, refusal
from vllm_tune.settings.launch import Setting


def share_machine(tenants: Sequence[Tenant]) -> list[Plan]:
    """Each tenant's plan, in the same order."""
    if several := next((tenant for tenant in tenants if not tenant.alone.is_single), None):
        raise refusal(f"{several.name} has several processes, and needs whole machines")
    on_cpus = [tenant for tenant in tenants if tenant.scenario.cpu_host]
    on_gpus = [tenant for tenant in tenants if tenant.scenario.on_gpus]
    if len(on_cpus) + len(on_gpus) < len(tenants):
        raise refusal("without a target for each entry, they cannot be given their shares")
    hosts = {host.allowed_cpus for tenant in tenants if (host := tenant.scenario.host)}
    if len(hosts) > 1 or len({tenant.scenario.gpus for tenant in on_gpus}) > 1:
        raise refusal("the entries describe one machine differently")
    plans = {tenant.name: tenant.alone for tenant in tenants}
    gpu_plans = divide_gpus(on_gpus)
    plans |= gpu_plans | divide_cpus(on_cpus, list(gpu_plans.values()))
    return list(_with_own_ports(plans).values())


def _with_own_ports(plans: dict[str, Plan]) -> dict[str, Plan]:
    owners: dict[int, str] = {}
    launches = {name: plan.processes[0].launch for name, plan in plans.items()}
    moved = {}
    for name in sorted(plans, key=lambda name: -launches[name].origin("port")):
        wanted = launches[name].port
        free = next(number for number in itertools.count(wanted) if number not in owners)
        if free != wanted and launches[name].is_pinned("port"):
            raise refusal(f"{owners[wanted]} and {name} both set port {wanted}")
        if free != wanted:
            moved[name] = changed(
                plans[name], [Setting("port", free, f"{owners[wanted]} has port {wanted}")]
            )
        owners[free] = name
    return plans | moved
