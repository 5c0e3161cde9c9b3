"""Tell what kind of source we were given, and read it."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from vllm_tune.catalogue import bundled
from vllm_tune.catalogue.client import is_url, recommended_command
from vllm_tune.catalogue.command import read_command
from vllm_tune.catalogue.features import with_page
from vllm_tune.catalogue.recipe import Document, Recipe, Server
from vllm_tune.catalogue.rendering import read_rendering
from vllm_tune.documents import yaml_text
from vllm_tune.documents.text import as_mapping, parse_json, read_text
from vllm_tune.errors import TuneError, UsageError
from vllm_tune.formats.config_file import parse_entries
from vllm_tune.formats.env_file import env_beside, parse_env
from vllm_tune.formats.origins import read_remarks
from vllm_tune.formats.shell import check_variables
from vllm_tune.settings.launch import Origin
from vllm_tune.settings.secrets import public_url

RECIPE_KEYS = re.compile(
    r"""^\s?\{?\s?["']?(\w*argv|command|deploy_type|recommended_command|hf_id|variants)["']?\s*:""",
    re.MULTILINE,
)
# After comments and document markers, YAML starts with `key:` and a command never does.
STARTS_WITH_KEY = re.compile(r"""(?:[ \t]*(?:#.*|---.*|%.*)?\n)*[ \t]*["']?[\w.=+-]+["']? *:\s""")


def read_source(source: str, features: Sequence[str], note: Callable[[str], None]) -> Recipe:
    if is_url(source):
        from vllm_tune.catalogue.http import get_cached

        recipe = _read_text(get_cached(source, note), public_url(source), features)
        return recipe._replace(is_remote=True)
    if not os.path.isfile(source) and source.lower() in bundled.paths():
        return _read_recipe(bundled.document(source.lower()), source.lower(), features)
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
        recipe = read_command(text, name)
        own = tuple(server._replace(origin=Origin.OWN) for server in recipe.servers)
        return without_features(recipe._replace(servers=own), features)
    elif RECIPE_KEYS.search(text):
        values = as_mapping(yaml_text.load(text, name), name)
    else:
        entries = parse_entries(text, name)
        if not entries:
            raise TuneError(f"{name} holds no settings", "Write one `flag: value` a line.")
        remarks = tuple(read_remarks(text, is_env=False))
        server = Server(entries=tuple(entries), origin=Origin.OWN, remarks=remarks)
        return without_features(Recipe(name, (server,)), features)
    return _read_recipe(Document(values, name), name, features)


def _read_recipe(document: Document, label: str, features: Sequence[str]) -> Recipe:
    is_model_page = "variants" in document.values or "recommended_command" in document.values
    rendering = recommended_command(document) if is_model_page else document
    return with_page(read_rendering(rendering, label), document, rendering, features)


def without_features(recipe: Recipe, features: Sequence[str]) -> Recipe:
    if features:
        raise UsageError("--feature needs a recipe that lists features", "Use --set instead.")
    return recipe


def _with_env_file(recipe: Recipe, path: str) -> Recipe:
    text = read_text(path)
    env = parse_env(text, path)
    check_variables(env.variables, path)
    (server,) = recipe.servers
    remarks = (*server.remarks, *read_remarks(text, is_env=True))
    server = server._replace(env=env.variables, preloads=env.preloads, remarks=remarks)
    lines = ", ".join(map(str, dict.fromkeys(env.skipped_lines)))
    notes = (f"{path}: the commands on line {lines} are not carried over.",) if lines else ()
    return recipe._replace(servers=(server,), notes=notes)
