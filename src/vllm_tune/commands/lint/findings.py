"""The findings of one file: those of its text, and those of each launch in it."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from vllm_tune.catalogue.recipe import Recipe
from vllm_tune.commands.inputs import Target
from vllm_tune.commands.inspect import judge, misreadings, placed
from vllm_tune.documents.text import read_bytes
from vllm_tune.errors import TuneError
from vllm_tune.formats.launches.meaning import Meaning, meaning, stated_release, written_for
from vllm_tune.formats.launches.survey import STANDARD_INPUT, Survey
from vllm_tune.formats.seal import read_seal
from vllm_tune.formats.sets import MixedSets
from vllm_tune.rules import stored
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.flags import load_table
from vllm_tune.settings.placeholders import unmark

SILENCE = re.compile(r"#\s*vllm-tune:\s*ignore(-file)?[ =\[]+([\w, -]+)", re.IGNORECASE)
WHOLE_FILE = 0
NOT_READ_FIX = "Check the command or manifest that it gives: `helm template . | vllm-tune check -`."


def launches_of(survey: Survey, target: Target) -> Iterator[tuple[Meaning, Target]]:
    for found in survey.launches:
        own = target.for_release(stated_release(found, survey.files))
        yield meaning(found, survey.files, own.table), own


def launch_findings(read: Meaning, target: Target) -> Iterator[Finding]:
    evaluation = judge(read.launch, Recipe("", ()), target)
    own = evaluation.findings
    if evaluation.scenario.has_target:
        from vllm_tune.search.fixes import advised  # without a target, check loads no engine

        own = advised(evaluation)
    findings = [*misreadings(read), *(f for f in own if not _was_reported(f, read))]
    if gap := evaluation.scenario.model_gap:
        message = f"the fit is unverified: {unmark(gap.cause)}"
        findings.append(Finding("fit-unverified", "note", "model", message, gap.next_step))
    return (placed(finding, read.launch) for finding in findings)


def _was_reported(finding: Finding, read: Meaning) -> bool:
    """By `convert`, as it wrote a recipe's variable into a file that nobody has edited since."""
    setting = read.launch.find(finding.key or "")
    if (finding.code, finding.severity) != ("unknown-variable", "warning") or not (
        setting and setting.place
    ):
        return False
    text = read.files.texts[setting.place.path]
    seal, release = read_seal(text), written_for(text)
    return bool(seal and seal.is_intact and setting.key not in load_table(release).variables)


def file_findings(survey: Survey, mixed_sets: MixedSets) -> Iterator[Finding]:
    if place := survey.unread:
        message = "this seems to start vLLM, in a way that was not read"
        yield Finding("not-read", "warning", None, message, NOT_READ_FIX, *place)
    if survey.launches and survey.path != STANDARD_INPUT:
        configs = {survey.files.place(f.config.text.at).path for f in survey.launches if f.config}
        texts = {Path(path): text for path, text in survey.files.texts.items()}
        sourced = [path for path in list(texts)[1:] if path.match("*env*.sh")]
        saved = stored.Stored(
            texts=texts,
            configs={Path(path): read_bytes(path) for path in configs},
            env_files={path: read_bytes(path) for path in sourced},
            strangers=[other for file in texts.items() for other in mixed_sets.strangers(*file)],
        )
        yield from stored.RULES.check(saved)


def unreadable(path: str, error: TuneError, text: str = "") -> Finding:
    line = re.search(r"line (\d+)", error.cause)
    place = (STANDARD_INPUT if path == "-" else path, int(line[1]) if line else 1)
    if re.search(r"\{\{-?\s*[.$a-z]|\{%", text) and not text.startswith("#!"):
        message = "this template mentions vLLM, and was not read"
        return Finding("not-read", "warning", None, message, NOT_READ_FIX, *place)
    return Finding("unreadable", "error", None, error.cause, error.next_step, *place)


def unsilenced(findings: Iterable[Finding], texts: Mapping[str, str]) -> Iterator[Finding]:
    silenced = functools.cache(lambda path: _silenced(texts.get(path, "")))
    for finding in findings:
        places = {(WHOLE_FILE, finding.code), (finding.line, finding.code)}
        if places.isdisjoint(silenced(finding.path)):
            yield finding


def _silenced(text: str) -> set[tuple[int, str]]:
    """A comment silences its own line, the next if it stands alone, or with `ignore-file` all."""
    silenced: set[tuple[int, str]] = set()
    for number, line in enumerate(text.split("\n") if SILENCE.search(text) else (), 1):
        for match in SILENCE.finditer(line):
            own = number if line[: match.start()].strip() else number + 1
            codes = re.split(r"[, ]+", match[2].lower())
            silenced.update((WHOLE_FILE if match[1] else own, code) for code in codes)
    return silenced
