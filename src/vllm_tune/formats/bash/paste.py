"""Undo what web pages and terminals add to a command."""

import re

from vllm_tune.documents.traced import Traced

PROMPT = r"%|(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[^$#\n]{1,200})?\$|[\w.-]+@\S{1,200}#"
FRAMING = rf"(?m)^[ \t]*(```\w*[ \t]*$|(?:{PROMPT}) +(?=\S)|!(?=vllm|python))"
# A continuation prompt; a backslash before a space; comments or a blank line between flags.
_INTERRUPTION = r"[^\S\n]*#[^\n]*\n|\n(?=\s{0,80}--)"
BROKEN_CONTINUATION = (
    rf"\\(?:[^\S\n]+(?:#[^\n]*)?\n|\n(?={_INTERRUPTION}|> ))(?:{_INTERRUPTION})*(?:> )?"
)
# Comments and straight quotes are passed over: the curly quotes in them are somebody's text.
TYPOGRAPHY = re.compile(
    r"""(?<!\S)#[^\n]*|\\.|'[^']*'|"(?:[^"\\]|\\.)*"|(?P<invisible>\u200b)|(?P<space>[^\S\0-~])"""
    r"|(?P<dash>(?<=\s)[\u2013\u2014]-?(?=[a-z]))"
    r"|(?<![^\s=])(?P<quoted>[\u2018\u2019][^\u2018\u2019\n]*\u2019"
    r"|[\u201c\u201d][^\u201c\u201d\n]*\u201d)",
    re.DOTALL,
)
STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def tidy(text: Traced) -> tuple[Traced, list[Traced]]:
    """The command that was meant, and each place where a shell would have read something else."""
    mended: list[Traced] = []

    def straighten(match: re.Match[str]) -> str:
        found = text.group(match)
        if not match.lastgroup:
            return found
        mended.append(found)
        plain = {"invisible": "", "space": " ", "dash": "--"}
        return plain.get(match.lastgroup, Traced(found.translate(STRAIGHT), found.offsets))

    def continue_line(match: re.Match[str]) -> str:
        if match[0].startswith("#"):
            return text.group(match)
        mended.append(text.group(match))
        return "\\\n"

    if not text.isascii():
        text = text.sub(TYPOGRAPHY, straighten)
    if not text.startswith("#!"):
        text = text.sub(FRAMING, lambda _: "")
        text = text.sub(rf"(?<!\S)#[^\n]*|{BROKEN_CONTINUATION}", continue_line)
    return text, mended
