"""A source with the changes that a search has chosen for it."""

from dataclasses import dataclass, replace
from functools import cached_property

from vllm_tune.engine.defaults import model_lengths
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.knobs import applied
from vllm_tune.search.settle import settle
from vllm_tune.settings.launch import Change, Origin

# On a CPU, a faster layout or dtype may take the context down to this, with a warning.
AMPLE_CONTEXT = 32768
# Or to this, or twice the longest request, where the workload states lengths.
MODEST_CONTEXT = 8192


@dataclass(frozen=True)
class Candidate:
    source: Evaluation
    # A later change to a setting replaces an earlier one.
    changes: tuple[Change, ...] = ()

    def plus(self, change: Change) -> "Candidate":
        return replace(self, changes=(*self.changes, change))

    @cached_property
    def chosen(self) -> Evaluation:
        chosen = {s.key: s for change in self.changes for s in change.made_by(Origin.POLICY)}
        return applied(self.source, chosen.values()) if chosen else self.source

    @cached_property
    def evaluation(self) -> Evaluation:
        """With all that follows from the changes settled afresh."""
        return settle(self.chosen)

    @property
    def context(self) -> int:
        """The longest request that it serves; 0 if it does not start."""
        return 0 if self.evaluation.errors else self.evaluation.effective.max_model_len or 1


def wanted_context(source: Evaluation) -> int:
    """The context that is not given up for a nearer or a faster launch."""
    scenario, full = source.scenario, source.effective.max_model_len
    if scenario.model and scenario.model.position_limit:
        full = min(full, model_lengths(scenario.model, scenario.version)[1])
    if not scenario.cpu_host:
        return full
    needed = scenario.workload.longest_request
    return min(full, max(2 * needed, MODEST_CONTEXT) if needed else AMPLE_CONTEXT)
