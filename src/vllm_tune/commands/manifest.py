"""A manifest: a list of deployments, each given as `convert`'s own options."""

import difflib
import os
from typing import Any

from vllm_tune.catalogue.client import is_url
from vllm_tune.commands.deployments import Deployment, plan_deployment, render_deployment
from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.option import switch
from vllm_tune.commands.options import DeploymentOptions
from vllm_tune.documents import yaml_text
from vllm_tune.documents.text import as_mapping, beside, check_format_version, read_text
from vllm_tune.errors import CannotRunError, TuneError

FORMAT_VERSION = 1
OPTIONS = {option.field: option for option in DeploymentOptions.declared()}
TOP_LEVEL = ("format_version", "defaults", "deployments")


def build_manifest(path: str, inputs: Inputs) -> list[Deployment]:
    """Every entry is tried, so that one run reports every failure."""
    defaults, entries = _read(path)
    deployments: list[Deployment] = []
    failures: list[TuneError] = []
    owners: dict[str, str] = {}
    for number, entry in enumerate(entries, 1):
        name = (entry.get("output") or entry.get("name")) if isinstance(entry, dict) else None
        label = f"{path}: deployment {number}" + (f" ({name})" if name else "")
        try:
            options = _options(defaults, _fields(entry, "it"), path)
            deployment = render_deployment(plan_deployment(options, inputs), options)
            for file in deployment.files:
                if (owner := owners.setdefault(os.path.realpath(file), label)) != label:
                    raise TuneError(f"{owner} writes {file} too", "Give each its own output.")
            deployments.append(deployment)
        except TuneError as error:
            failures.append(type(error)(f"{label}: {error.cause}", error.next_step))
    if failures:
        kind = CannotRunError if all(isinstance(f, CannotRunError) for f in failures) else TuneError
        listed = "".join(f"\n{failure.cause}\n  {failure.next_step}" for failure in failures)
        cause = f"{len(failures)} of {len(entries)} deployments failed{listed}"
        raise kind(cause, "Nothing was written. Correct those above.", "manifest-failed")
    return deployments


def _read(path: str) -> tuple[dict[str, Any], list[object]]:
    document = as_mapping(yaml_text.load(read_text(path), path), path)
    document = {str(key).lower().replace("-", "_"): value for key, value in document.items()}
    check_format_version(document, FORMAT_VERSION, path)
    if unknown := document.keys() - TOP_LEVEL:
        raise TuneError(
            f"{path} has an unknown key, {min(unknown)}", f"Use {', '.join(TOP_LEVEL)}."
        )
    entries = document.get("deployments")
    if not isinstance(entries, list) or not entries:
        raise TuneError(f"{path} lists no deployments", "Add a list under `deployments:`.")
    return _fields(document.get("defaults") or {}, f"{path}: defaults"), entries


def _fields(entry: object, where: str) -> dict[str, Any]:
    fields = {}
    for key, value in as_mapping(entry, where).items():
        field = str(key).lower().lstrip("-").replace("-", "_")
        positive = OPTIONS.get(field.removeprefix("no_"))
        if field not in OPTIONS and positive and positive.parse is switch:
            field, value = positive.field, str(value).lower() in ("false", "no", "off", "0")
        if field not in OPTIONS:
            close = difflib.get_close_matches(field, OPTIONS, 1)
            hint = f"Did you mean {OPTIONS[close[0]].name}?" if close else "See `convert --help`."
            raise TuneError(f"{where} has an unknown option, {key}", hint)
        fields[field] = value
    return fields


def _options(defaults: dict[str, Any], entry: dict[str, Any], path: str) -> DeploymentOptions:
    """An entry over the defaults. Mappings, such as `set`, merge; other values replace."""
    values = dict(defaults)
    for field, value in entry.items():
        inherited = values.get(field)
        values[field] = inherited | value if type(inherited) is type(value) is dict else value
    if not values.setdefault("output", values.get("name")):
        raise TuneError("it has no output folder", "Add `output: FOLDER`.")
    for field, value in values.items():
        if isinstance(value, str | int | float) and not is_url(str(value)):
            near = beside(path, str(value))
            if OPTIONS[field].is_path or (field == "source" and os.path.exists(near)):
                values[field] = near
    return DeploymentOptions(**values)
