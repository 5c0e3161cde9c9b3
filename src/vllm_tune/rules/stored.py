"""The files as they are saved: their encodings, and whether ours belong together."""

import codecs
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_tune.formats.seal import read_seal
from vllm_tune.rules.finding import Problem, RuleSet
from vllm_tune.settings.launch import Place


class Stored(NamedTuple):
    # Every file that one launch was read from.
    texts: Mapping[Path, str]
    configs: Mapping[Path, bytes]
    env_files: Mapping[Path, bytes]
    # Files of the same conversion that are missing, or come from another run.
    strangers: list[Path]


RULES: RuleSet[Stored] = RuleSet("Saved files")


@RULES.rule("warning")
def file_encoding(stored: Stored) -> Iterator[Problem]:
    """A shell keeps the carriage returns and byte-order mark of an `env.sh` saved on
    Windows as part of its names and values, and vLLM cannot read a UTF-16 config. Fixable."""
    for path, data in stored.configs.items():
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            message = "vLLM cannot read a UTF-16 file"
            yield Problem(None, message, "Save it as UTF-8.", "error", Place(str(path), 1))
    for path, data in stored.env_files.items():
        if b"\r" in data or data[:1] in (b"\xef", b"\xff", b"\xfe"):
            message = "a shell would keep this file's carriage returns or byte-order mark"
            fix = "Save it as UTF-8 with LF line ends."
            yield Problem(None, message, fix, place=Place(str(path), 1))


@RULES.rule("error")
def mismatched_pair(stored: Stored) -> Iterator[Problem]:
    """Files that are written together come from different conversions, as after a partial
    commit or a killed run."""
    sets = {path: seal.set_id for path, text in stored.texts.items() if (seal := read_seal(text))}
    first = next(iter(sets), None)
    others = [*(path for path in sets if first and sets[path] != sets[first]), *stored.strangers]
    if others:
        names = ", ".join(dict.fromkeys(map(str, others)))
        fix = "Run the command in its header again."
        yield Problem(
            None, f"this file was not written with {names}", fix, place=Place(str(first), 1)
        )
