"""A recipe's commands, where it gives them as text."""

import re
from collections.abc import Sequence

from vllm_tune.catalogue.recipe import Server
from vllm_tune.documents.traced import Traced, Unreadable
from vllm_tune.errors import TuneError
from vllm_tune.formats.shell import check_variables
from vllm_tune.settings.placeholders import EXPRESSION, UNKNOWN, mark


def read_command(text: str, name: str) -> Server:
    from vllm_tune.formats.launches.found import Kind  # a rendering's `argv` needs no reader
    from vllm_tune.formats.launches.recognise import Format
    from vllm_tune.formats.launches.survey import survey

    read = survey(f"the command in {name}", _continued(text), Format.SHELL, is_remote=True)
    if len(read.launches) != 1:
        raise TuneError(f"{name} must have exactly one `vllm serve` command", "Correct the recipe.")
    (found,) = read.launches
    for doubt in found.doubts:
        if doubt.kind in (Kind.BROKEN, Kind.UNKNOWN):
            raise read.files.error(doubt.at, doubt.message, doubt.fix)
    env = {variable: str(value) for variable, (value, _) in found.env.items()}
    check_variables(env, name)
    return Server(argv=tuple(map(str, found.words)), env=env)


def helper_arguments(command: str, name: str) -> tuple[str, ...]:
    """A helper's command as plain words, so that nothing else in it can run."""
    from vllm_tune.formats.bash import syntax  # most renderings have no helper
    from vllm_tune.formats.bash.expansion import Scope

    try:
        match syntax.parse(Traced(_continued(command))).commands:
            case [syntax.Simple(written)]:
                words = [str(field) for word in written for field in Scope({}, {}).fields(word)]
                if not any(EXPRESSION.search(word) or UNKNOWN.search(word) for word in words):
                    return tuple(words)
    except Unreadable as fault:
        raise TuneError(f"{name}: in a helper's command, {fault.problem}", fault.fix) from None
    raise TuneError(f"{name}: a helper must have exactly one command", "Correct the recipe.")


def _continued(command: str) -> str:
    """It is one command, so under `command: |` a line of flags goes on from the line before."""
    return re.sub(r"(?<![\\\s])[ \t]*\n(?=\s*-)", " \\\\\n", command)


def marked(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(mark, words))
