"""A server that shares its machine."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from vllm_tune.deploy.plan import Plan
from vllm_tune.engine.scenario import Scenario
from vllm_tune.errors import CannotRunError
from vllm_tune.hardware.host import Accelerator, Host
from vllm_tune.rules.evaluation import evaluate
from vllm_tune.settings.launch import Launch, Setting

APART = "If they run on different machines, give each entry its own `machine:`."


class Tenant(NamedTuple):
    name: str
    # Its plan for the whole machine.
    alone: Plan
    build: Callable[[Host | None, tuple[Accelerator, ...]], Plan]
    # Whether a container or a unit will hold it to its share.
    is_enclosed: bool

    @property
    def launch(self) -> Launch:
        return self.alone.processes[0].launch

    @property
    def scenario(self) -> Scenario:
        return self.alone.processes[0].evaluation.scenario


def refusal(cause: str) -> CannotRunError:
    return CannotRunError(cause, APART, "host-overcommitted")


def changed(plan: Plan, settings: Iterable[Setting], scenario: Scenario | None = None) -> Plan:
    (process,) = plan.processes
    evaluation = evaluate(process.launch.apply(settings), scenario or process.evaluation.scenario)
    return plan._replace(processes=(process._replace(evaluation=evaluation),))
