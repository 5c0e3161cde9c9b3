"""The recipe catalogue, at a URL or in a folder. We follow its links and build no paths."""

import functools
import os
import posixpath
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

from vllm_tune.catalogue.recipe import Document
from vllm_tune.documents.text import as_mapping, parse_json, read_text
from vllm_tune.errors import CannotRunError, TuneError

PUBLIC_CATALOGUE = "https://recipes.vllm.ai"
INDEX = "/models.json"
# Each index entry, model page and rendering has one of these.
CATALOGUE_KEYS = frozenset(("hf_id", "recommended_command", "argv", "command", "deploy_type"))
MOST_CHOICES = 30


class Choose(Protocol):
    """Returns one of the choices, or raises. `given` is what failed to match any."""

    def __call__(self, what: str, choices: Sequence[str], given: str | None = None) -> str: ...


def refuse_to_choose(what: str, choices: Sequence[str], given: str | None = None) -> str:
    more = f", and {len(choices) - MOST_CHOICES} more" if len(choices) > MOST_CHOICES else ""
    raise TuneError(
        f"the catalogue has no {what} {given} here" if given else f"--{what} is missing",
        f"Use --{what} with one of: {', '.join(choices[:MOST_CHOICES])}{more}.",
    )


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


class Catalogue:
    def __init__(self, base: str) -> None:
        self.base = base.removeprefix("file://")
        # Which replies came from the cache, as the catalogue did not answer.
        self.notes: list[str] = []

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

            url = f"{self.base.rstrip('/')}/{path}"
            return get_cached(url, self.notes.append, lambda text: _verify(text, link))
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
        names = {model: model.rpartition("/")[2].lower() for model in self.models}
        name = query.rpartition("/")[2].lower()

        def distance(model: str) -> tuple[float, int]:
            # The name decides, as people misremember the publisher more often.
            return -difflib.SequenceMatcher(None, name, names[model]).ratio(), len(model)

        if matches := [m for m, label in labels.items() if all(word in label for word in words)]:
            return sorted(matches, key=distance) if words else matches
        close = set(difflib.get_close_matches(name, set(names.values()), 8, 0.6))
        # A name with a suffix that does not exist, such as -Instruct, means the plain one.
        stems = [model for model in names if name.startswith(f"{names[model]}-")]
        return list(
            dict.fromkeys([*stems, *sorted((m for m in names if names[m] in close), key=distance)])
        )

    def find_model(self, wanted: str | None, choose: Choose) -> str:
        if wanted and (model := match_id(wanted, self.models)):
            return model
        if not (matches := self.search(wanted or "")):
            raise TuneError(
                f"{wanted} is not in the catalogue, and its config.json could not be had",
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
        chosen = next(filter(None, (match_id(wanted, offered) for wanted in hardware)), None)
        return self.document(by_hardware.text(chosen or choose("hardware", offered, *hardware[:1])))


def _verify(text: str, link: str) -> None:
    """A proxy or a failing server may answer 200 with anything."""
    content = parse_json(text, link)
    items = content if link == INDEX else [content]
    if not (isinstance(items, list) and items) or not all(
        isinstance(item, dict) and not CATALOGUE_KEYS.isdisjoint(item) for item in items
    ):
        raise TuneError(f"{link} is not a page of the catalogue", "Check --api-base.")


def recommended_command(page: Document) -> Document:
    if command := page.section("recommended_command"):
        return command
    raise CannotRunError(
        f"{page.name} has no `vllm serve` command",
        "Models such as vLLM-Omni's are served by other means; see the recipe's guide.",
        "no-command",
    )


def match_id(wanted: str, ids: Collection[str]) -> str | None:
    if wanted in ids:
        return wanted
    return next((known for known in ids if known.lower() == wanted.strip().lower()), None)
