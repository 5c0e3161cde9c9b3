"""Parse a script by the shell grammar of POSIX (XCU 2.10), with what bash adds to it.

tree-sitter-bash 0.25 cannot serve: it joins a command to the next line after `A=1 B=2` or
`a | b | c`, and splits `$A/b/$C/d` in two, all without an error.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, Union

from vllm_tune.documents.text import MAX_DEPTH
from vllm_tune.documents.traced import Traced, Unreadable
from vllm_tune.formats.bash.words import BLANK, closing, word_at
from vllm_tune.settings.placeholders import NAME

Command = Union[
    "Simple",
    "Arithmetic",
    "Block",
    "Subshell",
    "AndOr",
    "Not",
    "If",
    "Case",
    "For",
    "Loop",
    "Function",
]


class Document:
    """What `<<`, `<<-` or `<<<` feeds to a command. The first two get their body a line later."""

    def __init__(self, operator: str, word: Traced) -> None:
        self.operator, self.body = operator, word
        self.tag = re.sub(r"""['"\\]""", "", word)
        self.is_quoted = word != self.tag


class Simple(NamedTuple):
    """`[[ ... ]]` is one too."""

    words: Sequence[Traced]
    script: Traced
    start: int
    end: int
    # Of its redirections: what it is fed, and the file after `>`.
    document: Document | None = None
    output: Traced | None = None

    @property
    def text(self) -> Traced:
        return self.script.cut(self.start, self.end)


class Arithmetic(NamedTuple):
    source: Traced


class Block(NamedTuple):
    commands: Sequence[Command]


class Subshell(NamedTuple):
    """Each runs apart: in brackets, in a pipeline or in the background."""

    commands: Sequence[Command]


class AndOr(NamedTuple):
    first: Command
    # Each `&&` or `||`, with the command after it.
    rest: Sequence[tuple[str, Command]]


class Not(NamedTuple):
    command: Command


class If(NamedTuple):
    # Each condition, with what it guards.
    branches: Sequence[tuple[Block, Block]]
    otherwise: Block


class Case(NamedTuple):
    subject: Traced
    items: Sequence[tuple[Sequence[Traced], Block]]


class For(NamedTuple):
    name: Traced
    # None where they are not listed.
    words: Sequence[Traced] | None
    body: Command
    has_jumps: bool


class Loop(NamedTuple):
    condition: Block
    body: Command


class Function(NamedTuple):
    name: Traced
    body: Command
    text: str


SPACE = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
TOKEN = re.compile(
    r"\n|;;&?|;&|&&|\|\||\|&|&(?!>)|[;|()]|[a-z]+(?=[\s;&|()<>]|\Z)|(?:[{}!]|\[\[)(?=[\s;&|()<>]|\Z)"
)
REDIRECTION = re.compile(
    rf"(?!{BLANK})(?:\d+|&|\{{{NAME}\}})?(<<<|<<-?|>>|[<>]&|>\||<>|[<>](?!\())"
)
OPERATORS = ("\n", ";", ";;", ";&", ";;&", "&", "&&", "||", "|", "|&", "(", ")")
CLOSERS = ("then", "elif", "else", "fi", "do", "done", "esac", "}", ")", ";;", ";&", ";;&")
# As written, and as followed through loops and calls.
MAX_COMMANDS = 20_000
FUNCTION_BRACKETS = re.compile(r"[ \t]*\([ \t]*\)")


def too_long(at: int) -> Unreadable:
    problem = f"the script passes the limit of {MAX_COMMANDS:,} commands, or nests too deeply"
    return Unreadable(at, problem, "Start vLLM from a shorter script.")


def parse(script: Traced) -> Block:
    parser = _Parser(script)
    block = parser.block()
    if parser.position < len(script):
        raise parser.unexpected()
    return block


class _Parser:
    def __init__(self, text: Traced) -> None:
        self.text = text
        self.position = self.depth = self.commands = 0
        # Those that start at the next line.
        self.documents: list[Document] = []

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def peek(self) -> str:
        """The operator, or the word that may be a keyword, which comes next."""
        self.match(SPACE)
        token = TOKEN.match(self.text, self.position)
        return token[0] if token else ""

    def take(self, *tokens: str) -> str:
        if (token := self.peek()) not in tokens:
            return ""
        self.position += len(token)
        while token == "\n" and self.documents:
            document = self.documents.pop(0)
            endings = re.compile(rf"(?m)^\t*{re.escape(document.tag)}$\n?|\Z")
            ending = next(endings.finditer(self.text, self.position))
            body, self.position = self.text.cut(self.position, ending.start()), ending.end()
            is_indented = document.operator == "<<-"
            document.body = body.sub(r"(?m)^\t+", lambda _: "") if is_indented else body
        return token

    def expect(self, *tokens: str) -> str:
        if not (token := self.take(*tokens)):
            raise self.unexpected(f"`{tokens[0]}`")
        return token

    def unexpected(self, wanted: str = "a command") -> Unreadable:
        found = self.peek().strip() or "".join(self.text[self.position :].split()[:1])[:40]
        at = self.text.offsets[min(self.position, len(self.text) - 1)]
        problem = f"the shell expects {wanted}, and finds {f'`{found}`' if found else 'the end'}"
        return Unreadable(at, problem, "Correct the script; `bash -n` checks it.")

    def skip_lines(self) -> None:
        while self.take("\n"):
            pass

    def word(self) -> Traced | None:
        if self.peek() in OPERATORS or not (found := word_at(self.text, self.position)):
            return None
        self.position += len(found)
        return found.cut(0, -2) if found.endswith("\\\n") else found

    def required_word(self) -> Traced:
        if not (word := self.word()):
            raise self.unexpected("a word")
        return word

    def block(self) -> Block:
        commands: list[Command] = []
        while True:
            self.skip_lines()
            if self.position >= len(self.text) or self.peek() in CLOSERS:
                return Block(commands)
            command = self.and_or()
            separator = self.take(";", "&", "\n")
            commands.append(Subshell([command]) if separator == "&" else command)
            if not separator:
                return Block(commands)

    def block_until(self, closer: str) -> Block:
        block = self.block()
        self.expect(closer)
        return block

    def and_or(self) -> Command:
        first, rest = self.pipeline(), []
        while operator := self.take("&&", "||"):
            self.skip_lines()
            rest.append((operator, self.pipeline()))
        return AndOr(first, rest) if rest else first

    def pipeline(self) -> Command:
        self.take("time")
        is_negated = self.take("!")
        commands = [self.command()]
        while self.take("|", "|&"):
            self.skip_lines()
            commands.append(self.command())
        match commands:
            case [Simple(["cat"]) as source, Simple() as fed, *rest] if source.document:
                commands = [fed._replace(document=source.document), *rest]
            case [Simple(["echo", word]) as source, Simple() as fed, *rest]:
                commands = [source, fed._replace(document=Document("<<<", word)), *rest]
        command = Subshell(commands) if len(commands) > 1 else commands[0]
        return Not(command) if is_negated else command

    def command(self) -> Command:
        self.depth, self.commands = self.depth + 1, self.commands + 1
        if self.depth > MAX_DEPTH or self.commands > MAX_COMMANDS:
            raise too_long(self.text.offsets[self.position - 1])
        command = self.compound() or self.simple()
        while self.redirection():
            pass
        self.depth -= 1
        return command

    def compound(self) -> Command | None:
        if source := self.arithmetic():
            return Arithmetic(source.cut(2, -2))
        match self.take(
            "(", "{", "[[", "if", "case", "for", "select", "while", "until", "function"
        ):
            case "(":
                return Subshell([self.block_until(")")])
            case "{":
                return self.block_until("}")
            case "[[":
                return self.test()
            case "if":
                return self.if_clause()
            case "case":
                return self.case_clause()
            case "for" | "select":
                return self.for_clause()
            case "while" | "until":
                return Loop(self.block_until("do"), self.block_until("done"))
            case "function":
                name = self.required_word()
                self.match(FUNCTION_BRACKETS)
                return self.function(name)
        return None

    def arithmetic(self) -> Traced | None:
        if self.peek() != "(" or not self.text.startswith("((", self.position):
            return None
        start, end = self.position, closing(self.text, self.position)
        if closing(self.text, start + 1) != end - 1:  # two subshells, one inside the other
            return None
        self.position = end
        return self.text.cut(start, end)

    def redirection(self) -> tuple[str, Traced] | None:
        self.match(SPACE)
        if not (operator := self.match(REDIRECTION)):
            return None
        target = self.required_word()
        if operator[1] in ("<<", "<<-"):
            self.documents.append(Document(operator[1], target))
        return operator[0], target

    def simple(self) -> Command:
        words: list[Traced] = []
        start = end = self.position
        document = output = None
        while True:
            if redirection := self.redirection():
                if redirection[0] == ">":
                    output = redirection[1]
                elif redirection[0] in ("<<", "<<-", "<<<"):
                    is_word = redirection[0] == "<<<"
                    document = Document(*redirection) if is_word else self.documents[-1]
            elif word := self.word():
                words.append(word)
                if len(words) == 1 and self.match(FUNCTION_BRACKETS):
                    return self.function(word)
            else:
                break
            end = self.position
        if end == start:
            raise self.unexpected()
        return Simple(words, self.text, start, end, document, output)

    def function(self, name: Traced) -> Function:
        self.skip_lines()
        start, body = self.position, self.command()
        return Function(name, body, self.text[start : self.position])

    def test(self) -> Simple:
        start, words = self.position - 2, [Traced("[[")]
        while words[-1] != "]]":
            self.skip_lines()
            operator = self.match(re.compile(r"&&|\|\||[<>()|&;]"))
            words.append(self.text.group(operator) if operator else self.required_word())
        return Simple(words, self.text, start, self.position)

    def if_clause(self) -> If:
        branches, keyword = [], "elif"
        while keyword == "elif":
            branches.append((self.block_until("then"), self.block()))
            keyword = self.expect("fi", "elif", "else")
        return If(branches, self.block_until("fi") if keyword == "else" else Block(()))

    def case_clause(self) -> Case:
        subject, items = self.required_word(), []
        self.skip_lines()
        self.expect("in")
        self.skip_lines()
        while not self.take("esac"):
            self.take("(")
            patterns = [self.required_word()]
            while self.expect(")", "|") == "|":
                patterns.append(self.required_word())
            items.append((patterns, self.block()))
            self.take(";;", ";&", ";;&")
            self.skip_lines()
        return Case(subject, items)

    def for_clause(self) -> For:
        header = self.arithmetic()
        name = next(header.matches(NAME), Traced("_")) if header else self.required_word()
        self.skip_lines()
        words = list(iter(self.word, None)) if self.take("in") else None
        self.take(";")
        self.skip_lines()
        start = self.position
        body = self.block_until("done" if self.expect("do", "{") == "do" else "}")
        jumps = re.compile(r"\b(break|continue)\b").search(self.text, start, self.position)
        return For(name, words, body, bool(jumps))
