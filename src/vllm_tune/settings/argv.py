"""Read `vllm serve` arguments into canonical flags, as vLLM's parser resolves them."""

import re
from collections import deque
from collections.abc import Sequence

from vllm_tune.documents.text import MAX_DEPTH, too_deep
from vllm_tune.errors import TuneError
from vllm_tune.settings.flags import Flag, FlagTable
from vllm_tune.settings.launch import TRUTH, Launch, Origin, Setting, Value, show
from vllm_tune.settings.values import convert, merge, parse_nested

MAX_WORDS = 2000


def looks_like_option(word: str) -> bool:
    return bool(re.match(r"-(?!\d*\.?\d+$).", word, re.DOTALL)) and " " not in word.split("=")[0]


def parse_argv(words: Sequence[str], table: FlagTable) -> Launch:
    """Flags that the release lacks are kept, for repairs and rules to deal with."""
    if len(words) > MAX_WORDS:
        raise TuneError(f"the command has more than {MAX_WORDS:,} words", "Check the source.")
    return _Parser(words, table).parse()


class _Parser:
    def __init__(self, words: Sequence[str], table: FlagTable) -> None:
        self.words = deque(words)
        self.table = table
        self.flags: dict[str, Value] = {}
        self.dotted: dict[str, Value] = {}
        self.repairs: dict[str, str] = {}
        self.positionals: list[str] = []

    def parse(self) -> Launch:
        while self.words:
            word = self.words.popleft()
            if joined := re.fullmatch(r"(--[\w.-]+) +(.+)", word):
                key = self.read_option(joined[1], joined[2])
                self.repairs[key] = "the flag and its value were one word"
            elif looks_like_option(word):
                spelling, equals, value = word.partition("=")
                self.read_option(spelling, value if equals else None)
            else:
                self.positionals.append(word)
        # vLLM appends dotted keys last, so they replace a whole mapping given as JSON.
        for spelling, mapping in self.dotted.items():
            self.flags[self.key_of(spelling)] = mapping
        if len(self.positionals) + ("model" in self.flags) > 1:
            raise TuneError(
                "the command has a word that belongs to no flag, or names two models",
                "Quote values that hold spaces, and name the model once.",
            )
        model = self.positionals[0] if self.positionals else self.flags.pop("model", None)
        flags = self.flags if model is None else {"model": model, **self.flags}
        repairs = (Setting(k, flags[k], why, Origin.REPAIR) for k, why in self.repairs.items())
        return Launch.of(flags).apply(repairs)

    def key_of(self, spelling: str) -> str:
        found = self.table.find(spelling)
        return found[0].name if found else spelling.lstrip("-").replace("_", "-")

    def read_option(self, spelling: str, value: str | None) -> str:
        if "." in spelling and not re.match(r"-[Oq]", spelling):
            return self.read_dotted(spelling, value)
        if spelling.startswith("-O"):
            spelling, value = "--optimization-level", spelling[2:] or value
        found = self.table.find(spelling)
        if not found and (flag := self.table.flags.get(self.key_of(spelling))):
            found = flag, True
            self.repairs[flag.name] = "a long flag takes two dashes"
        if not found and value is None and (found := self.table.find(spelling[:2])):
            value = spelling[2:]  # a one-letter flag joined to its value, as in -n2
        if not found:
            values = self.take(len(self.words)) if value is None else [value]
            key = self.key_of(spelling)
            self.flags[key] = values if len(values) > 1 else values[0] if values else True
            return key
        flag, positive = found
        if flag.arity == 0:
            self.flags[flag.name] = self.read_switch(flag, positive, value)
        else:
            self.flags[flag.name] = self.read_values(flag, value)
        return flag.name

    def take(self, most: int) -> list[str]:
        taken: list[str] = []
        while self.words and len(taken) < most and not self.at_option():
            taken.append(self.words.popleft())
        return taken

    def at_option(self) -> bool:
        return looks_like_option(self.words[0]) or bool(re.match(r"--[\w.-]+ ", self.words[0]))

    def read_switch(self, flag: Flag, positive: bool, value: str | None) -> Value:
        if value is None and self.words and self.words[0].lower() in TRUTH:
            value = self.words.popleft()
        if value is None:
            return positive
        if value.lower() not in TRUTH:
            return value
        self.repairs[flag.name] = "a switch takes no value"
        return TRUTH[value.lower()] == positive

    def read_values(self, flag: Flag, value: str | None) -> Value:
        texts = self.take(len(self.words) if flag.takes_list else 1) if value is None else [value]
        if not texts and flag.arity == "?":
            return True
        if not texts:
            raise TuneError(f"--{flag.name} has no value", "Give it one, or remove it.")
        values = [convert(flag, text) for text in texts]
        if flag.repeats:
            earlier = self.flags.get(flag.name, [])
            if values[0] not in earlier:
                return [*earlier, *values]
            self.repairs[flag.name] = "a file cannot give the same value twice"
            return earlier
        return values if flag.takes_list else values[0]

    def read_dotted(self, spelling: str, text: str | None) -> str:
        if text is None:
            if not self.words:
                raise TuneError(f"{spelling} has no value", "Give it one, or remove it.")
            text = self.words.popleft()
        option, path, value = split_dotted(spelling, text)
        self.dotted[option] = merge(self.dotted.get(option), path, value)
        return self.key_of(option)


def split_dotted(spelling: str, text: str) -> tuple[str, list[str], Value]:
    """`--flag.a.b+` and `x,y` as the option, the path within it, and the value."""
    option, *path = spelling.removesuffix("+").split(".")
    if len(path) > MAX_DEPTH:
        raise too_deep(option)
    value = text.split(",") if spelling.endswith("+") else parse_nested(text)
    return option.replace("_", "-"), path, value


def to_entries(key: str, value: Value, table: FlagTable) -> dict[str, Value]:
    """The keys and values of a config file that vLLM reads as this flag."""
    flag = table.flags.get(key)
    if value is False:
        # vLLM drops `key: false`. A switch without a negation is off unless named.
        return {f"no-{key}": True} if not flag or flag.negations else {}
    if flag and flag.type == "json" and isinstance(value, list):
        return {key: show(value)}
    items = value if isinstance(value, list) else [value]
    hidden = [item for item in items if isinstance(item, str | float) and _is_misread(str(item))]
    if (flag and flag.repeats and len(items) > 1) or (hidden and len(items) == 1):
        # A file's key becomes `--key`, so this is the only way to say `--key=value`.
        return {f"{key}={item}": True for item in items}
    return {key: items[0] if len(items) == 1 else value}


def _is_misread(word: str) -> bool:
    """Whether vLLM takes this value for an option when it stands alone."""
    return word.startswith("-") and not word[1:].isdigit()


def to_words(key: str, value: Value, table: FlagTable) -> list[str]:
    """The command-line words that vLLM reads as this flag."""
    words = []
    for name, entry in to_entries(key, value, table).items():
        items = [] if entry is True else entry if isinstance(entry, list) else [entry]
        words += [f"--{name}", *map(show, items)]
    return words
