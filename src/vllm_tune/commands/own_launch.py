"""The launch in a user's own file, and what of it cannot go into config.yml and env.sh."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from vllm_tune.errors import TuneError
from vllm_tune.formats.launches.found import Found, Kind
from vllm_tune.formats.launches.meaning import Meaning
from vllm_tune.formats.launches.survey import Survey
from vllm_tune.formats.origins import read_remarks
from vllm_tune.formats.seal import read_seal
from vllm_tune.formats.shell import check_variables
from vllm_tune.settings.launch import Launch, Setting
from vllm_tune.settings.placeholders import unmark
from vllm_tune.settings.secrets import redact

MOST_LISTED = 20


def choose(survey: Survey, given: Mapping[str, str], number: int | None) -> tuple[Survey, Found]:
    """The values of `--var` may decide which launch a script reaches."""
    survey = survey.again(given) if given else survey
    launches = survey.launches
    if not launches:
        where = f"line {survey.unread.line} could not be followed" if survey.unread else ""
        raise TuneError(
            f"{survey.path} has no `vllm serve` launch that we can read{where and f'; {where}'}",
            "Give a recipe, a config, or a script, manifest or unit that starts vLLM.",
        )
    if (number is None and len(launches) == 1) or (number and number <= len(launches)):
        return survey, launches[(number or 1) - 1]
    places = (survey.files.place(found.at).line for found in launches[:MOST_LISTED])
    choices = ", ".join(f"{index} (line {line})" for index, line in enumerate(places, 1))
    raise TuneError(
        f"{survey.path} has {len(launches)} launch(es)", f"Pick one with --launch: {choices}."
    )


def with_origins(read: Meaning) -> Launch:
    """A config of ours, and its env.sh, say in comments where each value came from."""
    launch, config = read.launch, read.found.config
    if not config:
        return launch
    others = (text for text in read.files.texts.values() if text != config.text)
    remarks = [*read_remarks(config.text, is_env=False)]
    remarks += (
        remark
        for text in others
        for remark in read_remarks(text, is_env=True)
        if remark.key.isupper() or remark.key in launch.env
    )
    settings = {(s.is_variable, s.key): s for s in launch.settings}
    for key, is_variable, origin, reason, was in remarks:
        positive = key.removeprefix("no-")  # a file spells a switch that is off as `no-key`
        key = positive if launch.flags.get(positive) is False else key
        old = settings.get((is_variable, key), Setting(key, None, is_variable=is_variable))
        if key not in read.arguments.spans:
            settings[is_variable, key] = old._replace(reason=reason, origin=origin, was=was)
    return replace(launch, settings=tuple(settings.values()))


def is_ours(read: Meaning) -> bool:
    """Whether we wrote all of it, and so have judged its values before."""
    return all((seal := read_seal(text)) and seal.is_intact for text in read.files.texts.values())


def require_sound(read: Meaning, is_moving: bool) -> None:
    """What is unknown can stay where it is, but cannot move to other files."""
    if is_moving:
        check_variables(read.launch.env, read.files.place(0).path)
    for doubt in read.doubts:
        if doubt.kind is Kind.BROKEN or (doubt.kind is Kind.UNKNOWN and is_moving):
            raise read.files.error(doubt.at, redact(doubt.message), doubt.fix)


def left_behind(read: Meaning) -> Iterator[str]:
    for doubt in read.doubts:
        path, line = read.files.place(doubt.at)
        mended = " It was read as it was meant." if doubt.kind is Kind.MENDED else ""
        yield redact(f"{path}, line {line}: {unmark(doubt.message)}.{mended}")
