"""The recipe catalogue, at a URL or in a folder. We follow its links and build no paths."""

import functools
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from vllm_tune.catalogue.features import with_page
from vllm_tune.catalogue.recipe import Document, Recipe
from vllm_tune.catalogue.rendering import read_rendering
from vllm_tune.documents.text import as_mapping, parse_json, read_text
from vllm_tune.errors import CannotRunError, TuneError

PUBLIC_CATALOGUE = "https://recipes.vllm.ai"
INDEX = "/models.json"


class Choose(Protocol):
    """Returns one of the choices, or raises. `given` is what failed to match any."""

    def __call__(self, what: str, choices: Sequence[str], given: str | None = None) -> str: ...


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


class Catalogue:
    def __init__(self, base: str, note: Callable[[str], None]) -> None:
        self.base = base.removeprefix("file://")
        self.note = note

    def relative_path(self, link: str) -> str:
        """Where a link points within the catalogue, which it may not leave."""
        link = link.removeprefix(self.base.rstrip("/") + "/") if is_url(self.base) else link
        path = posixpath.normpath(link.lstrip("/"))
        if path.split("/")[0] in ("..", ".") or "://" in link or any(c in link for c in "\\\0"):
            raise TuneError(f"the link {link!r} leaves the catalogue", "Check --api-base.")
        return path

    def text(self, link: str) -> str:
        path = self.relative_path(link)
        if is_url(self.base):
            from vllm_tune.catalogue.http import get_cached

            return get_cached(f"{self.base.rstrip('/')}/{path}", self.note)
        file = os.path.join(self.base, path)
        if not os.path.realpath(file).startswith(os.path.join(os.path.realpath(self.base), "")):
            raise TuneError(f"{file} is a link out of the catalogue", "Check --api-base.")
        return read_text(file)

    def document(self, link: str) -> Document:
        return Document(as_mapping(parse_json(self.text(link), link), link), link)

    @functools.cached_property
    def models(self) -> dict[str, Document]:
        """The index, by model id."""
        entries: Any = parse_json(self.text(INDEX), INDEX)
        if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise TuneError(f"{INDEX} is not a list of models", "Check --api-base.")
        return {entry.text("hf_id"): entry for entry in (Document(e, INDEX) for e in entries)}

    def search(self, query: str) -> list[str]:
        """Models whose id, title or provider has every word; else the nearest ids."""
        import difflib

        words = query.lower().split()
        labels = {
            model: f"{model} {entry.text('title')} {entry.text('provider')}".lower()
            for model, entry in self.models.items()
        }
        if matches := [m for m, label in labels.items() if all(word in label for word in words)]:
            return matches
        names = {(m if "/" in query else m.rpartition("/")[2]).lower(): m for m in self.models}
        return [names[name] for name in difflib.get_close_matches(query.lower(), names, 8, 0.6)]

    def find_model(self, wanted: str | None, choose: Choose) -> str:
        if wanted and (model := _match(wanted, list(self.models))):
            return model
        if not (matches := self.search(wanted or "")):
            raise TuneError(
                f"--model {wanted} is not in the catalogue",
                "Try `vllm-tune recipes search`, or start from the bare model with --no-recipe.",
            )
        return choose("model", matches, wanted)

    def page(self, model: str) -> Document:
        return self.document(self.models[model].text("json"))

    def links(self, page: Document) -> Iterator[str]:
        """The renderings that a model's page, or one of its renderings, points to."""
        holder = page.section("recommended_command") or page
        for section in (holder.section("by_hardware"), holder.section("alternatives")):
            yield from map(section.text, section.values)

    def rendering(self, page: Document, hardware: Sequence[str], choose: Choose) -> Document:
        """The recommended rendering for the first of `hardware` that the page offers."""
        by_hardware = recommended_command(page).section("by_hardware")
        offered = list(by_hardware.values)
        chosen = next(filter(None, (_match(wanted, offered) for wanted in hardware)), None)
        return self.document(by_hardware.text(chosen or choose("hardware", offered, *hardware[:1])))

    def resolve(
        self,
        model: str,
        hardware: Sequence[str],
        strategy: str | None,
        features: Sequence[str],
        choose: Choose,
    ) -> Recipe:
        page = self.page(model)
        rendering = self.rendering(page, hardware, choose)
        alternatives = rendering.section("alternatives")
        strategies = [rendering.text("strategy"), *alternatives.values]
        if strategy or not hardware:
            picked = _match(strategy or "", strategies) or choose("strategy", strategies, strategy)
            if picked != strategies[0]:
                # An alternative leaves out the hardware's profile, which features need.
                profile = {"hardware_profile": rendering.values.get("hardware_profile")}
                other = self.document(alternatives.text(picked))
                rendering = Document({**profile, **other.values}, other.name)
        choices = {"model": model, **{key: rendering.text(key) for key in ("hardware", "strategy")}}
        label = "{model} on {hardware}, {strategy}".format_map(choices)
        recipe = with_page(read_rendering(rendering, label), page, rendering, features)
        return recipe._replace(choices=choices, is_remote=True)


def recommended_command(page: Document) -> Document:
    if command := page.section("recommended_command"):
        return command
    raise CannotRunError(
        f"{page.name} has no `vllm serve` command",
        "Models such as vLLM-Omni's are served by other means; see the recipe's guide.",
        "no-command",
    )


def _match(wanted: str, ids: list[str]) -> str | None:
    if wanted in ids:
        return wanted
    return next((known for known in ids if known.lower() == wanted.strip().lower()), None)
