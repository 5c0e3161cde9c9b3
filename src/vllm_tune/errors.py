"""Failures that we expect. Anything else is a bug and keeps its traceback."""


class TuneError(Exception):
    """A failure with a cause and the step that the user can take next."""

    exit_code = 1

    def __init__(self, cause: str, next_step: str = "", code: str = "conversion-error") -> None:
        super().__init__(cause)
        self.cause = cause
        self.next_step = next_step
        self.code = code
        # Whatever was found out before the failure, for `--format json`.
        self.partial_result: dict[str, object] = {}


class UsageError(TuneError):
    """The options contradict each other or leave something open."""

    exit_code = 2


class CannotRunError(TuneError):
    """The recipe is sound, but it cannot run on this target."""

    exit_code = 3


class CannotEstimateError(TuneError):
    """We lack the facts for a prediction, and will not guess."""


class UnreachableError(TuneError):
    """A server did not answer, so a cached or bundled copy may stand in."""
