"""The one judgement of a launch, which every command is a use of."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from vllm_tune.engine.scenario import Scenario
from vllm_tune.errors import CannotEstimateError
from vllm_tune.rules.finding import Finding, errors
from vllm_tune.settings.launch import Launch, Setting
from vllm_tune.workload import Workload

if TYPE_CHECKING:
    from vllm_tune.engine.defaults import Effective
    from vllm_tune.engine.estimate import Estimate
    from vllm_tune.engine.speed.performance import Performance


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Each part is worked out when first asked for, so a search pays only for what it compares.

    The parts import the engine themselves: loading it would make a plain conversion, which
    needs none of it, slower than vLLM's own converter.
    """

    launch: Launch
    scenario: Scenario
    # What was found while reading the launch, such as a trap of YAML.
    misread: tuple[Finding, ...] = ()

    def changed(self, settings: Iterable[Setting]) -> "Evaluation":
        return Evaluation(self.launch.apply(settings), self.scenario, self.misread)

    def under(self, workload: Workload) -> "Evaluation":
        if workload == self.scenario.workload:
            return self
        return replace(self, scenario=replace(self.scenario, workload=workload))

    @cached_property
    def _memory(self) -> "Estimate | CannotEstimateError":
        if gap := self.scenario.gap:
            return gap
        from vllm_tune.engine.estimate import estimate

        try:
            return estimate(self.launch, self.scenario)
        except CannotEstimateError as error:
            return error

    @property
    def estimate(self) -> "Estimate | None":
        """The memory of the tightest rank, by term."""
        return None if isinstance(self._memory, CannotEstimateError) else self._memory

    @property
    def gap(self) -> CannotEstimateError | None:
        """Why there is no estimate."""
        return self._memory if isinstance(self._memory, CannotEstimateError) else None

    @cached_property
    def _speed(self) -> "Performance | CannotEstimateError | None":
        if not (self.scenario.workload and self.estimate):
            return self.gap
        from vllm_tune.engine.speed.predict import predict

        try:
            return predict(self.launch, self.scenario, self.estimate)
        except CannotEstimateError as error:
            return error

    @property
    def performance(self) -> "Performance | None":
        """What the workload is predicted to get; None without a workload or a figure."""
        return None if isinstance(self._speed, CannotEstimateError) else self._speed

    @property
    def speed_gap(self) -> CannotEstimateError | None:
        """Why there is no figure."""
        return self._speed if isinstance(self._speed, CannotEstimateError) else None

    @cached_property
    def effective(self) -> "Effective":
        from vllm_tune.engine.defaults import resolve

        return self.estimate.effective if self.estimate else resolve(self.launch, self.scenario)

    @cached_property
    def unmodelled(self) -> tuple[str, ...]:
        """What bears on the fit and was not evaluated."""
        if self.gap:
            return (self.gap.cause,)
        from vllm_tune.engine.unmodelled import unmodelled

        return tuple(unmodelled(self.launch, self.scenario))

    @cached_property
    def start_findings(self) -> tuple[Finding, ...]:
        """All but those about speed, which take a simulation."""
        from vllm_tune.rules.run import start_rules

        return (*self.misread, *start_rules(self))

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        from vllm_tune.rules.run import speed_rules

        return (*self.start_findings, *speed_rules(self))

    @cached_property
    def errors(self) -> list[Finding]:
        """Why vLLM would not start, or not serve the workload's requests."""
        return errors(self.start_findings)

    @property
    def fits(self) -> bool | None:
        """None when nothing is known to be wrong, but something went unevaluated."""
        return False if self.errors else None if self.unmodelled else True


def evaluate(launch: Launch, scenario: Scenario, misread: Iterable[Finding] = ()) -> Evaluation:
    return Evaluation(launch, scenario, tuple(misread))
