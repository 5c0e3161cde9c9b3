"""A manifest: a list of deployments, each given as `convert`'s own options."""

import contextlib
import difflib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm_tune.catalogue.client import is_url
from vllm_tune.commands.deployments import Deployment, plan_deployment, render_deployment
from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.option import switch
from vllm_tune.commands.options import DeploymentOptions
from vllm_tune.deploy.plan import Plan
from vllm_tune.documents import yaml_text
from vllm_tune.documents.text import as_mapping, beside, check_format_version, read_text
from vllm_tune.errors import CannotRunError, TuneError
from vllm_tune.hardware.host import Accelerator, Host

FORMAT_VERSION = 1
OPTIONS = {option.field: option for option in DeploymentOptions.declared()}
TOP_LEVEL = ("format_version", "defaults", "deployments")
# The one key of an entry that is not an option.
MACHINE = "machine"


class Entry(NamedTuple):
    name: str
    options: DeploymentOptions
    # Entries with the same machine are planned together. None for an entry that has no say in it.
    machine: str | None
    plan: Plan


def build_manifest(path: str, inputs: Inputs, release: str | None = None) -> list[Deployment]:
    """Every entry is tried, so that one run reports every failure. `release` overrides theirs."""
    defaults, listed = _read(path)
    failures: list[TuneError] = []

    @contextlib.contextmanager
    def noting_failure(name: str) -> Iterator[None]:
        try:
            yield
        except TuneError as error:
            failures.append(type(error)(f"{path}: {name}: {error.cause}", error.next_step))

    machines: dict[object, list[Entry]] = {}
    for number, item in enumerate(listed, 1):
        with noting_failure(name := _name(number, item)):
            fields = _fields(item, "it") | ({"vllm_version": release} if release else {})
            entry = _entry(name, _over(defaults, fields), path, inputs)
            machines.setdefault(entry.machine or number, []).append(entry)
    deployments: dict[str, Deployment] = {}
    owners: dict[str, str] = {}
    for entries in machines.values():
        is_shared = len(entries) > 1
        with noting_failure(f"{len(entries)} deployments share a machine"):
            for entry in _sharing(entries, inputs) if is_shared else entries:
                with noting_failure(entry.name):
                    deployment = render_deployment(
                        entry.plan, entry.options, path if is_shared else None
                    )
                    _claim_files(deployment, entry.name, owners)
                    deployments[entry.name] = deployment
    if failures:
        raise _failure(failures, len(listed) - len(deployments), len(listed))
    return [deployments[_name(*numbered)] for numbered in enumerate(listed, 1)]


def _name(number: int, item: object) -> str:
    name = (item.get("output") or item.get("name")) if isinstance(item, dict) else None
    return f"deployment {number}" + (f" ({name})" if name else "")


def _claim_files(deployment: Deployment, name: str, owners: dict[str, str]) -> None:
    for file in deployment.files:
        if (owner := owners.setdefault(os.path.realpath(file), name)) != name:
            raise TuneError(f"{owner} writes {file} too", "Give each its own output.")


def _failure(failures: list[TuneError], failed: int, total: int) -> TuneError:
    kind = CannotRunError if all(isinstance(f, CannotRunError) for f in failures) else TuneError
    listed = "".join(f"\n{failure.cause}\n  {failure.next_step}" for failure in failures)
    cause = f"{failed} of {total} deployments failed{listed}"
    return kind(cause, "Nothing was written. Correct those above.", "manifest-failed")


def _entry(name: str, values: dict[str, Any], path: str, inputs: Inputs) -> Entry:
    named = values.pop(MACHINE, None)
    options = _options(values, path)
    host = os.path.realpath(options.host_file) if options.host_file else None
    machine = str(named) if named else "this host" if options.detect_hardware else host
    # Kubernetes divides its nodes itself, by what each pod requests.
    is_placed = "kubernetes" not in options.emit
    return Entry(name, options, machine if is_placed else None, plan_deployment(options, inputs))


def _sharing(entries: list[Entry], inputs: Inputs) -> list[Entry]:
    from vllm_tune.deploy.sharing.machine import share_machine  # it loads the engine
    from vllm_tune.deploy.sharing.tenant import Tenant

    def build(options: DeploymentOptions, host: Host | None, gpus: tuple[Accelerator, ...]) -> Plan:
        return plan_deployment(
            options, inputs, inputs.target(options)._replace(host=host, gpus=gpus)
        )

    def alone(options: DeploymentOptions) -> Plan:
        return plan_deployment(options, inputs, inputs.target(options))

    tenants = [
        Tenant(
            name=entry.name,
            alone=entry.plan if entry.plan.is_single else alone(entry.options),
            build=functools.partial(build, entry.options),
            is_enclosed=bool(entry.options.emit),
        )
        for entry in entries
    ]
    return [e._replace(plan=plan) for e, plan in zip(entries, share_machine(tenants), strict=True)]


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
        if field not in OPTIONS and field != MACHINE:
            close = difflib.get_close_matches(field, OPTIONS, 1)
            hint = f"Did you mean {OPTIONS[close[0]].name}?" if close else "See `convert --help`."
            raise TuneError(f"{where} has an unknown option, {key}", hint)
        fields[field] = value
    return fields


def _over(defaults: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    """Mappings, such as `set`, merge; other values replace."""
    values = dict(defaults)
    for field, value in entry.items():
        inherited = values.get(field)
        values[field] = inherited | value if type(inherited) is type(value) is dict else value
    return values


def _options(values: dict[str, Any], path: str) -> DeploymentOptions:
    if not values.setdefault("output", values.get("name")):
        raise TuneError("it has no output folder", "Add `output: FOLDER`.")
    for field, value in values.items():
        if isinstance(value, str | int | float) and not is_url(str(value)):
            near = beside(path, str(value))
            if OPTIONS[field].is_path or (field == "source" and os.path.exists(near)):
                values[field] = near
    return DeploymentOptions(**values)
