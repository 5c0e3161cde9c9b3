"""Make the repairs whose meaning is certain, and leave every other byte alone."""

from collections.abc import Collection, Mapping, Sequence

from vllm_tune.commands.inputs import Target
from vllm_tune.commands.lint.findings import launches_of
from vllm_tune.formats.config_file import TRAPS
from vllm_tune.formats.launches.editor import Editor
from vllm_tune.formats.launches.meaning import Meaning
from vllm_tune.formats.launches.recognise import Evidence, Format, config_evidence
from vllm_tune.formats.launches.survey import Survey
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Setting
from vllm_tune.settings.repairs import repair

FIXABLE = {"unknown-flag", "unknown-nested-key", "invalid-value", *TRAPS} - {"null-value"}


def fixed_texts(
    survey: Survey, target: Target, findings: Collection[Finding], drafts: Mapping[str, str]
) -> Mapping[str, str]:
    """`drafts` with the repairs for these findings. One that cannot be made stays a finding."""
    reported = {(f.key, f.path, f.line) for f in findings if f.code in FIXABLE}
    text = survey.files.texts[survey.path]
    is_doubtful = (
        survey.format is Format.CONFIG and config_evidence(survey.path, text) < Evidence.FAIR
    )
    if not reported or is_doubtful:
        return drafts
    launches = [(read, own.table) for read, own in launches_of(survey, target)]
    wanted = [_repairs(read, table, reported) for read, table in launches]
    editor = Editor(survey, [table for _, table in launches], wanted, drafts)
    editor.apply()
    return editor.drafts


def _repairs(read: Meaning, table: FlagTable, reported: Collection[object]) -> Sequence[Setting]:
    keys = [reading.key for reading in read.readings]
    # Of a key that is set twice, or in parts, only its author knows what should stay.
    tangled = {r.key for r in read.readings if keys.count(r.key) > 1}
    decided = [s for s in repair(read.launch, table).decisions.values() if s.key not in tangled]
    reasons = {s.reason for s in decided if s.place and (s.key, *s.place) in reported}
    is_new = {s.key for s in decided if not s.place}
    return [
        s
        for s in decided
        if s.reason in reasons and (s.key in is_new or (s.place and (s.key, *s.place) in reported))
    ]
