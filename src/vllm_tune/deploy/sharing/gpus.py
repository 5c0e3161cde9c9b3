"""Divide a machine's GPUs."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from vllm_tune.deploy.plan import Plan
from vllm_tune.deploy.sharing.tenant import Tenant, changed, refusal
from vllm_tune.errors import CannotRunError
from vllm_tune.hardware.host import Accelerator
from vllm_tune.search.host_share import SHARED
from vllm_tune.settings.launch import Origin, variable
from vllm_tune.settings.ranks import local_ranks

# The variables that choose a platform's GPUs. We write the first.
MASKS = {
    "cuda": ("CUDA_VISIBLE_DEVICES",),
    "rocm": ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "xpu": ("ZE_AFFINITY_MASK",),
}


def divide_gpus(tenants: Sequence[Tenant]) -> dict[str, Plan]:
    if not tenants:
        return {}
    gpus = tenants[0].scenario.gpus
    masks = MASKS.get(gpus[0].platform, MASKS["cuda"])
    placed = [tenant for tenant in tenants if _chosen(tenant, masks)]
    taken = _gpus_of(placed, masks)
    free = [index for index in range(len(gpus)) if str(index) not in taken]
    others = [tenant for tenant in tenants if tenant.name not in {t.name for t in placed}]
    counts = {tenant.name: _fewest_gpus(tenant, gpus) for tenant in others}
    if sum(counts.values()) > len(free):
        needs = ", ".join(f"{name} needs {count}" for name, count in counts.items())
        raise refusal(f"the machine has {len(free)} free GPU(s), and {needs}")
    # Layouts come in powers of two, so spare GPUs go to those who can double, fewest first.
    wanted = {tenant.name: local_ranks(tenant.launch) for tenant in others}
    while growing := [
        name for name, count in counts.items()
        if count < wanted[name] and sum(counts.values()) + count <= len(free)
    ]:  # fmt: skip
        counts[min(growing, key=counts.__getitem__)] *= 2
    plans = {}
    # The largest first, so that each group starts on a boundary of its own size.
    for tenant in sorted(others, key=lambda tenant: -counts[tenant.name]):
        own, free = free[: counts[tenant.name]], free[counts[tenant.name] :]
        plan = tenant.build(tenant.scenario.host, tuple(gpus[index] for index in own))
        # A recipe's other mask would contradict ours, or renumber the devices under it.
        visible = [variable(masks[0], ",".join(map(str, own)), SHARED)]
        visible += (variable(mask, None, SHARED) for mask in masks[1:] if mask in tenant.launch.env)
        scenario = replace(plan.processes[0].evaluation.scenario, gpus=gpus)
        plans[tenant.name] = changed(plan, visible, scenario)
    return plans | {tenant.name: tenant.alone for tenant in placed}


def _chosen(tenant: Tenant, masks: Sequence[str]) -> str:
    launch = tenant.launch
    own = (mask for mask in masks if mask in launch.env and launch.origin(mask) > Origin.RECIPE)
    return next((launch.env[mask] for mask in own), "")


def _gpus_of(tenants: Sequence[Tenant], masks: Sequence[str]) -> set[str]:
    """The GPUs that users chose. Servers may share one if their fractions leave room."""
    users: dict[str, list[Tenant]] = {}
    for tenant in tenants:
        for device in _chosen(tenant, masks).split(","):
            users.setdefault(device.strip(), []).append(tenant)
    for device, sharers in users.items():
        total = sum(t.alone.processes[0].evaluation.effective.fraction for t in sharers)
        if len(sharers) > 1 and total >= 1:
            names = " and ".join(tenant.name for tenant in sharers)
            raise refusal(f"{names} reserve {total:.0%} of GPU {device}")
    return set(users)


def _fewest_gpus(tenant: Tenant, gpus: tuple[Accelerator, ...]) -> int:
    most = local_ranks(tenant.launch)
    for count in range(1, most):
        with contextlib.suppress(CannotRunError):
            tenant.build(tenant.scenario.host, gpus[:count])
            return count
    return most
