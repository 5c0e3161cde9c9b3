"""Expand a word as bash does. What only a run could tell is marked, and never guessed."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vllm_tune.documents.traced import Span, Traced, Unreadable, Unsplit, joined
from vllm_tune.formats.bash.arithmetic import calculate
from vllm_tune.formats.bash.words import ANSI_C, BACKTICKS, closing, expand_braces
from vllm_tune.formats.shell import MAX_CHARACTERS, escape
from vllm_tune.settings.placeholders import (
    DEFERRED,
    MARKED,
    NAME,
    UNKNOWN,
    expression,
    is_deferred,
    placeholder,
    unknown,
)

_EVERYWHERE = (
    rf"(?P<backticks>{BACKTICKS})|(?P<open>\$[({{]|\")|\$(?P<name>{NAME}|[\d@*#?$!-])|\\\n"
)
UNQUOTED = re.compile(
    rf"{_EVERYWHERE}|(?P<ansi>{ANSI_C})|'(?P<literal>[^']*)'|\\(?P<escaped>.)"
    rf"|(?P<text>{DEFERRED.pattern}|[^\\$`\"'\ufdd0-\ufdd3]+|.)",
    re.DOTALL,
)
QUOTED = re.compile(
    rf"{_EVERYWHERE}|\\(?P<escaped>[$`\"\\])"
    rf"|(?P<literal>{DEFERRED.pattern}|[^\\$`\"\ufdd0-\ufdd3]+|.)",
    re.DOTALL,
)
IN_DOCUMENT = re.compile(
    rf"(?P<open>\$[({{])|{BACKTICKS}|\\[$`\\\n]|\$(?:{NAME}|[\d@*#?$!-])|{DEFERRED.pattern}"
)
PRINTS_DOCUMENT = re.compile(r"""\s*cat <<-? ?(['"]?)(\w+)\1\n(.*?)\n+\t*\2\s*""", re.DOTALL)
PARAMETER = re.compile(
    rf"(?P<length>#(?=\w))?(?P<name>{NAME}|\d+|[@*#?$!-])(?:\[(?P<index>[@*]|\d{{1,4}})\])?"
    r"(?P<operator>:?[-=?+]|##?|%%?|//?|\^\^|,,)?(?P<word>.*)",
    re.DOTALL,
)
# These mean something else in any other script, or nothing to a POSIX shell.
NOT_PORTABLE = re.compile(r"\$\{?(?:[\d@*#?$!]|BASH)|\$\{\w+(?:[/^,\[]|:[^-=?+])|<<<|\$\(<|\[\[")
OWN_FOLDER = re.compile(
    r"(?:.*\bcd (?:-\S+ )?\$\()?dirname (?:-- )?(?:\$\((?:readlink -f|realpath) )?"
    r"\$\{?(?:0|BASH_SOURCE(?:\[0\])?)\}?\)*(?:[ &>/\w]*(?:&&|;) pwd(?: -P)?)?"
)
LONGEST_PATTERN_SUBJECT = 4096
# `set -a` is kept among the variables, so that each branch and subshell has its own.
EXPORTS_ALL = "-a"


class Binding(NamedTuple):
    # None when unset, one for a plain variable, and any number for an array.
    values: tuple[Traced, ...]
    is_exported: bool = False
    extent: Span | None = None
    # It was exported in one branch, and not in another.
    may_be_private: bool = False


Variables = Mapping[str, Binding]


class Piece(NamedTuple):
    # None between the elements of an array.
    text: Traced | None
    is_split: bool = False


def is_empty(text: str) -> bool | None:
    return False if DEFERRED.sub("", text) else None if text else True


def unsplit_if_unknown(word: Traced) -> Traced:
    return Unsplit(word, word.offsets, word.extent) if is_empty(word) is None else word


class Scope:
    """A shell's variables. They are replaced and never changed, so a branch can keep its own."""

    def __init__(self, variables: Variables, given: Mapping[str, str], folder: str = ".") -> None:
        self.variables = variables
        # What `--var` says of the values that the script leaves open.
        self.given = given
        self.folder = folder
        self.substitutions: list[Traced] = []
        self.expanded = 0

    @property
    def exports_all(self) -> bool:
        return EXPORTS_ALL in self.variables and self.variables[EXPORTS_ALL].is_exported

    def bind(self, name: str, binding: Binding) -> None:
        may_export_all = self.variables.get(EXPORTS_ALL, Binding(())).values
        if may_export_all and binding.is_exported and binding.extent:
            value = Traced("", (), binding.extent).stand_in(unknown(f"${name}"))
            binding = binding._replace(values=(value,))
        if name in self.given and is_deferred(list(binding.values)):
            binding = binding._replace(values=(Traced(self.given[name]),))
        self.variables = {**self.variables, name: binding}

    def fields(self, word: Traced) -> list[Traced]:
        """The arguments that one word becomes."""
        fields = [field for part in expand_braces(word) for field in self._fields(part)]
        fields = [fields[0].written_as(word.extent)] if len(fields) == 1 else fields
        is_quoted = word.startswith('"') and "[@]" not in word
        return fields if is_quoted else list(map(unsplit_if_unknown, fields))

    def text(self, word: Traced, is_quoted: bool = False) -> Traced:
        """A word that is not split, as after `NAME=`."""
        pieces = self._pieces(word if is_quoted else _with_home(word, ":"), is_quoted)
        return joined(Traced(" ") if piece.text is None else piece.text for piece in pieces)

    def document(self, body: Traced, is_quoted: bool) -> Traced:
        """The body of a here-document, where quotes are text. `is_quoted` is said of its tag."""
        parts, position = [], 0
        while not is_quoted and (token := IN_DOCUMENT.search(body, position)):
            end = closing(body, token.end() - 1) if token["open"] else token.end()
            parts += [
                body.cut(position, token.start()),
                self.text(body.cut(token.start(), end), True),
            ]
            position = end
        return joined([*parts, body.cut(position)])

    def _fields(self, word: Traced) -> Iterator[Traced]:
        field: list[Traced] = []
        own = joined(self.variables.get("IFS", Binding(())).values)
        gaps = own if own and not is_deferred(own) else " \t\n"
        run_or_gap = rf"(?:{DEFERRED.pattern}|[^{re.escape(gaps)}])+|(?s:.)"
        for text, is_split in self._pieces(_with_home(word), is_quoted=False):
            runs = text.matches(run_or_gap) if is_split and text is not None else [text]
            for run in runs:
                if run is not None and not (is_split and run in gaps):
                    field.append(run)
                elif field:
                    yield joined(field)
                    field = []
        if field:
            yield joined(field)

    def _pieces(self, word: Traced, is_quoted: bool, is_split: bool = False) -> Iterator[Piece]:
        position = 0
        while token := (QUOTED if is_quoted else UNQUOTED).match(word, position):
            kind, position = token.lastgroup, token.end()
            if kind == "open":
                position = closing(word, position - 1)
            source = word.cut(token.start(), position)
            if kind in ("literal", "escaped", "text"):
                yield Piece(word.group(token, kind), is_split and kind == "text")
            elif kind == "ansi":
                yield Piece(source.stand_in(_ansi_c(source)))
            elif token[0] == '"':
                if not re.fullmatch(rf'"\$(@|\{{(@|{NAME}\[@\])\}})"', source):
                    yield Piece(Traced())  # even an empty pair of quotes is a word
                yield from self._pieces(source.cut(1, -1), is_quoted=True)
            elif kind == "name" or token[0] == "${":
                inside = source.cut(1) if kind == "name" else source.cut(2, -1)
                yield from self._parameter(inside, source, is_quoted)
            elif kind:
                yield Piece(self._substitution(source), not is_quoted)

    def look_up(self, name: str, source: Traced) -> tuple[Traced, ...]:
        if name in self.variables:
            values = self.variables[name].values
        elif name in self.given:
            values = (Traced(self.given[name]),)
        elif name.isdecimal() and name != "0" and "#" in self.variables:
            values = self.variables["@"].values[int(name) - 1 :][:1]
        elif re.fullmatch(NAME, name) and not name.startswith(("BASH", "RANDOM")):
            values = (source.stand_in(placeholder(name)),)
        else:
            values = (source.stand_in(unknown(f"${name}")),)
        self.expanded += sum(map(len, values))
        if self.expanded > MAX_CHARACTERS:
            raise Unreadable(source.at, "a variable expands past the limit of 1 MiB", "Check it.")
        return values

    def _parameter(self, inside: Traced, source: Traced, is_quoted: bool) -> Iterator[Piece]:
        parts = PARAMETER.fullmatch(inside)
        if not parts or (parts["word"] and not parts["operator"]):
            yield Piece(self._deferred(source))
            return
        name, operator, word = parts["name"], parts["operator"], inside.group(parts, "word")
        index = name if name in "@*" else parts["index"] or "0"
        values = self.look_up("@" if name == "*" else name, source)
        if index.isdecimal():
            is_known = index == "0" or not is_deferred(list(values))
            values = values[int(index) :][:1] if is_known else (self._deferred(source),)
        whole = joined(values, " ")
        if parts["length"]:
            count = len(values) if index in "@*" else len(whole)
            yield Piece(self._deferred(source) if is_deferred(whole) else Traced(str(count)))
        elif operator and operator[-1] in "-=+":
            yield from self._alternative(name, operator, word, values, source, is_quoted)
        elif operator and operator[-1] != "?":
            edited = _edited(whole, operator, self.text(word))
            yield Piece(self._deferred(source) if edited is None else edited, not is_quoted)
        else:
            for number, value in enumerate(values if index == "@" else [whole]):
                yield from [Piece(None)] if number else []
                yield Piece(value, not is_quoted)

    def _alternative(
        self,
        name: str,
        operator: str,
        word: Traced,
        values: tuple[Traced, ...],
        source: Traced,
        is_quoted: bool,
    ) -> Iterator[Piece]:
        """`${NAME:-word}`, `${NAME:=word}` and `${NAME:+word}`, each also without its colon."""
        whole = joined(values, " ")
        is_missing = is_empty(whole)
        if operator[0] != ":" and (is_missing or whole != placeholder(name)):
            is_missing = not values if name in self.variables or is_missing else is_missing
        word = word if is_quoted else _with_home(word)
        if is_missing is None:
            result = self._undecided(whole, operator, self.text(word, is_quoted), source)
            pieces = [Piece(result)]
        elif is_missing != operator.endswith("+"):
            pieces = list(self._pieces(word, is_quoted, is_split=True))
        else:
            pieces = [Piece(whole, not is_quoted)]
        if operator.endswith("=") and is_missing is not False:
            value = joined(piece.text or Traced() for piece in pieces)
            was = self.variables.get(name, Binding(()))
            is_exported = was.is_exported or self.exports_all
            self.bind(name, Binding((value,), is_exported, was.extent or source.extent))
        yield from pieces

    def _undecided(self, value: str, operator: str, word: str, source: Traced) -> Traced:
        if not (outer := MARKED.fullmatch(value)) or UNKNOWN.search(word) or "}" in word:
            return self._deferred(source)
        return source.stand_in(
            expression(f"${{{outer[1]}{operator.replace('=', '-')}{escape(word)}}}")
        )

    def _substitution(self, source: Traced) -> Traced:
        if source.startswith("$(("):
            number = self.number(source.cut(3, -2))
            return self._deferred(source) if number is None else source.stand_in(str(number))
        command = source.cut(1 if source[0] == "`" else 2, -1)
        if command.lstrip().startswith("#") and "\n" not in command:
            return Traced()  # the idiom for a comment between continued lines
        if len(command) < 200 and OWN_FOLDER.fullmatch(" ".join(command.replace('"', "").split())):
            return source.stand_in(self.folder)
        if printed := PRINTS_DOCUMENT.fullmatch(command):
            return self.document(command.group(printed, 3), is_quoted=bool(printed[1]))
        self.substitutions.append(command)
        return self._deferred(source)

    def number(self, source: Traced) -> int | None:
        def value(name: re.Match[str]) -> str:
            text = joined(self.look_up(name[0], source)) or "0"
            return text if text.isdecimal() else "?"

        return calculate(re.sub(NAME, value, self.text(source, is_quoted=True)))

    def _deferred(self, source: Traced) -> Traced:
        """An expression that takes along the values of the script's variables that it uses."""
        used = re.findall(NAME if "$((" in source else rf"\$\{{?({NAME})", source)
        own = {
            name: joined(self.look_up(name, source), " ")
            for name in used
            if name in self.variables or name in self.given
        }
        calls_function = any(f"{word}()" in self.variables for word in re.findall(NAME, source))
        setup = "".join(f'{name}="{escape(value)}"; ' for name, value in own.items())
        is_tied = calls_function or is_deferred(source) or any(map(UNKNOWN.search, own.values()))
        if is_tied or NOT_PORTABLE.search(re.sub(r"'[^']*'", "", source)):
            return source.stand_in(unknown(source))
        return source.stand_in(expression(f'$({setup}printf %s "{source}")' if own else source))


def _with_home(word: Traced, after: str = "") -> Traced:
    return word.sub(rf"(?:^|(?<=[{after}\0]))~(?=[/{after}]|$)", lambda _: "${HOME}")


def _ansi_c(source: str) -> str:
    escaped = source[2:-1].encode("ascii", "backslashreplace")
    known = re.sub(
        rb"\\(.)", lambda m: m[0] if m[1] in b"\\'\"abfnrtvxu01" else b"\\" + m[0], escaped
    )
    return known.decode("unicode_escape", "replace")


def _edited(value: Traced, operator: str, word: str) -> Traced | None:
    """`${NAME%pattern}` and its kin, where both are known."""
    if is_deferred([value, word]) or len(value) > LONGEST_PATTERN_SUBJECT:
        return None
    if operator in ("^^", ",,"):
        return None if word else Traced(value.upper() if operator == "^^" else value.lower())
    if operator[0] == "/":
        old, _, new = word.partition("/")
        is_plain = old and not re.search(r"^[#%]|[*?[&]", word)
        return Traced(value.replace(old, new, 1 if operator == "/" else -1)) if is_plain else None
    cuts = range(len(value) + 1)
    for cut in cuts if operator in ("#", "%%") else reversed(cuts):
        head, tail = value[:cut], value[cut:]
        if fnmatch.fnmatchcase(head if operator[0] == "#" else tail, word):
            return Traced(tail if operator[0] == "#" else head)
    return value
