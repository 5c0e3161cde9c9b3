"""What a launch's words, keys and variables mean to one release of vLLM."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vllm_tune.formats.config_file import Entry, Reading, read_entry, to_config
from vllm_tune.formats.launches.files import Files
from vllm_tune.formats.launches.found import Doubt, Found, Kind
from vllm_tune.settings.argv import Arguments, read_arguments
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch, Origin, Setting, variable
from vllm_tune.settings.placeholders import fill, is_deferred, map_text, mark, unmark
from vllm_tune.settings.release import parse_version

# Images whose tag is vLLM's own release. Other projects' images count their own.
RELEASE_TAG = re.compile(
    r"(?:^(?!.*lmcache/).*vllm-openai[\w-]*|vllm(?:-[\w-]+)?-release-repo|vllm/vllm-tpu)"
    r":(?:\$\{\w+:?-)?v?(\d{1,4}\.\d{1,4}\.\d{1,4})(?![\d.])"
)
HEADER_RELEASE = re.compile(r"(?m)^# Recipe: .*, for vLLM (\d[\w.+]*)$")


class Meaning(NamedTuple):
    found: Found
    files: Files
    # Each setting has its place. One that vLLM would misread is as it was meant, and a repair.
    launch: Launch
    arguments: Arguments
    readings: tuple[Reading, ...]
    fields: tuple[Reading, ...]
    doubts: tuple[Doubt, ...]


def stated_release(found: Found, files: Files) -> str | None:
    """From the image's tag, else from the header of a file of ours."""
    if tag := RELEASE_TAG.search(unmark(found.image)):
        return tag[1]
    return next(filter(None, map(written_for, files.texts.values())), None)


def written_for(text: str) -> str | None:
    header = HEADER_RELEASE.search(text, 0, 4096)
    return header[1] if header and parse_version(header[1]) else None


def meaning(
    found: Found,
    files: Files,
    table: FlagTable,
    given: Mapping[str, str] = {},
    as_written: bool = False,
) -> Meaning:
    """As in vLLM, the command line wins over a config file."""

    def read(entry: Entry) -> Reading:
        loaded, written = (
            map_text(lambda text: fill(mark(text), given), value)
            for value in (entry.loaded, entry.written)
        )
        return read_entry(entry._replace(loaded=loaded, written=written), table)

    readings = tuple(map(read, (found.config and found.config.entries) or ()))
    fields = tuple(read(entry)._replace(trap=None) for entry in found.fields)
    arguments = read_arguments(found.words, table)
    places = {reading.key: reading.entry.at for reading in (*readings, *fields)}
    places |= {key: found.words[spans[-1].start].at for key, spans in arguments.spans.items()}
    parts = (to_config(readings, as_written), to_config(fields), arguments.launch)
    settings = {
        s.key: s._replace(
            origin=max(s.origin, Origin.OWN),
            place=files.place(found.at if places[s.key] < 0 else places[s.key]),
        )
        for part in parts
        for s in part.settings
        if not (s.key == "config" and found.config)
    }
    variables = (
        variable(name, text, "", Origin.OWN)._replace(place=files.place(at))
        for name, (text, extent) in found.env.items()
        for at in [extent.start if extent else found.at]
    )
    launch = Launch(
        (*_model_first(settings), *variables),
        preloads=found.preloads,
        image="" if is_deferred(found.image) else found.image,
        resources=found.resources,
        place=files.place(found.at),
    )
    return Meaning(
        found,
        files,
        launch,
        arguments,
        readings,
        fields,
        (*found.doubts, *_doubts(found, arguments)),
    )


def _model_first(settings: Mapping[str, Setting]) -> list[Setting]:
    return sorted(settings.values(), key=lambda setting: setting.key != "model")


def _doubts(found: Found, arguments: Arguments) -> Iterator[Doubt]:
    for index, problem, fix in arguments.faults:
        yield Doubt(Kind.BROKEN, found.words[index].at, problem, fix)
    for word in (found.words[index] for index in arguments.open_words):
        name = re.search(r"\$\{?(\w+)", unmark(word))
        fix = f"Give them with --var {name[1]}=..." if name else "Write them out."
        yield Doubt(
            Kind.UNKNOWN, word.at, f"{word} stands for arguments that only a run would tell", fix
        )
    for key, spans in arguments.spans.items():
        texts = {tuple(found.words[span.start : span.stop]) for span in spans}
        if key in arguments.replaced and len(texts) > 1:
            message = f"--{key} is given again, and vLLM keeps only the last"
            fix = "List the keys after one --api-key." if key == "api-key" else "Keep one."
            yield Doubt(Kind.LOST, found.words[spans[0].start].at, message, fix)
