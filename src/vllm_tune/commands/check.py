"""Lint every vLLM launch under some paths."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vllm_tune.commands.inputs import Inputs, Target
from vllm_tune.commands.lint.check import check_config, check_launcher, reporting_errors
from vllm_tune.commands.lint.discover import Found, discover
from vllm_tune.commands.lint.fix import fixed_files
from vllm_tune.commands.option import several, switch
from vllm_tune.commands.options import AnyPath, TargetOptions, writing
from vllm_tune.errors import TuneError
from vllm_tune.formats.writer import locked, write_all
from vllm_tune.rules.finding import Finding


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CheckOptions(TargetOptions):
    paths: AnyPath | Sequence[AnyPath] = writing(
        "PATH", "files, or folders to search", several, (), is_positional=True
    )
    fix: bool = writing("", "apply the repairs that are certain", switch, False)


class CheckResult(NamedTuple):
    findings: tuple[Finding, ...]
    files: int
    fixed: tuple[Path, ...]
    vllm_version: str


def check(options: CheckOptions) -> CheckResult:
    """Lint the vLLM launches in files and folders. Needs no network."""
    target, paths = Inputs().target(options, online=False), several(options.paths)
    if not (found := discover(paths, target.table)):
        raise TuneError(f"no vLLM config was found in {', '.join(paths)}", "Name the files.")
    fixed = _fix([file for file in found if file.is_config], target) if options.fix else ()
    findings = dict.fromkeys(finding for file in found for finding in _check(file, target))
    return CheckResult(tuple(findings), len(found), fixed, target.table.label)


def _check(file: Found, target: Target) -> list[Finding]:
    findings = reporting_errors(
        check_config if file.is_config else check_launcher, file.path, target
    )
    return sorted(findings, key=lambda finding: (finding.path, finding.line))


def _fix(configs: list[Found], target: Target) -> tuple[Path, ...]:
    with locked(Path(file.path) for file in configs):
        texts: dict[Path, str] = {}
        for file in configs:
            texts |= fixed_files(_check(file, target), target.table)
        write_all(texts)
    return tuple(texts)
