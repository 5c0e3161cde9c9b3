"""The order in which the policies decide."""

from collections.abc import Callable, Iterable

from vllm_tune.engine.facts import Facts
from vllm_tune.policy import context, cpu, gpu, scheduler
from vllm_tune.policy.cpu_memory import memory as cpu_memory
from vllm_tune.settings.config import Config, Decision

Policy = Callable[[Config, Facts], Iterable[Decision]]
# How each hardware family is fitted. One without a row converts unchanged.
FAMILIES: dict[str, Callable[[Config, Facts, bool], Config]] = {
    "cpu": cpu.fit,
    "cuda": gpu.fit,
    "rocm": gpu.fit,
    "xpu": gpu.fit,
}
WORKLOAD_POLICIES: tuple[Policy, ...] = (scheduler.batch_width, scheduler.token_budget)
# These only repair what would not start.
SAFETY_POLICIES: tuple[Policy, ...] = (
    scheduler.within_memory,
    context.within_cache,
    scheduler.within_memory,  # a shorter context changes the blocks
    scheduler.legal_budget,
)


def tune(config: Config, facts: Facts, refit_layout: bool, tune_scheduler: bool) -> Config:
    if facts.platform and facts.platform not in FAMILIES:
        return config
    config = config.apply(context.within_model(config, facts))
    if facts.platform and facts.has_target:
        config = FAMILIES[facts.platform](config, facts, refit_layout)
    for policy in WORKLOAD_POLICIES if facts.workload and tune_scheduler else ():
        config = config.apply(policy(config, facts))
    if host := facts.cpu_host:
        # A larger batch needs more room beside the cache.
        config = config.apply(cpu_memory(config, host, facts))
        config = config._replace(preloads=not config.is_pinned("LD_PRELOAD"))
    for policy in SAFETY_POLICIES:
        config = config.apply(policy(config, facts))
    return config
