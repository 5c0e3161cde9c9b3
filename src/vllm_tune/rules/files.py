"""What goes wrong between a file and vLLM: YAML's traps, encodings, secrets and seals."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_tune.formats.config_file import TRAPS, Reading
from vllm_tune.rules.finding import Problem, RuleSet, Severity
from vllm_tune.settings.launch import Launch, show
from vllm_tune.settings.placeholders import map_text, mark, names_in
from vllm_tune.settings.secrets import secret_decisions


class Files(NamedTuple):
    # None when the config is not a mapping.
    readings: Sequence[Reading] | None
    launch: Launch
    config_bytes: bytes
    env_bytes: bytes = b""
    # The sets that the config and its env.sh say they were written in, if any.
    set_ids: tuple[str | None, str | None] = (None, None)


RULES: RuleSet[Files] = RuleSet("Files")
# Stands for the whole env.sh where a finding has no variable.
ENV_FILE = "env.sh"


def _trapped(files: Files, code: str, fix: str) -> Iterator[Problem]:
    for reading in files.readings or ():
        if reading.trap == code:
            opposite = f"no-{reading.key}" if reading.value is False else reading.key
            advice = fix.format(key=reading.key, switch=opposite, value=show(reading.value)[:60])
            message = f"{reading.entry.key}: {TRAPS[code]}"
            yield Problem(reading.key, message, advice, line=reading.entry.line)


@RULES.rule("error")
def not_a_mapping(files: Files) -> Iterator[Problem]:
    """The file is empty, holds only comments, or is not a mapping. vLLM's parser crashes."""
    if files.readings is None:
        yield Problem(None, "the file holds no mapping of flags", "Write one `flag: value` a line.")


@RULES.rule("error")
def dropped_false(files: Files) -> Iterator[Problem]:
    """`vllm serve` drops `key: false`, so a feature that is on by default stays on.
    Write `no-key: true`. Fixable."""
    return _trapped(files, "dropped-false", "Write `{switch}: true`.")


@RULES.rule("error")
def quoted_boolean(files: Files) -> Iterator[Problem]:
    """`key: "true"` becomes `--key true`, and vLLM takes `true` for the model's name or
    refuses it. Fixable."""
    return _trapped(files, "quoted-boolean", "Write `{switch}: true`, without quotes.")


@RULES.rule("error")
def null_value(files: Files) -> Iterator[Problem]:
    """An empty or null value reaches vLLM as the text `None`, which this flag does not
    take to mean unset."""
    return _trapped(files, "null-value", "Give it a value, or remove the line.")


@RULES.rule("error")
def retyped_string(files: Files) -> Iterator[Problem]:
    """YAML reads the text as a number or a boolean and changes it: `1.10` is served as
    `1.1`. Fixable."""
    return _trapped(files, "retyped-string", "Put it in quotes.")


@RULES.rule("error")
def list_mismatch(files: Files) -> Iterator[Problem]:
    """vLLM passes each list item as `str(item)`, which breaks a list of mappings, a JSON
    array such as `allowed-origins`, and a repeated flag. Fixable."""
    return _trapped(files, "list-mismatch", "Write each value as a JSON string; --fix does that.")


@RULES.rule("error")
def letter_case(files: Files) -> Iterator[Problem]:
    """A key has capitals or leading dashes, which vLLM refuses. Fixable."""
    return _trapped(files, "letter-case", "Write `{key}`.")


@RULES.rule("error")
def duplicate_key(files: Files) -> Iterator[Problem]:
    """A flag is set twice, perhaps in two spellings, and the first value is lost without
    a word. A warning when both agree."""
    earlier: dict[str, Reading] = {}
    for reading in files.readings or ():
        adds = "." in reading.entry.key or "=" in reading.entry.key
        first = earlier.setdefault(reading.entry.key if adds else reading.key, reading)
        if first is not reading:
            message = f"{reading.key} is also set on line {first.entry.line}; the last one wins"
            severity: Severity | None = "warning" if first.value == reading.value else None
            yield Problem(reading.key, message, "Keep one.", severity, reading.entry.line)


@RULES.rule("error")
def unexpanded_variable(files: Files) -> Iterator[Problem]:
    """Nothing expands `$NAME` in YAML, so vLLM gets the dollar sign and the name. A
    warning where it is only part of a longer text."""
    for reading in files.readings or ():
        marked = map_text(mark, reading.value)
        if names := names_in(marked):
            is_text = files.set_ids[0] or len(str(reading.value).split()) > 3
            message = f"{reading.key} holds ${names[0]}, which vLLM does not expand"
            fix = "Write the value, or pass this flag on the command line."
            yield Problem(
                reading.key, message, fix, "warning" if is_text else None, reading.entry.line
            )


@RULES.rule("error")
def secret_in_file(files: Files) -> Iterator[Problem]:
    """An API key, token or password is written in a file that goes into git."""
    launch = files.launch
    marked = Launch.of(map_text(mark, dict(launch.flags)), launch.env)
    for decision in secret_decisions(marked):
        value = (marked.env if decision.is_variable else marked.flags).get(decision.key)
        is_looked_up = names_in(value) or re.match(r"\$[({]|`", str(value))
        if value is not None and value != decision.value and not is_looked_up:
            fix = "Supply it from the environment (VLLM_API_KEY, HF_TOKEN), and replace the key."
            yield Problem(decision.key, f"{decision.key} holds a secret", fix)


@RULES.rule("warning")
def file_encoding(files: Files) -> Iterator[Problem]:
    """A shell keeps the carriage returns and byte-order mark of an `env.sh` saved on
    Windows as part of its names and values, and vLLM cannot read a UTF-16 config. Fixable."""
    if files.config_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        yield Problem(None, "vLLM cannot read a UTF-16 file", "Save it as UTF-8.", "error")
    if b"\r" in files.env_bytes or files.env_bytes[:1] in (b"\xef", b"\xff", b"\xfe"):
        message = "a shell would keep this file's carriage returns or byte-order mark"
        yield Problem(ENV_FILE, message, "Save it as UTF-8 with LF line ends.")


@RULES.rule("error")
def mismatched_pair(files: Files) -> Iterator[Problem]:
    """`config.yml` and `env.sh` come from different conversions, as after a partial
    commit or a killed run."""
    if all(files.set_ids) and files.set_ids[0] != files.set_ids[1]:
        message = "this file and its env.sh were not written together"
        yield Problem(None, message, "Run the command in its header again.")
