"""The command that each stage of a Dockerfile starts."""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from vllm_tune.documents.text import parse_json
from vllm_tune.documents.traced import Traced, joined
from vllm_tune.documents.yaml_nodes import documents
from vllm_tune.errors import TuneError
from vllm_tune.formats.bash.expansion import Binding, Scope
from vllm_tune.formats.bash.words import split_words
from vllm_tune.formats.launches.files import Open, View, container_view
from vllm_tune.formats.launches.found import Found, TextSlot, Variable
from vllm_tune.formats.launches.reader import Reader

# Docker drops comment lines, also between continued ones, and then joins those.
CONTINUATION = r"(?m)^[ \t]*#.*\n|\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*"
INSTRUCTION = re.compile(r"(?m)^[ \t]*([A-Za-z]+)[ \t]+(.*)")
DOCUMENT = re.compile(r"""(?m)(<<-?(["']?)(\w+)\2.*\n)((?:.*\n){0,2000}?)\t*\3$""")
# Where `COPY <<EOF path` and `RUN cat > path <<EOF` put their text.
DOCUMENT_TARGET = re.compile(r"(?:^(?:--\S+ +)*<<\S+ +|\bcat +(?:<<\S+ +)?> *)(\S+)")


class Stage(NamedTuple):
    base: Found
    entrypoint: list[Traced] | None = None
    command: Sequence[Traced] = ()
    mounts: Mapping[str, Open] = {}
    folder: str = ""
    # The stage's own last ENTRYPOINT or CMD.
    starts_at: int | None = None


def read_dockerfile(reader: Reader, text: Traced, context: View) -> None:
    for stage in _stages(reader, text, context):
        if stage.starts_at is not None:
            base = stage.base.with_slots(TextSlot(stage.starts_at, "ENV ", "\n"))
            view = container_view(stage.mounts, stage.folder)
            reader.container(stage.entrypoint, stage.command, base, view)


def _stages(reader: Reader, source: Traced, context: View) -> Iterator[Stage]:
    scope, stage, name = Scope({}, reader.given), Stage(Found()), ""
    named: dict[str, Stage] = {}
    bodies = {
        source.offsets[m.start()]: (source.group(m, 4), bool(m[2]))
        for m in DOCUMENT.finditer(source)
    }
    text = source.sub(DOCUMENT, lambda match: source.group(match, 1)).sub(
        CONTINUATION, lambda _: ""
    )
    for line in INSTRUCTION.finditer(text):
        keyword, rest = line[1].upper(), text.group(line, 2)
        if not (keyword == "RUN" and ">" in rest):  # that may write the script which it starts
            reader.understand(rest)
        if keyword == "FROM":
            yield named.setdefault(name, stage)
            words = [str(scope.text(word)) for word in split_words(rest) if word[:2] != "--"]
            image, *alias = words or [""]
            stage = named.get(image.lower(), Stage(Found(image=str(image))))._replace(
                starts_at=None
            )
            name = alias[-1].lower() if alias else f"#{len(named)}"
        elif keyword in ("ARG", "ENV"):
            variables = _variables(rest, scope, has_default=keyword == "ARG")
            for key, variable in variables.items():
                scope.bind(key, Binding((variable.value,)))
            if keyword == "ENV":
                stage = stage._replace(base=stage.base.with_env(variables))
        elif keyword == "ENTRYPOINT":
            command = [] if stage.starts_at is None else stage.command  # it drops the image's CMD
            at = text.offsets[line.start(1)]
            stage = stage._replace(entrypoint=_command(rest), command=command, starts_at=at)
        elif keyword == "CMD":
            at = text.offsets[line.start(1)] if stage.starts_at is None else stage.starts_at
            stage = stage._replace(command=_command(rest), starts_at=at)
        elif keyword == "WORKDIR":
            stage = stage._replace(folder=posixpath.join(stage.folder, scope.text(rest)))
        elif (target := DOCUMENT_TARGET.search(rest)) and (
            body := bodies.get(rest.offsets[rest.find("<<")])
        ):
            mount = {posixpath.join(stage.folder, target[1]): {"": scope.document(*body)}.get}
            stage = stage._replace(mounts={**stage.mounts, **mount})
        elif keyword in ("COPY", "ADD") and "--from" not in rest:
            stage = stage._replace(mounts={**stage.mounts, **_copies(rest, stage.folder, context)})
    yield stage


def _variables(rest: Traced, scope: Scope, has_default: bool) -> dict[str, Variable]:
    if not has_default and (old_form := re.match(r"(\w+)[ \t]+", rest)):
        return {old_form[1]: Variable(scope.text(rest.cut(old_form.end())), rest.extent)}
    # Docker runs no command here, so `$(...)` and backticks are text.
    words = split_words(
        rest.sub(r"\\.|`|\$(?=\()", lambda m: m[0] if len(m[0]) > 1 else f"\\{m[0]}")
    )
    names = ((word.partition("=")[0], word) for word in words if "=" in word)
    return {
        name: Variable(scope.text(word.cut(len(name) + 1)), word.extent)
        for name, word in names
        if not (has_default and name in scope.given)
    }


def _command(rest: Traced) -> list[Traced]:
    """A JSON array of strings is run as it is, and anything else by a shell."""
    with contextlib.suppress(TuneError):
        if isinstance(parse_json(rest, ""), list):
            spaced = rest.sub("\t", lambda _: " ")
            return [item.text for item in documents(spaced, "")[0].items()]
    return [Traced("/bin/sh", extent=rest.extent), Traced("-c"), joined([rest])]


def _copies(rest: Traced, folder: str, context: View) -> dict[str, Open]:
    *sources, target = [word for word in re.findall(r'[^\s",\[\]]+', rest) if word[:2] != "--"] or [
        ""
    ]
    target = posixpath.join(folder, target)
    inside = {posixpath.join(target, posixpath.basename(source)): source for source in sources}
    places = {**inside, **dict.fromkeys([target] if sources else [], "".join(sources[:1]))}
    return {place: context.mounted(source) for place, source in places.items()}
