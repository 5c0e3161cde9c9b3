"""The values in a user's own file, which a search holds for as long as they work."""

from collections.abc import Collection
from dataclasses import replace

from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.settle import SETTLED
from vllm_tune.settings.launch import Origin


def own_keys(source: Evaluation) -> set[str]:
    settings = source.launch.settings
    return {s.key for s in settings if s.origin is Origin.OWN and s.value is not None}


def holding(source: Evaluation, keys: Collection[str]) -> Evaluation:
    """With these as firm as if they had been given with `--set`."""
    held = (s._replace(origin=Origin.USER) for s in source.launch.settings if s.key in keys)
    return source.changed(held) if keys else source


def open_to_knobs(source: Evaluation) -> Evaluation:
    """Holding only the values that no knob turns, so that a knob's gain is its own."""
    return holding(source, own_keys(source).intersection(SETTLED))


def released(evaluation: Evaluation, source: Evaluation) -> Evaluation:
    """With each value that was held marked as the source's own again."""
    own = {s.key: s for s in source.launch.settings if s.origin is Origin.OWN}
    launch = evaluation.launch
    settings = (own.get(s.key, s) if s.origin is Origin.USER else s for s in launch.settings)
    return (
        replace(evaluation, launch=replace(launch, settings=tuple(settings))) if own else evaluation
    )
