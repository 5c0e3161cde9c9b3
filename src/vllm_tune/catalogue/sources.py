"""Tell what kind of source we were given, and read it."""

import os
import re
from collections.abc import Callable, Sequence

from vllm_tune.catalogue import bundled
from vllm_tune.catalogue.client import is_url, recommended_command
from vllm_tune.catalogue.features import with_page
from vllm_tune.catalogue.recipe import Document, Recipe, Server
from vllm_tune.catalogue.rendering import read_rendering
from vllm_tune.documents import yaml_text
from vllm_tune.documents.text import as_mapping, parse_json, read_text
from vllm_tune.errors import TuneError, UsageError
from vllm_tune.settings.secrets import public_url

_KEYS = r"\w*argv|command|deploy_type|recommended_command|hf_id|variants"
RECIPE_KEYS = rf"""(?m)^\s?\{{?\s?["']?({_KEYS})["']?\s*:"""
# Kubernetes and Compose take JSON too.
MANIFEST_KEYS = ("apiVersion", "services")


def read_source(source: str, features: Sequence[str], note: Callable[[str], None]) -> Recipe:
    if is_url(source):
        from vllm_tune.catalogue.http import get_cached

        name = public_url(source)
        text = get_cached(source, note, lambda text: _read_text(text, name, (), is_remote=True))
        return _read_text(text, name, features, is_remote=True)
    if not os.path.isfile(source) and source.lower() in bundled.paths():
        return _read_recipe(bundled.document(source.lower()), source.lower(), features)
    name = "standard input" if source == "-" else source
    return _read_text(read_text(source), name, features)._replace(label=os.path.basename(name))


def _read_text(text: str, name: str, features: Sequence[str], is_remote: bool = False) -> Recipe:
    if not text.strip():
        raise TuneError(f"{name} is empty", "Give a recipe, a config.yml or a command.")
    if (document := _recipe_document(text, name)) is not None:
        return _read_recipe(document, name, features)._replace(is_remote=is_remote)
    from vllm_tune.formats.launches.survey import survey  # a recipe needs none of these readers

    found = survey(name, text, is_remote=is_remote)
    if found.launches and found.launches[0].config and not found.launches[0].config.entries:
        raise TuneError(f"{name} holds no settings", "Write one `flag: value` a line.")
    if is_remote and not found.launches:
        raise TuneError(f"{name} is no recipe, and has no launch", "Check the address.")
    images = {launch.image for launch in found.launches}
    image = images.pop() if len(images) == 1 else ""
    recipe = Recipe(
        name, (Server(survey=found),), image=image if image.isascii() else "", is_remote=is_remote
    )
    return without_features(recipe, features)


def _recipe_document(text: str, name: str) -> Document | None:
    is_yaml = name.lower().endswith((".yml", ".yaml"))
    if name.lower().endswith(".json") or (
        re.match(r'\s*(\{\s*["}]|\[\s*[\]{"\d]|<)', text) and not is_yaml
    ):
        values = as_mapping(parse_json(text, name), name)
        return None if any(key in values for key in MANIFEST_KEYS) else Document(values, name)
    if re.search(RECIPE_KEYS, text) and not text.startswith("#!"):
        return Document(as_mapping(yaml_text.load(text, name), name), name)
    return None


def _read_recipe(document: Document, label: str, features: Sequence[str]) -> Recipe:
    is_model_page = "variants" in document.values or "recommended_command" in document.values
    rendering = recommended_command(document) if is_model_page else document
    return with_page(read_rendering(rendering, label), document, rendering, features)


def without_features(recipe: Recipe, features: Sequence[str]) -> Recipe:
    if features:
        raise UsageError("--feature needs a recipe that lists features", "Use --set instead.")
    return recipe
