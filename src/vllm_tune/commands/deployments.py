"""One deployment's options, turned into its plan and its files."""

import dataclasses
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tune.catalogue.client import is_url
from vllm_tune.commands.inputs import Inputs, Target
from vllm_tune.commands.option import Option
from vllm_tune.commands.options import DeploymentOptions
from vllm_tune.commands.planning import build_plan
from vllm_tune.deploy.files import CONFIG, ENV, header
from vllm_tune.deploy.output import Output, plan_for, render
from vllm_tune.deploy.plan import Plan
from vllm_tune.errors import UsageError
from vllm_tune.formats.seal import seal_all
from vllm_tune.settings.secrets import public_url
from vllm_tune.settings.withholding import safe_assignment

# The header spells these itself, or they do not bear on the files' content.
UNRECORDED = ("source", "output", "config_out", "env_out")


class Deployment(NamedTuple):
    plan: Plan
    folder: Path
    # By name within the set: where each file goes, and its text.
    paths: dict[str, Path]
    texts: dict[str, str]

    @property
    def files(self) -> dict[Path, str]:
        return {self.paths[name]: text for name, text in self.texts.items()}


def plan_deployment(
    options: DeploymentOptions, inputs: Inputs, target: Target | None = None
) -> Plan:
    """`target` stands in for the options' own. The plan then has only the recipe's servers."""
    whole = target or inputs.target(options)
    recipe = inputs.recipe(options, whole)
    may_split = not (target or options.emit or options.config_out or options.env_out)
    return plan_for(
        _output(options),
        whole.host,
        lambda host: build_plan(recipe, whole._replace(host=host), options, may_split),
    )


def _output(options: DeploymentOptions) -> Output:
    return Output(
        emit=tuple(options.emit),
        name=options.name,
        image=options.image,
        replicas=options.replicas,
        folder=Path(options.output),
    )


def render_deployment(
    plan: Plan, options: DeploymentOptions, manifest: str | None = None
) -> Deployment:
    """With `manifest`, the files depend on its other entries too, so only it regenerates them."""
    folder = Path(options.output)
    named = {CONFIG: options.config_out, ENV: options.env_out}
    moved = {name: folder / path for name, path in named.items() if path}
    if moved and (options.emit or not plan.is_single):
        raise UsageError(
            "--config-out and --env-out are for one server's pair of files", "Use -o DIR instead."
        )
    pair = [moved.get(name, folder / name) for name in (CONFIG, ENV)]
    if os.path.realpath(pair[0]) == os.path.realpath(pair[1]):
        raise UsageError(f"--config-out and --env-out are both {pair[0]}", "Give two paths.")
    if pair[0].suffix not in (".yml", ".yaml"):
        raise UsageError(f"vLLM will not read --config-out {pair[0]}", "End it in .yml or .yaml.")
    # Everything is described from where the config lands, so that its place does not matter.
    home = pair[0].parent
    config_path, env_path = (os.path.relpath(path, home) for path in pair)
    renamed = [f"--config-out={config_path}"] if config_path != CONFIG else []
    renamed += [f"--env-out={env_path}"] if env_path != ENV else []
    words = [*command_words(_as_chosen(options, plan), home), *renamed]
    if manifest:
        words = ["vllm-tune", "convert", "--manifest", _portable(manifest, home)]
    texts, notes = render(
        plan, _output(options), header(plan, shlex.join(words)), config_path, env_path
    )
    plan = plan._replace(remarks=(*plan.remarks, *notes))
    paths = {name: moved.get(name, (folder if name == ENV else home) / name) for name in texts}
    if len(set(paths.values())) < len(paths):
        raise UsageError("--env-out names the serve.sh that this recipe needs", "Use another name.")
    return Deployment(plan, home, paths, seal_all(texts))


def _as_chosen(options: DeploymentOptions, plan: Plan) -> DeploymentOptions:
    """With what was left to defaults, menus or this machine spelt out."""
    choices: dict[str, Any] = dict(plan.recipe.choices)
    if options.source:
        choices.pop("model", None)
    release = options.vllm_version or plan.table.label
    variables = dict(sorted(plan.variables.items()))
    return dataclasses.replace(options, vllm_version=release, var=variables, **choices)


def command_words(options: DeploymentOptions, home: Path) -> Iterator[str]:
    """The `convert` command that these options spell from `home`, in one order, without secrets."""
    yield from ("vllm-tune", "convert")
    if source := str(options.source or ""):
        is_file = os.path.exists(source) or is_url(source)
        yield _portable(source, home) if is_file else source if "/" in source else source.lower()
    recorded = {option.field for option in DeploymentOptions.declared()}.difference(UNRECORDED)
    given = (pair for pair in options.given() if pair[0].field in recorded)
    for option, value in sorted(given, key=lambda pair: pair[0].group != "recipe"):
        yield from _option_words(option, value, home)


def _option_words(option: Option, value: Any, home: Path) -> Iterator[str]:
    if not option.metavar:
        yield f"--{'' if value else 'no-'}{option.name}"
        return
    if isinstance(value, dict):
        value = tuple(f"{name}={safe_assignment(name, text)}" for name, text in value.items())
    for item in value if option.repeats else [value]:
        yield f"--{option.name}"
        if option.is_path:
            yield _portable(item, home)
        else:
            yield f"{item:.10g}" if isinstance(item, float) else str(item)


def _portable(path: str, home: Path) -> str:
    """Relative to the output, so that the repository can move; absolute if they share nothing."""
    if is_url(path):
        return public_url(path)
    path, start = os.path.abspath(path), os.path.abspath(home)
    return path if os.path.commonpath([path, start]) == os.sep else os.path.relpath(path, start)
