"""Write deployments' files, unless that would lose someone's work."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_tune.commands.deployments import Deployment
from vllm_tune.errors import TuneError
from vllm_tune.formats.compare import Change, compare, options_to_keep
from vllm_tune.formats.sets import tidy
from vllm_tune.formats.writer import locked, write_all

LONGEST_DIFF_LINES = 60


def pending_changes(deployments: Sequence[Deployment]) -> list[tuple[Deployment, Change]]:
    return [(d, change) for d in deployments for change in compare(d.files, d.folder)]


def save(
    deployments: Sequence[Deployment],
    force: bool,
    also: Mapping[Path, str] = {},
    removes: bool = True,
) -> list[tuple[Deployment, Change]]:
    """Returns what differed on disk. `also` is written with the rest, unchecked."""
    with locked(deployment.folder / "config.yml" for deployment in deployments):
        pending = pending_changes(deployments)
        if refusals := [_refusal(*item) for item in pending if not force and item[1].objection]:
            raise TuneError(
                "\n".join(refusals), "Nothing was written. Use --force to overwrite.", "edited-file"
            )
        changes = {c.path: c.new for _, c in pending if removes or c.new is not None}
        write_all({**changes, **also})
        touched = {id(d): {path.parent for path in d.files} for d in deployments}
        for deployment, change in pending:
            touched[id(deployment)].add(change.path.parent)
        for deployment in deployments:
            tidy(deployment.folder, touched[id(deployment)])
    return pending


def _refusal(deployment: Deployment, change: Change) -> str:
    lines = [f"{change.path} {change.objection}", *change.diff().splitlines()[:LONGEST_DIFF_LINES]]
    name = next(name for name, path in deployment.paths.items() if path == change.path)
    if os.path.basename(name) in ("config.yml", "env.sh"):
        options = options_to_keep(change, name.endswith(".sh"), deployment.plan.table)
        lines += [f"To keep its values, add: {' '.join(options)}"] if options else []
    return "\n".join(lines)
