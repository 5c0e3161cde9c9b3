"""Lint every vLLM launch under some paths."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vllm_tune.commands.inputs import Inputs, Target
from vllm_tune.commands.lint.discover import Candidate, discover
from vllm_tune.commands.lint.findings import (
    file_findings,
    launch_findings,
    launches_of,
    unreadable,
    unsilenced,
)
from vllm_tune.commands.lint.fix import fixed_texts
from vllm_tune.commands.option import several, switch
from vllm_tune.commands.options import AnyPath, TargetOptions, writing
from vllm_tune.documents.text import read_text
from vllm_tune.errors import TuneError, UsageError
from vllm_tune.formats.launches.editor import as_saved
from vllm_tune.formats.launches.recognise import Format
from vllm_tune.formats.launches.survey import Survey, env_beside, survey
from vllm_tune.formats.sets import MixedSets
from vllm_tune.formats.writer import locked, write_all
from vllm_tune.rules.finding import Finding


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CheckOptions(TargetOptions):
    paths: AnyPath | Sequence[AnyPath] = writing(
        "PATH", "files, folders to search, or - for standard input", several, (), is_positional=True
    )
    fix: bool = writing("", "apply the repairs that are certain", switch, False)


class CheckResult(NamedTuple):
    findings: tuple[Finding, ...]
    launches: int
    files: int
    fixed: tuple[Path, ...]
    # The releases that the launches were checked for.
    vllm_version: str


class Checked(NamedTuple):
    findings: Sequence[Finding]
    survey: Survey | None = None
    # What tells each launch from every other, and its release.
    launches: Mapping[object, str] = {}


def check(options: CheckOptions) -> CheckResult:
    """Lint the vLLM launches in files and folders. Needs no network."""
    target, paths = Inputs().target(options, online=False), several(options.paths)
    if options.fix and "-" in paths:
        raise UsageError("--fix cannot change standard input", "Name the file.")
    files = discover(paths)
    if fixed := _fix(files, target) if options.fix else ():
        files = discover(paths)
    checked = list(_check_all(files, target))
    launches = {key: release for file in checked for key, release in file.launches.items()}
    findings = dict.fromkeys(finding for file in checked for finding in file.findings)
    if not (launches or findings or any(file.is_named for file in files)):
        raise TuneError(f"no vLLM launch was found in {', '.join(paths)}", "Name the files.")
    return CheckResult(
        findings=tuple(sorted(findings, key=lambda finding: (finding.path, finding.line))),
        launches=len(launches),
        files=len(files),
        fixed=fixed,
        vllm_version=", ".join(sorted(set(launches.values()))) or target.table.label,
    )


def _check_all(files: Sequence[Candidate], target: Target) -> Iterator[Checked]:
    """A config that a command names is judged with that command, which may complete it."""
    mixed_sets = MixedSets()
    read: dict[str, frozenset[str]] = {}
    for file in sorted(files, key=lambda file: file.format is Format.CONFIG):
        others = read.get(file.path) if file.format is Format.CONFIG else None
        if others and env_beside(file.path, file.text) in (None, *others):
            continue
        checked = _check(file, target, mixed_sets)
        if checked.survey and any(found.config for found in checked.survey.launches):
            paths = frozenset(checked.survey.files.texts)
            read |= dict.fromkeys(paths, paths)
        yield checked._replace(launches={}) if others else checked


def _check(file: Candidate, target: Target, mixed_sets: MixedSets) -> Checked:
    """An unreadable file is one finding, and does not stop the others from being checked."""
    try:
        if file.error:
            raise file.error
        found = survey(file.path, file.text, file.format)
        findings = list(file_findings(found, mixed_sets))
        launches: dict[object, str] = {}
        turns: Counter[object] = Counter()  # a loop starts several at one place
        for read, own in launches_of(found, target):
            findings += launch_findings(read, own)
            turns[read.launch.place] += 1
            launches[read.launch.place, turns[read.launch.place]] = own.table.label
    except TuneError as error:
        finding = unreadable(file.path, error, file.text)
        return Checked(list(unsilenced([finding], {finding.path or "": file.text})))
    if file.is_named and not (launches or findings):
        message = "this file has no vLLM launch, so nothing in it was checked"
        findings.append(Finding("not-read", "note", None, message, "", found.path, 1))
    return Checked(list(unsilenced(findings, found.files.texts)), found, launches)


def _fix(files: Sequence[Candidate], target: Target) -> tuple[Path, ...]:
    with locked(Path(file.path) for file in files if not file.error):
        drafts: Mapping[str, str] = {}
        recoded = set()
        # They are read again under the lock, as another run may just have changed them.
        current = [
            file if file.error else file._replace(text=read_text(file.path)) for file in files
        ]
        for findings, found, _ in _check_all(current, target):
            drafts = fixed_texts(found, target, findings, drafts) if found else drafts
            recoded |= {f.path or "" for f in findings if f.code == "file-encoding"}
        plain = {Path(path): drafts.get(path) or read_text(path) for path in recoded}
        texts: dict[Path, str | bytes] = {**as_saved(drafts), **plain}
        write_all(texts)
    return tuple(texts)
