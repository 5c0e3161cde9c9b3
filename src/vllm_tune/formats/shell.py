"""Split shell text into statements without running any of it, and quote words for a shell."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vllm_tune.errors import TuneError
from vllm_tune.settings.placeholders import MARKED, NAME, fill, mark, names_in

MAX_CHARACTERS = 1 << 20
# Substitutions are kept whole, as text.
SUBSTITUTION = r"\$\((?:[^()\n]|\([^()\n]*\)){0,500}\)|`[^`\n]{0,500}`"
TOKEN = re.compile(
    rf"""
      (?P<gap>[^\S\n]+
        | \\(?:[^\S\n]+\#[^\n]*)?[^\S\n]*(?:\n|\Z)
            (?:[^\S\n]*\#[^\n]*\n|\n(?=\s{{0,80}}--))*(?:>\ )?)
    | (?P<end>\n|;|&&|\|\|?|&(?!>)|[()])
    | (?P<redirect>(?:\d|&)?>>?(?:&\d|[^\S\n]*[^\s;&|]+)?)
    | '(?P<single>[^']*)'
    | "(?P<double>[^"\\]*(?:\\.[^"\\]*)*)"
    | \\(?P<escaped>.)
    | (?P<text>{SUBSTITUTION})
    | (?P<bare>(?:<[\w/.-]+>|[^\s'"\\;&|()>`$])+|\$\{{{NAME}\}}|\$(?:{NAME})?|`)
    """,
    re.VERBOSE | re.DOTALL,
)
IN_DOUBLE_QUOTES = re.compile(rf'\\([$`"\\\n])|({SUBSTITUTION})|(\$\{{?{NAME}\}}?)')
ASSIGNMENT = re.compile(rf"({NAME})=(.*)", re.DOTALL)
# Assigning these runs code or breaks the shell that sources the file.
SHELL_OWNED = re.compile(
    r"BASH\w*|ENV|E?[UG]ID|HIST\w+|IFS|LINENO|MAIL\w*|OPT(ARG|IND)|PPID|R?PROMPT\w*|R?PS\d"
    r"|S?RANDOM|SECONDS|SHELLOPTS|SHLVL|COLUMNS|LINES|ZDOTDIR|_|status|path|argv"
)


class Statement(NamedTuple):
    line: int
    words: tuple[str, ...]


def statements(text: str, name: str) -> Iterator[Statement]:
    """Words come unquoted, with the placeholders that a shell would expand marked."""
    if len(text) > MAX_CHARACTERS:
        raise TuneError(
            f"{name} is over the 1 MiB limit for shell text", "Check that it is the right file."
        )
    words: list[str] = []
    parts: list[str] = []
    position, line, first_line = 0, 1, 1
    text += "\n\n"
    while position < len(text):
        if not parts and text[position] == "#":
            position = text.index("\n", position)
        if not (token := TOKEN.match(text, position)):
            raise TuneError(f"{name}, line {line}: a quote is never closed", "Close the quote.")
        kind = token.lastgroup or ""
        if not words and not parts:
            first_line = line
        position, line = token.end(), line + token[0].count("\n")
        if kind not in ("gap", "end", "redirect"):
            parts.append(_unquote(kind, token[kind]))
            continue
        if parts:
            words.append("".join(parts))
            parts = []
        if kind == "end" and words:
            yield Statement(first_line, tuple(words))
            words = []


def _unquote(kind: str, text: str) -> str:
    if kind == "double":
        return IN_DOUBLE_QUOTES.sub(
            lambda m: m[1].strip("\n") if m[1] else m[2] or mark(m[3]), text
        )
    return mark(text) if kind == "bare" else text


class Scope:
    """The variables that a script has set so far. Expansion is bounded, as `A=$A$A` doubles."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.variables: dict[str, str] = {}
        self.expanded = 0

    def expand(self, word: str) -> str:
        self.expanded += sum(len(self.variables.get(name, "")) for name in names_in(word))
        if self.expanded > MAX_CHARACTERS:
            raise TuneError(f"{self.name} expands past the limit of 1 MiB", "Check its variables.")
        return fill(word, self.variables)


def split_assignments(words: tuple[str, ...]) -> tuple[dict[str, str], tuple[str, ...]]:
    """The leading `NAME=value` words, with or without `export`, and the command after them."""
    assigned = {}
    for index, word in enumerate(words):
        if match := ASSIGNMENT.fullmatch(word):
            assigned[match[1]] = match[2]
        elif word not in ("export", "env") and words[0] != "export":
            return assigned, words[index:]
    return assigned, ()


def check_variables(env: Mapping[str, str], where: str) -> None:
    for name, value in env.items():
        if not re.fullmatch(NAME, name) or SHELL_OWNED.fullmatch(name):
            raise TuneError(
                f"{where}: {name!r} cannot be an environment variable",
                "Use letters, digits and underscores, and no name that the shell owns.",
            )
        if "\0" in value:
            raise TuneError(f"{where}: {name} holds a NUL character", "Remove it.")


def quote(word: str) -> str:
    """One shell word in which only marked placeholders expand."""
    if re.fullmatch(r"[\w@%+:,./-][\w@%+=:,./-]*", word, re.ASCII) and ":=" not in word:
        return word
    # A leading tilde means the same inside the quotes, but there shellcheck suspects a mistake.
    tilde = "\\~" if word.startswith("~") else ""
    escaped = re.sub(r'[\\"$`]', r"\\\g<0>", word.removeprefix("~"))
    return tilde + '"' + MARKED.sub(r"${\1}", escaped) + '"'
