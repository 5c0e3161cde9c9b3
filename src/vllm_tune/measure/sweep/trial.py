"""A step that the search asks for, and the trial that answers it."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from vllm_tune.measure.sweep.load import Measurement
from vllm_tune.settings.launch import Value

# The changes to the input config. Upper-case keys are variables; None removes a key.
Candidate = Mapping[str, Value]
# Among runs with equal goodput, often none at all, the faster one ranks first.
TIE_BREAK = 1e-3


@dataclass(frozen=True)
class Step:
    # screen, confirm, concurrency or context.
    phase: str
    candidate: Candidate
    concurrency: int
    requests: int
    # The move that this step tries, such as `dtype=float32`.
    move: str = ""
    input_tokens: int | None = None
    repeats: int = 1
    # A load that lasts longer has already lost.
    give_up_s: float | None = None


@dataclass(frozen=True)
class Trial:
    step: Step
    runs: tuple[Measurement, ...]
    # Zero when the previous trial's server was reused.
    start_s: float
    load_s: float
    failure: str | None = None
    # What `doctor` said was binding.
    limit: str | None = None

    @property
    def seconds(self) -> float:
        return self.start_s + self.load_s

    @property
    def score(self) -> float:
        """Goodput under latency objectives, else output tokens a second. A failure scores 0."""
        return 0.0 if self.failure else fmean(map(score_of, self.runs))

    def mean(self, figure: str) -> float:
        return fmean(getattr(run, figure) or 0 for run in self.runs)


def score_of(run: Measurement) -> float:
    if run.good_requests_per_s is None:
        return run.output_tokens_per_s
    return run.good_requests_per_s + TIE_BREAK * run.requests_per_s
