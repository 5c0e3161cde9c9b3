"""The order in which the policies decide."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from vllm_tune.engine.scenario import Scenario
from vllm_tune.search import context, cpu, gpu, scheduler
from vllm_tune.search.cpu_memory import memory as cpu_memory
from vllm_tune.settings.launch import Launch, Setting

Policy = Callable[[Launch, Scenario], Iterable[Setting]]
# How each hardware family is fitted. One without a row converts unchanged.
FAMILIES: dict[str, Callable[[Launch, Scenario, bool], Launch]] = {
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


def tune(launch: Launch, scenario: Scenario, refit_layout: bool, tune_scheduler: bool) -> Launch:
    if scenario.platform and scenario.platform not in FAMILIES:
        return launch
    launch = launch.apply(context.within_model(launch, scenario))
    if scenario.platform and scenario.has_target:
        launch = FAMILIES[scenario.platform](launch, scenario, refit_layout)
    for policy in WORKLOAD_POLICIES if scenario.workload and tune_scheduler else ():
        launch = launch.apply(policy(launch, scenario))
    if host := scenario.cpu_host:
        # A larger batch needs more room beside the cache.
        launch = launch.apply(cpu_memory(launch, host, scenario))
        launch = replace(launch, preloads=not launch.is_pinned("LD_PRELOAD"))
    for policy in SAFETY_POLICIES:
        launch = launch.apply(policy(launch, scenario))
    return launch
