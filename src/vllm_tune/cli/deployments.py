"""One deployment's options, turned into its plan and its files."""

import argparse
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tune.catalogue.client import is_url
from vllm_tune.cli.inputs import Inputs, changes
from vllm_tune.cli.options import DEPLOYMENT, OUTPUT_FOLDER, Option
from vllm_tune.deploy.files import CONFIG, ENV, header, render_files
from vllm_tune.deploy.plan import Plan, build_plan
from vllm_tune.errors import UsageError
from vllm_tune.formats.seal import seal_all
from vllm_tune.settings.secrets import public_url, safe_assignment


class Deployment(NamedTuple):
    plan: Plan
    folder: Path
    # By name within the set: where each file goes, and its text.
    paths: dict[str, Path]
    texts: dict[str, str]

    @property
    def files(self) -> dict[Path, str]:
        return {self.paths[name]: text for name, text in self.texts.items()}


def plan_deployment(args: argparse.Namespace, inputs: Inputs) -> Plan:
    target = inputs.target(args)
    if target.host and args.emit:
        from vllm_tune.deploy.deployment import host_for

        target = target._replace(host=host_for(args.emit, target.host))
    return build_plan(inputs.recipe(args, target), target, changes(args))


def render_deployment(plan: Plan, args: argparse.Namespace) -> Deployment:
    folder = Path(args.output)
    moved = {
        name: folder / p for name, p in {CONFIG: args.config_out, ENV: args.env_out}.items() if p
    }
    if moved and (args.emit or not plan.is_single):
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
    own = argparse.Namespace(**{**vars(args), "config_out": None, "env_out": None})
    renamed = [f"--config-out={config_path}"] if config_path != CONFIG else []
    renamed += [f"--env-out={env_path}"] if env_path != ENV else []
    heading = header(plan, shlex.join([*_command(own, plan, home), *renamed]))
    texts = render_files(plan, heading, bool(args.emit), config_path, env_path)
    if args.emit:
        texts |= _emitted(plan, args, heading, texts)
    paths = {name: moved.get(name, (folder if name == ENV else home) / name) for name in texts}
    if len(set(paths.values())) < len(paths):
        raise UsageError("--env-out names the serve.sh that this recipe needs", "Use another name.")
    return Deployment(plan, home, paths, seal_all(texts))


def _emitted(
    plan: Plan, args: argparse.Namespace, heading: str, files: dict[str, str]
) -> dict[str, str]:
    from vllm_tune.deploy.deployment import deployment_name
    from vllm_tune.deploy.kubernetes import render_kubernetes
    from vllm_tune.deploy.single_host import render_compose, render_systemd

    name, emitted = deployment_name(plan, args.name), {}
    if "kubernetes" in args.emit:
        emitted["kubernetes.yml"] = f"{heading}\n{render_kubernetes(plan, name, args.image)}"
    if "compose" in args.emit:
        emitted["compose.yml"] = f"{heading}\n{render_compose(plan, name, args.image, files)}"
    if "systemd" in args.emit:
        emitted[f"{name}.service"] = f"{heading}\n{render_systemd(plan, name)}"
    return emitted


def _command(args: argparse.Namespace, plan: Plan, home: Path) -> Iterator[str]:
    """The command that makes the same files, in one order and without credentials."""
    yield from ("vllm-tune", "convert")
    if args.source:
        is_file = os.path.isfile(args.source) or is_url(args.source)
        yield _portable(args.source, home) if is_file else args.source.lower()
    values = {**vars(args), "vllm_version": args.vllm_version or plan.table.label}
    values["var"] = sorted(plan.variables.items())
    if not args.source and not args.no_recipe:  # as chosen, perhaps from menus
        values |= plan.recipe.choices
    for option in (option for group in DEPLOYMENT.values() for option in group):
        if option is not OUTPUT_FOLDER and values[option.dest] != option.settings.get("default"):
            yield from _option_words(option, values[option.dest], home)


def _option_words(option: Option, value: Any, home: Path) -> Iterator[str]:
    if option.is_switch:
        yield f"--{'' if value else 'no-'}{option.name}"
        return
    for item in value if isinstance(value, list) else [value]:
        yield f"--{option.name}"
        if isinstance(item, tuple):
            yield f"{item[0]}={safe_assignment(*item)}"
        elif option.is_path:
            yield _portable(item, home)
        else:
            yield f"{item:.10g}" if isinstance(item, float) else str(item)


def _portable(path: str, home: Path) -> str:
    """Relative to the output, so that the repository can move; absolute if they share nothing."""
    if is_url(path):
        return public_url(path)
    path, start = os.path.abspath(path), os.path.abspath(home)
    return path if os.path.commonpath([path, start]) == os.sep else os.path.relpath(path, start)
