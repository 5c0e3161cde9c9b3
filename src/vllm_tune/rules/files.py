"""What goes wrong between a file and vLLM: YAML's traps, and secrets."""

import os
from collections.abc import Iterator

from vllm_tune.formats.config_file import TRAPS, Reading
from vllm_tune.formats.launches.meaning import Meaning
from vllm_tune.formats.seal import read_seal
from vllm_tune.rules.finding import Problem, RuleSet, Severity
from vllm_tune.settings.launch import show
from vllm_tune.settings.placeholders import names_in
from vllm_tune.settings.withholding import scrub

RULES: RuleSet[Meaning] = RuleSet("Files")


def _trapped(read: Meaning, code: str, fix: str) -> Iterator[Problem]:
    for reading in read.readings:
        if reading.trap == code:
            opposite = f"no-{reading.key}" if reading.value is False else reading.key
            advice = fix.format(key=reading.key, switch=opposite, value=show(reading.value)[:60])
            message = f"{reading.entry.key}: {TRAPS[code]}"
            yield Problem(reading.key, message, advice, place=read.files.place(reading.entry.at))


@RULES.rule("error")
def not_a_mapping(read: Meaning) -> Iterator[Problem]:
    """The file is empty, holds only comments, or is not a mapping. vLLM's parser crashes."""
    if read.found.config and read.found.config.entries is None:
        message = "the config holds no mapping of flags"
        yield Problem(None, message, "Write one `flag: value` a line.")


@RULES.rule("error")
def dropped_false(read: Meaning) -> Iterator[Problem]:
    """`vllm serve` drops `key: false`, so a feature that is on by default stays on.
    Write `no-key: true`. Fixable."""
    return _trapped(read, "dropped-false", "Write `{switch}: true`.")


@RULES.rule("error")
def quoted_boolean(read: Meaning) -> Iterator[Problem]:
    """`key: "true"` becomes `--key true`, and vLLM takes `true` for the model's name or
    refuses it. Fixable."""
    return _trapped(read, "quoted-boolean", "Write `{switch}: true`, without quotes.")


@RULES.rule("error")
def null_value(read: Meaning) -> Iterator[Problem]:
    """An empty or null value reaches vLLM as the text `None`, which this flag does not
    take to mean unset."""
    return _trapped(read, "null-value", "Give it a value, or remove the line.")


@RULES.rule("error")
def retyped_string(read: Meaning) -> Iterator[Problem]:
    """YAML reads the text as a number or a boolean and changes it: `1.10` is served as
    `1.1`. Fixable."""
    return _trapped(read, "retyped-string", "Put it in quotes.")


@RULES.rule("error")
def list_mismatch(read: Meaning) -> Iterator[Problem]:
    """vLLM passes each list item as `str(item)`, which breaks a list of mappings, a JSON
    array such as `allowed-origins`, and a repeated flag. Fixable."""
    return _trapped(read, "list-mismatch", "Write each value as a JSON string; --fix does that.")


@RULES.rule("error")
def letter_case(read: Meaning) -> Iterator[Problem]:
    """A key has capitals or leading dashes, which vLLM refuses. Fixable."""
    return _trapped(read, "letter-case", "Write `{key}`.")


@RULES.rule("error")
def duplicate_key(read: Meaning) -> Iterator[Problem]:
    """A flag is set twice, perhaps in two spellings, and the first value is lost without
    a word. A warning when both agree."""
    earlier: dict[str, Reading] = {}
    for reading in read.readings:
        adds = "." in reading.entry.key or "=" in reading.entry.key
        first = earlier.setdefault(reading.entry.key if adds else reading.key, reading)
        if first is not reading:
            line, place = read.files.place(first.entry.at).line, read.files.place(reading.entry.at)
            message = f"{reading.key} is also set on line {line}; the last one wins"
            severity: Severity | None = "warning" if first.value == reading.value else None
            yield Problem(reading.key, message, "Keep one.", severity, place)


@RULES.rule("error")
def unexpanded_variable(read: Meaning) -> Iterator[Problem]:
    """Nothing expands `$NAME` in YAML, so vLLM gets the dollar sign and the name. A
    warning where it is only part of a longer text."""
    for reading in read.readings:
        if read.found.config and (names := names_in(reading.value)):
            is_text = read_seal(read.found.config.text) or len(str(reading.value).split()) > 3
            message = f"{reading.key} holds ${names[0]}, which vLLM does not expand"
            fix = "Write the value, or pass this flag on the command line."
            place = read.files.place(reading.entry.at)
            yield Problem(reading.key, message, fix, "warning" if is_text else None, place)


@RULES.rule("error")
def secret_in_file(read: Meaning) -> Iterator[Problem]:
    """An API key, token or password is written in a file that goes into git. A `.env` file is
    taken to stay out of it."""
    for setting in read.launch.settings:
        words = read.arguments.spans.get(setting.key, ())
        value = read.found.words[words[-1].stop - 1] if words else None
        value = read.found.env[setting.key].value if setting.key in read.found.env else value
        place = read.files.place(value.offsets[0]) if value and value.span else setting.place
        is_kept_apart = place and ".env" in os.path.basename(place.path)
        if scrub(setting.key, setting.value) != setting.value and not is_kept_apart:
            fix = "Supply it from the environment (VLLM_API_KEY, HF_TOKEN), and replace the key."
            yield Problem(setting.key, f"{setting.key} holds a secret", fix, place=place)
