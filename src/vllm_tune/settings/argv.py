"""Read `vllm serve` arguments into canonical flags, as vLLM's parser resolves them."""

import posixpath
import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from vllm_tune.documents.text import MAX_DEPTH, too_deep
from vllm_tune.documents.traced import Unsplit
from vllm_tune.errors import TuneError
from vllm_tune.settings.flags import Flag, FlagTable
from vllm_tune.settings.launch import TRUTH, Launch, Origin, Setting, Value, show
from vllm_tune.settings.placeholders import is_deferred
from vllm_tune.settings.values import convert, merge, parse_nested

MAX_WORDS = 2000


def looks_like_option(word: str) -> bool:
    return bool(re.match(r"-(?!\d*\.?\d+$).", word, re.DOTALL)) and " " not in word.split("=")[0]


def serve_position(words: Sequence[str]) -> tuple[int, int] | None:
    """Where `vllm serve` starts and ends, behind any wrapper such as nohup or `uv run`."""
    for index, word in enumerate(words[:64]):
        if re.fullmatch(r"vllm\.entrypoints\.\S*api_server", word):
            return index, index + 1
        is_vllm = posixpath.basename(word).lower() in ("vllm", "vllm.entrypoints.cli.main")
        is_vllm |= is_deferred(word) and "vllm" in word.rpartition("/")[2].lower()  # $VLLM_BIN
        if is_vllm and "serve" in words[index + 1 : index + 2]:
            return index, index + 2
    return None


class Arguments(NamedTuple):
    """The numbers count words."""

    # Flags that the release lacks are kept, for repairs and rules to deal with.
    launch: Launch
    spans: Mapping[str, Sequence[range]]
    # The flags that were given again, which loses the earlier value.
    replaced: Collection[str]
    # Each word that vLLM refuses, with the problem and its fix.
    faults: Sequence[tuple[int, str, str]]
    # Variables that stand for any number of arguments.
    open_words: Sequence[int]


def read_arguments(words: Sequence[str], table: FlagTable) -> Arguments:
    if len(words) > MAX_WORDS:
        raise TuneError(f"the command has more than {MAX_WORDS:,} words", "Check the source.")
    return _Parser(words, table).parse()


def parse_argv(words: Sequence[str], table: FlagTable) -> Launch:
    arguments = read_arguments(words, table)
    for _, problem, fix in arguments.faults:
        raise TuneError(problem, fix)
    for index in arguments.open_words:
        problem = f"{words[index]} stands for arguments that only a run would tell"
        raise TuneError(problem, "Give them with --var.")
    return arguments.launch


class _Parser:
    def __init__(self, words: Sequence[str], table: FlagTable) -> None:
        self.all_words = words
        self.words = deque(words)
        self.table = table
        self.flags: dict[str, Value] = {}
        self.dotted: dict[str, Value] = {}
        self.repairs: dict[str, str] = {}
        self.spans: dict[str, list[range]] = {}
        self.replaced: set[str] = set()
        self.faults: list[tuple[int, str, str]] = []
        self.open_words: list[int] = []

    @property
    def position(self) -> int:
        return len(self.all_words) - len(self.words)

    def parse(self) -> Arguments:
        positionals = []
        while self.words:
            start, word = self.position, str(self.words.popleft())
            try:
                if (key := self.read_word(word)) is not None:
                    self.spans.setdefault(key, []).append(range(start, self.position))
                else:
                    positionals.append(start)
            except TuneError as error:
                self.faults.append((start, error.cause, error.next_step))
        # vLLM appends dotted keys last, so they replace a whole mapping given as JSON.
        for spelling, mapping in self.dotted.items():
            self.flags[self.key_of(spelling)] = mapping
        for index in positionals:
            self.read_positional(index)
        flags = dict(sorted(self.flags.items(), key=lambda flag: flag[0] != "model"))
        repairs = (Setting(k, flags[k], why, Origin.REPAIR) for k, why in self.repairs.items())
        launch = Launch.of(flags).apply(repairs)
        return Arguments(launch, self.spans, self.replaced, self.faults, self.open_words)

    def read_word(self, word: str) -> str | None:
        """The flag that starts with this word, if one does."""
        spelling, equals, value = word.partition("=")
        if joined := re.fullmatch(r"(--[\w.-]+) +(.+)", word):
            key = self.read_option(joined[1], joined[2])
            self.repairs[key] = "the flag and its value were one word"
        elif looks_like_option(word) and not is_deferred(spelling):
            key = self.read_option(spelling, value if equals else None)
        else:
            return None
        if word.startswith("---") and key in self.table.flags:
            self.repairs[key] = "a long flag takes two dashes"
        return key

    def read_positional(self, index: int) -> None:
        word = self.all_words[index]
        is_open = word.startswith("-") or (isinstance(word, Unsplit) and index > 0)
        if "model" not in self.flags and not (is_open and is_deferred(word)):
            self.flags["model"], self.spans["model"] = str(word), [range(index, index + 1)]
        elif is_deferred(word):
            self.open_words.append(index)
        else:
            problem = f"the word {word[:80]!r} belongs to no flag, or names a second model"
            fix = "Quote values that hold spaces, and name the model once."
            self.faults.append((index, problem, fix))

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
        if flag.name in self.flags and not flag.repeats:
            self.replaced.add(flag.name)
        if flag.arity == 0:
            self.flags[flag.name] = self.read_switch(flag, positive, value)
        else:
            self.flags[flag.name] = self.read_values(flag, value)
        return flag.name

    def take(self, most: int) -> list[str]:
        taken: list[str] = []
        while self.words and len(taken) < most and not self.at_option():
            if taken and isinstance(self.words[0], Unsplit):
                break
            taken.append(str(self.words.popleft()))
        return taken

    def at_option(self) -> bool:
        return looks_like_option(self.words[0]) or bool(re.match(r"--[\w.-]+ ", self.words[0]))

    def read_switch(self, flag: Flag, positive: bool, value: str | None) -> Value:
        if value is None and self.words and self.words[0].lower() in TRUTH:
            value = str(self.words.popleft())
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
            text = str(self.words.popleft())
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
