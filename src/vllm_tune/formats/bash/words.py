"""Where a word ends: its quotes, its substitutions and its braces."""

import re
from collections.abc import Iterator

from vllm_tune.documents.text import MAX_DEPTH
from vllm_tune.documents.traced import Traced, Unreadable, joined
from vllm_tune.settings.placeholders import DEFERRED

BACKTICKS = r"`(?:[^`\\]|\\.)*`"
ANSI_C = r"\$'(?:[^'\\]|\\.)*'"
# Documents write `<model>` for a blank to fill in, and nobody means two redirections by it.
BLANK = r"<[A-Za-z][\w/.-]*>"
_WHOLE = rf"{DEFERRED.pattern}|\\.|{BACKTICKS}"
_DOCUMENT = r"""(?<!<)<<-? ?['"]?(?P<tag>[A-Za-z_]\w*)['"]?\n(?:[^\n]*\n){0,500}?\t*(?P=tag)\b"""
# For each bracket, the next thing inside it that matters.
INSIDE = {
    '"': re.compile(rf'{_WHOLE}|(?P<open>\$[({{])|(?P<close>")', re.DOTALL),
    "(": re.compile(
        rf"{_WHOLE}|{ANSI_C}|'[^']*'|(?<=\s)#[^\n]*|{_DOCUMENT}|(?P<open>\(|\$\{{|\")|(?P<close>\))",
        re.DOTALL,
    ),
    "{": re.compile(rf"{_WHOLE}|'[^'}}]*'|(?P<open>\$[({{]|\")|(?P<close>\}})", re.DOTALL),
}
PART = re.compile(
    rf"{_WHOLE}|{ANSI_C}|'[^']*'|{BLANK}|(?P<open>[<>$]\(|(?<=[=?*+@!])\(|\$\{{|\")"
    r"|[^ \t\n'\"\\`<>()$;&|\ufdd0-\ufdd3]+|[$\\\ufdd0-\ufdd3]",
    re.DOTALL,
)
GAP = re.compile(r"(?:[ \t\n]|\\\n|#[^\n]*)*")
BRACES = re.compile(r"\{(?:(-?\d{1,4})\.\.(-?\d{1,4})|[^{},]*,[^{}]*)\}")
QUOTING = re.compile(r"""\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*)\"""", re.DOTALL)
MAX_BRACE_WORDS = 1024


def closing(text: Traced, start: int) -> int:
    """Where the bracket or double quote at `start` ends."""
    brackets, position = [text[start]], start + 1
    while brackets:
        token = INSIDE[brackets[-1]].search(text, position)
        if not token or len(brackets) > MAX_DEPTH:
            raise _unclosed(text, start)
        position = token.end()
        if token.lastgroup == "open":
            brackets.append(token[0][-1])
        elif token.lastgroup == "close":
            brackets.pop()
    return position


def _unclosed(text: Traced, start: int) -> Unreadable:
    return Unreadable(text.offsets[start], "a quote or bracket is never closed", "Close it.")


def _parts(text: Traced, position: int) -> Iterator[tuple[int, int]]:
    """The plain runs, quotes and substitutions of the word at `position`."""
    while part := PART.match(text, position):
        end = closing(text, part.end() - 1) if part["open"] else part.end()
        yield position, end
        position = end


def word_at(text: Traced, start: int) -> Traced:
    """Empty at an operator or the end."""
    end = max((end for _, end in _parts(text, start)), default=start)
    if text[end : end + 1] in ("'", "`"):
        raise _unclosed(text, end)
    return text.cut(start, end)


def split_words(text: Traced) -> list[Traced]:
    """For a list that is no command, such as an array's. An operator is a word of its own."""
    words: list[Traced] = []
    position = 0
    while (position := _skip(GAP, text, position)) < len(text):
        words.append(word_at(text, position) or text.cut(position, position + 1))
        position += len(words[-1])
    return words


def plain_words(text: Traced) -> list[Traced]:
    """Words where quotes and backslashes work as in a shell, and nothing expands."""

    def unquote(word: Traced) -> Traced:
        def inside(quoted: re.Match[str]) -> str:
            part = word.group(quoted, quoted.lastindex or 0)
            return part.sub(r'\\(["\\])', lambda m: part.group(m, 1)) if quoted[3] else part

        return word.sub(QUOTING, inside)

    text = text.sub(r"\\\n", lambda _: " ")
    word = rf"(?s)(?:{DEFERRED.pattern}|{QUOTING.pattern}|[^\s'\"])+|['\"]"
    words = list(text.matches(word))
    if stray := next((word for word in words if word in ("'", '"')), None):
        raise _unclosed(stray, 0)
    return list(map(unquote, words))


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    return match.end() if (match := pattern.match(text, position)) else position


def expand_braces(word: Traced) -> list[Traced]:
    """`a{1,2}` is two words. So is JSON with a comma and no quotes around it."""
    done, pending = [], [word]
    while pending:
        current = pending.pop()
        if not ("{" in current and (match := BRACES.search(_unquoted_only(current)))):
            done.append(current)
            continue
        before, after = current.cut(0, match.start()), current.cut(match.end())
        choices = reversed(_choices(current, match))
        pending += (joined([before, choice, after]).written_as(word.extent) for choice in choices)
        if len(done) + len(pending) > MAX_BRACE_WORDS:
            problem = f"braces expand to more than {MAX_BRACE_WORDS:,} words"
            raise Unreadable(word.at, problem, "Quote them.")
    return done


def _unquoted_only(word: Traced) -> str:
    parts = (word[start:end] for start, end in _parts(word, 0))
    is_quoted = re.compile("['\"\\\\`$\ufdd0-\ufdd3]").match
    return "".join("_" * len(part) if is_quoted(part) else part for part in parts)


def _choices(word: Traced, braces: re.Match[str]) -> list[Traced]:
    if braces[1]:
        first, last = int(braces[1]), int(braces[2])
        step = 1 if first <= last else -1
        return [Traced(str(number)) for number in range(first, last + step, step)]
    items = re.compile(r"(?<=[{,])[^,}]*").finditer(braces.string, braces.start(), braces.end() - 1)
    return [word.group(item) for item in items]
