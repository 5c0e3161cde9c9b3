"""The winner's config and env files, which go beside the input's."""

from pathlib import Path

from vllm_tune.errors import TuneError
from vllm_tune.output.compare import compare
from vllm_tune.output.config_yml import comment, render_config
from vllm_tune.output.scripts import SOURCED, render_env
from vllm_tune.output.seal import seal_all
from vllm_tune.rules.finding import Subject
from vllm_tune.sweep.space import configured
from vllm_tune.sweep.trial import Candidate


def tuned_files(
    source: Path, subject: Subject, winner: Candidate, reason: str, force: bool
) -> dict[Path, str]:
    """Raises if writing them would replace somebody's edits."""
    given, config = subject.config, configured(subject.config, winner, reason)
    stem = source.stem if "config" in source.stem else f"{source.stem}.config"
    heading = comment(f"{source.name} with the changes that `vllm-tune sweep` measured") + "\n"
    texts = {
        f"{stem}.tuned.yml": heading + render_config(config, given, subject.table),
        f"{stem.replace('config', 'env', 1)}.tuned.sh": SOURCED
        + heading
        + render_env(config, given),
    }
    files = {source.with_name(name): text for name, text in seal_all(texts).items()}
    for change in compare(files, source.parent):
        if change.objection and not force:
            raise TuneError(f"{change.path} {change.objection}", "Move it, or use --force.")
    return files
