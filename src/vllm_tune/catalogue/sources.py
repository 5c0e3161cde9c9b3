"""Tell what kind of source we were given, and read it."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vllm_tune.catalogue import bundled
from vllm_tune.catalogue.client import Catalogue, Choose, is_url, recommended_command
from vllm_tune.catalogue.command import read_command
from vllm_tune.catalogue.features import with_page
from vllm_tune.catalogue.recipe import Document, Recipe, Server
from vllm_tune.catalogue.rendering import read_rendering
from vllm_tune.documents import yaml_text
from vllm_tune.documents.text import as_mapping, parse_json, read_text
from vllm_tune.errors import TuneError, UnreachableError, UsageError
from vllm_tune.formats.config_file import parse_entries
from vllm_tune.formats.env_file import env_beside, parse_env
from vllm_tune.formats.shell import check_variables
from vllm_tune.settings.secrets import public_url

RECIPE_KEYS = re.compile(
    r"""^\s?\{?\s?["']?(\w*argv|command|deploy_type|recommended_command|hf_id|variants)["']?\s*:""",
    re.MULTILINE,
)
# After comments and document markers, YAML starts with `key:` and a command never does.
STARTS_WITH_KEY = re.compile(r"""(?:[ \t]*(?:#.*|---.*|%.*)?\n)*[ \t]*["']?[\w.=+-]+["']? *:\s""")


class Selection(NamedTuple):
    """Which recipe the user asked for."""

    source: str | None = None
    model: str | None = None
    # The acceptable hardware ids, best first.
    hardware: Sequence[str] = ()
    strategy: str | None = None
    features: Sequence[str] = ()
    no_recipe: bool = False


def resolve(selection: Selection, catalogue: Catalogue, choose: Choose) -> Recipe:
    model, features = selection.model, selection.features
    if selection.source is not None:
        if model or selection.strategy or selection.no_recipe:
            raise UsageError(
                "--model, --strategy and --no-recipe do not go with a SOURCE",
                "To serve another model with this source, use --set model=NAME.",
            )
        return read_source(selection.source, features, catalogue.note)
    if selection.no_recipe:
        if not model:
            raise UsageError("--no-recipe needs a model", "Add --model NAME.")
        return _without_features(
            Recipe("no recipe", (Server(argv=(f"--model={model}",)),)), features
        )
    try:
        found = catalogue.find_model(model, choose)
        return catalogue.resolve(found, selection.hardware, selection.strategy, features, choose)
    except UnreachableError as error:
        name = (
            bundled.for_model(model, selection.hardware) if model and selection.hardware else None
        )
        if not name or (selection.strategy or "single_node_tp").lower() != "single_node_tp":
            raise UnreachableError(
                f"{error.cause}, and no cached or bundled recipe matches",
                "Use a mirror with --api-base, or start from the bare model with --no-recipe.",
            ) from None
        catalogue.note(f"{error.cause}; using the bundled recipe {name}.")
        return _read_recipe(bundled.document(name), name, features)


def read_source(source: str, features: Sequence[str], note: Callable[[str], None]) -> Recipe:
    if is_url(source):
        from vllm_tune.catalogue.http import get_cached

        recipe = _read_text(get_cached(source, note), public_url(source), features)
        return recipe._replace(is_remote=True)
    if not os.path.isfile(source) and source.lower() in bundled.paths():
        return _read_recipe(bundled.document(source.lower()), source.lower(), features)
    if source != "-" and not os.path.exists(source):
        raise TuneError(
            f"{source} is not a file, a URL or a bundled recipe",
            f"For a model, use --model. Bundled recipes: {', '.join(bundled.paths())}.",
        )
    name = "standard input" if source == "-" else source
    text = read_text(source)
    recipe = _read_text(text, name, features)
    if source != "-" and recipe.servers[0].entries and (env_file := env_beside(source, text)):
        recipe = _with_env_file(recipe, env_file)
    return recipe._replace(label=os.path.basename(name))


def _read_text(text: str, name: str, features: Sequence[str]) -> Recipe:
    if not text.strip():
        raise TuneError(f"{name} is empty", "Give a recipe, a config.yml or a command.")
    values: Any
    if name.lower().endswith(".json") or text.lstrip()[0] in "{[<":
        values = as_mapping(parse_json(text, name), name)
    elif not (name.lower().endswith((".yml", ".yaml")) or STARTS_WITH_KEY.match(text[:65536])):
        return _without_features(read_command(text, name), features)
    elif RECIPE_KEYS.search(text):
        values = as_mapping(yaml_text.load(text, name), name)
    else:
        entries = parse_entries(text, name)
        if not entries:
            raise TuneError(f"{name} holds no settings", "Write one `flag: value` a line.")
        return _without_features(Recipe(name, (Server(entries=tuple(entries)),)), features)
    return _read_recipe(Document(values, name), name, features)


def _read_recipe(document: Document, label: str, features: Sequence[str]) -> Recipe:
    is_model_page = "variants" in document.values or "recommended_command" in document.values
    rendering = recommended_command(document) if is_model_page else document
    return with_page(read_rendering(rendering, label), document, rendering, features)


def _without_features(recipe: Recipe, features: Sequence[str]) -> Recipe:
    if features:
        raise UsageError("--feature needs a recipe that lists features", "Use --set instead.")
    return recipe


def _with_env_file(recipe: Recipe, path: str) -> Recipe:
    env = parse_env(read_text(path), path)
    check_variables(env.variables, path)
    server = recipe.servers[0]._replace(env=env.variables, preloads=env.preloads)
    lines = ", ".join(map(str, dict.fromkeys(env.skipped_lines)))
    notes = (f"{path}: the commands on line {lines} are not carried over.",) if lines else ()
    return recipe._replace(servers=(server,), notes=notes)
