"""Write deployments' files, unless that would lose someone's work."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_tune.commands.deployments import Deployment
from vllm_tune.errors import TuneError
from vllm_tune.formats.compare import Change, compare, options_to_keep
from vllm_tune.formats.writer import locked, write_all

LONGEST_DIFF_LINES = 60


def pending_changes(deployments: Sequence[Deployment]) -> list[tuple[Deployment, Change]]:
    return [(d, change) for d in deployments for change in compare(d.files, d.folder)]


def save(
    deployments: Sequence[Deployment], force: bool, also: Mapping[Path, str] = {}
) -> list[tuple[Deployment, Change]]:
    """Returns what changed on disk. `also` is written with the rest, unchecked."""
    with locked(path for deployment in deployments for path in deployment.paths.values()):
        pending = pending_changes(deployments)
        if refusals := [_refusal(*item) for item in pending if not force and item[1].objection]:
            raise TuneError(
                "\n".join(refusals), "Nothing was written. Use --force to overwrite.", "edited-file"
            )
        # A set is written whole, which also clears away what a killed run left beside it.
        stale = {id(deployment): deployment for deployment, _ in pending}.values()
        files = {path: text for deployment in stale for path, text in deployment.files.items()}
        write_all({**files, **{change.path: change.new for _, change in pending}, **also})
    return pending


def _refusal(deployment: Deployment, change: Change) -> str:
    lines = [f"{change.path} {change.objection}", *change.diff().splitlines()[:LONGEST_DIFF_LINES]]
    name = next(name for name, path in deployment.paths.items() if path == change.path)
    if os.path.basename(name) in ("config.yml", "env.sh"):
        options = options_to_keep(change, name.endswith(".sh"), deployment.plan.table)
        lines += [f"To keep its values, add: {' '.join(options)}"] if options else []
    return "\n".join(lines)
