"""The winner's config and env files, which go beside the input's."""

from pathlib import Path

from vllm_tune.errors import TuneError
from vllm_tune.formats.compare import compare
from vllm_tune.formats.config_yml import comment, render_config
from vllm_tune.formats.scripts import SOURCED, render_env
from vllm_tune.formats.seal import seal_all
from vllm_tune.measure.sweep.space import configured
from vllm_tune.measure.sweep.trial import Candidate
from vllm_tune.rules.evaluation import Evaluation


def tuned_files(
    source: Path, evaluation: Evaluation, winner: Candidate, reason: str, force: bool
) -> dict[Path, str]:
    """Raises if writing them would replace somebody's edits."""
    given, launch = evaluation.launch, configured(evaluation.launch, winner, reason)
    stem = source.stem if "config" in source.stem else f"{source.stem}.config"
    heading = comment(f"{source.name} with the changes that `vllm-tune sweep` measured") + "\n"
    texts = {
        f"{stem}.tuned.yml": heading + render_config(launch, given, evaluation.scenario.release),
        f"{stem.replace('config', 'env', 1)}.tuned.sh": SOURCED
        + heading
        + render_env(launch, given),
    }
    files = {source.with_name(name): text for name, text in seal_all(texts).items()}
    for change in compare(files, source.parent):
        if change.objection and not force:
            raise TuneError(f"{change.path} {change.objection}", "Move it, or use --force.")
    return files
