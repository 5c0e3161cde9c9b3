"""The starter recipes that ship with vllm-tune."""

import functools
from collections.abc import Sequence
from pathlib import Path

from vllm_tune.catalogue.recipe import Document
from vllm_tune.documents.text import read_text


@functools.cache
def paths() -> dict[str, Path]:
    in_wheel, in_checkout = (
        Path(__file__).with_name("starters"),
        Path(__file__).parents[3] / "recipes",
    )
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.yml"))}


@functools.cache
def document(name: str) -> Document:
    from vllm_tune.documents import yaml_text

    return Document(yaml_text.load(read_text(paths()[name]), name), name)


def for_model(model: str, hardware: Sequence[str] = ()) -> str | None:
    """The name of a recipe for this model, on the first of `hardware` that has one."""
    names = [name for name in paths() if document(name).text("hf_id").lower() == model.lower()]
    if hardware:
        names = [
            n for id_ in hardware for n in names if document(n).text("hardware") == id_.lower()
        ]
    return next(iter(names), None)
