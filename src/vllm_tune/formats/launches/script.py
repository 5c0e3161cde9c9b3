"""A shell script: its built-in commands, and the launches among the others."""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from vllm_tune.documents.traced import Traced, Unreadable, joined
from vllm_tune.formats.bash.conditions import holds
from vllm_tune.formats.bash.expansion import EXPORTS_ALL, Binding, Variables
from vllm_tune.formats.bash.flow import Flow, Outcome
from vllm_tune.formats.bash.syntax import Command, Document, Function, Simple, parse
from vllm_tune.formats.bash.words import split_words
from vllm_tune.formats.launches.files import View
from vllm_tune.formats.launches.found import Found, Kind, TextSlot, Variable
from vllm_tune.formats.scripts import PRELOAD_BLOCK
from vllm_tune.formats.shell import MAX_CHARACTERS
from vllm_tune.settings.placeholders import NAME, is_deferred, placeholder, unknown
from vllm_tune.settings.withholding import is_documented

if TYPE_CHECKING:
    from vllm_tune.formats.launches.reader import Reader

ASSIGNMENT = re.compile(rf"({NAME})(\[[^\]]*\])?(\+?)=")
DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
# Taken to succeed, so that what follows `cd x &&` is certain.
RELIABLE = (":", "true", "echo", "printf", "mkdir", "sleep", "ulimit", "umask")
FLAG_ON_NEXT_LINE = re.compile(r"[ \t\\]*(?:(?:#.*)?\n[ \t]*)+(--?[a-zA-Z][\w.-]*)")
MAX_VARIABLES = 2000
# Kept among the variables, so that each branch has its own: the working folder, and before its
# path, each file that the script writes.
FOLDER, WRITTEN = ".", ">"
WRITES_A_SCRIPT = re.compile(r"(?s)(echo|printf)\s.*> ?\S{0,256}\.(sh|sbatch|slurm)\b")


class Script(Flow):
    def __init__(
        self, reader: "Reader", base: Found, view: View, arguments: Sequence[Traced] | None
    ) -> None:
        variables = {name: Binding((v.value,), True, v.extent) for name, v in base.env.items()}
        own_path = variables.pop("0", None)
        folder = posixpath.dirname(own_path.values[0]) if own_path else view.folder
        super().__init__({**variables, "@": Binding(())}, reader.given, folder)
        self.reader, self.base, self.view = reader, base, view
        self.functions: dict[str, Function] = {}
        self.called: set[str] = set()
        # For each function or sourced file that is running: where it returned, and its locals.
        self.frames: list[tuple[list[Outcome], dict[str, Binding | None]]] = []
        # The commands that start no server, by their first word.
        self.others: list[Traced] = []
        if arguments is not None:
            self._set_arguments(arguments)

    def read(self, text: Traced) -> None:
        ending = self.merged(*self._run_file(text)) or self.variables
        for name in [name for name in self.functions if name not in self.called]:
            # Another script may call it, with arguments that we do not know.
            self.variables = {key: value for key, value in ending.items() if key != "#"}
            if name not in self.called and "vllm" in self.functions[name].text:
                self._call(name)
        self.variables = ending

    def _run_file(self, text: Traced) -> Outcome:
        if len(text) > MAX_CHARACTERS:
            raise Unreadable(text.at, "shell text is over the limit of 1 MiB", "Check the file.")
        if re.search(PRELOAD_BLOCK, text):
            text, self.base = (
                text.sub(PRELOAD_BLOCK, lambda _: ""),
                self.base._replace(preloads=True),
            )
        return (
            self._in_frame(parse(text), is_file=True) if text.strip() else Outcome(self.variables)
        )

    def _in_frame(self, body: Command, is_file: bool = False) -> Outcome:
        self.frames.append(([], {}))
        outcome = self.run(body, self.variables)
        returns, shadowed = self.frames.pop()
        # A sourced file that returns a failure, as the guards of env.sh do, starts no server.
        endings = [outcome, *(Outcome(each.passed) if is_file else each for each in returns)]
        return Outcome(*(_restored(state, shadowed) for state in self.any_of(endings)))

    def define(self, function: Function) -> None:
        self.functions[str(function.name)] = function
        self.bind(f"{function.name}()", Binding(()))

    def _call(self, name: str, arguments: Sequence[Traced] | None = None) -> Outcome:
        self.called.add(name)
        outer = {key: self.variables.get(key) for key in "@#"}
        if arguments is not None:
            self._set_arguments(arguments)
        function = self.functions.pop(name)  # a call of itself is then an unknown command
        outcome = self._in_frame(function.body)
        self.functions.setdefault(name, function)
        return Outcome(*(_restored(state, outer) for state in outcome))

    def _set_arguments(self, arguments: Sequence[Traced]) -> None:
        count = Binding((Traced(str(len(arguments))),))
        self.variables = {**self.variables, "@": Binding(tuple(arguments)), "#": count}

    def command(self, command: Simple) -> Outcome:
        text, written = command.text, command.words
        if WRITES_A_SCRIPT.match(text):  # we do not follow that, so it must count as unread
            return self.decided(True)
        self.reader.understand(text)
        count = next((i for i, w in enumerate(written) if not ASSIGNMENT.match(w)), len(written))
        prefix, rest = written[:count], written[count:]
        if rest and rest[0] in DECLARATIONS:
            outcome = self._declare(rest[0], rest[1:])
        elif rest and rest[0] == "[[":
            operands = [self.pattern(word) for word in rest[1:-1]]
            outcome = self.decided(None if re.search("[<>(]", text) else holds(operands, True))
        elif words := [field for word in rest for field in self.fields(word)]:
            outer = {match[1]: self.variables.get(match[1]) for match in _assignments(prefix)}
            for word in prefix:
                self._bind_word(word, is_exported=True)
            outcome = Outcome(*(_restored(s, outer) for s in self._execute(words, command)))
        else:
            for word in prefix:
                self._bind_word(word)
            outcome = self.decided(None if self.substitutions else True)
        while self.substitutions:  # as in `id=$(docker run -d ...)`
            if "vllm" in (inner := self.substitutions.pop()):
                with contextlib.suppress(Unreadable):
                    self.reader.script(inner, self.launch_so_far(), self._view)
        return outcome

    def _assigned(self, word: Traced) -> tuple[str, Binding]:
        (match,) = _assignments([word])
        name, value = match[1], word.cut(match.end())
        if match[2]:  # one element of an array
            self.forget([word.group(match, 1)])
            return name, self.variables[name]
        old = self.look_up(name, word) if match[3] else ()
        if value.startswith("(") and value.endswith(")"):
            items = (field for item in split_words(value.cut(1, -1)) for field in self.fields(item))
            values = (*(old if name in self.variables else ()), *items)
        else:
            values = (joined([*old[:1], self.text(value)]).written_as(value.extent), *old[1:])
        was, is_exported = self.variables.get(name, Binding(())), self.exports_all or name == "PATH"
        may_be_private = was.may_be_private and not is_exported
        return name, Binding(values, is_exported or was.is_exported, word.extent, may_be_private)

    def _bind_word(self, word: Traced, is_exported: bool = False) -> None:
        name, binding = self._assigned(word)
        self.bind(name, _exported(binding) if is_exported else binding)
        if len(self.variables) > MAX_VARIABLES:
            raise Unreadable(word.at, f"more than {MAX_VARIABLES:,} variables", "Check the file.")

    def _declare(self, builtin: str, written: Sequence[Traced]) -> Outcome:
        options = "".join(word for word in written if word.startswith("-"))
        exports = "x" in options or (builtin == "export" and "n" not in options)
        declared = []  # every word is expanded before any is assigned
        for word in (word for word in written if not word.startswith("-") and "f" not in options):
            if ASSIGNMENT.match(word):
                declared.append(self._assigned(word))
            else:
                declared += filter(None, (self._named(f, builtin) for f in self.fields(word)))
        is_local = builtin not in ("export", "readonly") and "g" not in options
        for name, binding in declared:
            if is_local and len(self.frames) > 1:
                self.frames[-1][1].setdefault(name, self.variables.get(name))
            stays = binding.is_exported and builtin != "export"
            self.bind(name, _exported(binding) if exports else binding._replace(is_exported=stays))
        return Outcome(self.variables)

    def _named(self, field: Traced, builtin: str) -> tuple[str, Binding] | None:
        """What `export NAME` or `export "NAME=value"` declares."""
        name, equals, _ = field.partition("=")
        if not re.fullmatch(NAME, name):
            message = f"only a run would tell what `{builtin} {name}` sets"
            self.base = self.base.doubting(Kind.UNKNOWN, field.at, message, "Name each variable.")
            return None
        if equals:
            return name, Binding((field.cut(len(name) + 1),), extent=field.extent)
        inherited = (field.stand_in(placeholder(name)),) if builtin == "export" else ()
        new = Binding(inherited, extent=field.extent)
        return name, new if builtin == "local" else self.variables.get(name, new)

    def _execute(self, words: Sequence[Traced], command: Simple) -> Outcome:
        name, arguments = words[0], words[1:]
        if name in self.functions:
            return self._call(name, arguments)
        if command.document and words == ["cat"] and not re.search(">(?!&)", command.text):
            self.reader.understand(command.document.body)  # it is only shown, as a script's help is
        elif command.document and self._feed(words, command.document, command.output):
            return self.decided(None)
        match name:
            case "[" | "test":
                is_closed = name == "[" and arguments[-1:] == ["]"]
                return self.decided(holds(arguments[:-1] if is_closed else arguments, False))
            case "false":
                return self.decided(False)
            case "exit":
                return Outcome(None)
            case "return":
                is_known = arguments and arguments[0].isdecimal()
                self.frames[-1][0].append(self.decided(arguments[0] == "0" if is_known else None))
                return Outcome(None)
            case "source" | "." if arguments:
                return self._source(arguments[0])
            case "eval" if arguments and not is_deferred(arguments[0].partition(" ")[0]):
                return self._run_file(joined(arguments, " "))
            case "read" | "mapfile" | "readarray" | "getopts" | "let":
                self.forget(n for word in arguments for n in word.matches(rf"^{NAME}(?![\w:])"))
                return self.decided(None)
            case "printf" if arguments[:1] == ["-v"]:
                self.forget(arguments[1:2])
            case "unset" | "set" | "shift" | "cd":
                self._change_state(name, arguments)
            case _:
                self._start(words, command)
                ends = name == "exec" and arguments
                return Outcome(None) if ends else self.decided(name in RELIABLE or None)
        return Outcome(self.variables)

    def _feed(self, words: Sequence[Traced], document: Document, output: Traced | None) -> bool:
        """Follows a here-document. True if the command does no more than take it."""
        try:
            is_word = document.operator == "<<<"
            body = (
                self.text(document.body)
                if is_word
                else self.document(document.body, document.is_quoted)
            )
        except Unreadable:
            return False
        if words[:-1] == ["read", "-r", "-d", ""]:
            self.assign(words[-1], next(body.matches(r"(?s)\S(.*\S)?"), Traced()))
            return True
        path = words[-1] if "tee" in words[:2] and "-a" not in words else ""
        path = self.text(output) if output and words == ["cat"] else path
        if path:
            self.bind(WRITTEN + self._view.path(path), Binding((body,)))
        if "vllm" in body:
            self.reader.document(words, body, path, self.launch_so_far(), self._view)
        return bool(path)

    def _change_state(self, builtin: str, arguments: Sequence[Traced]) -> None:
        if builtin == "unset":
            self.variables = {**self.variables, **{str(name): Binding(()) for name in arguments}}
        elif builtin == "cd" and arguments:
            self.bind(FOLDER, Binding((Traced(self._view.path(arguments[-1])),)))
        elif builtin == "shift" and "#" in self.variables:
            count = int(arguments[0]) if re.fullmatch("[0-9]{1,4}", "".join(arguments)) else 1
            self._set_arguments(self.variables["@"].values[count:])
        elif builtin == "set" and "--" in arguments:
            self._set_arguments(arguments[arguments.index("--") + 1 :])
        elif builtin == "set":
            for sign in re.findall(r"([-+])(?:[a-z]*a|o allexport)", " ".join(arguments)):
                self.bind(EXPORTS_ALL, Binding((), is_exported=sign == "-"))

    def _source(self, path: Traced) -> Outcome:
        own_folder = posixpath.join(self.folder, "")
        is_nearby = not is_deferred(path) and (path[:1] != "/" or path.startswith(own_folder))
        if not is_nearby or "activate" in posixpath.basename(path):
            message = f"{path} sets up the machine, and was not read"
            self.base = self.base.doubting(Kind.LEFT_OUT, path.at, message)
        elif (text := self._view.open(path)) is None:
            message = f"{path} is sourced, but is not here"
            fix = "Put it beside the script, or remove the line."
            self.base = self.base.doubting(Kind.UNKNOWN, path.at, message, fix)
        else:
            return self._run_file(text)
        return Outcome(self.variables)

    @property
    def _view(self) -> View:
        def open_file(path: str) -> Traced | None:
            if not (written := self.variables.get(WRITTEN + path)):
                return self.view.open_file(path)
            text = joined(written.values)
            return None if unknown(f"${WRITTEN}{path}") in text else text  # branches differ

        folder = self.variables.get(FOLDER, Binding((Traced(self.view.folder),)))
        return self.view._replace(open_file=open_file, folder=joined(folder.values))

    def launch_so_far(self, exports_all: bool = False) -> Found:
        """What a command would inherit here."""
        named = {n: b for n, b in self.variables.items() if b.values and re.fullmatch(NAME, n)}
        env = {
            name: Variable(_inherited(name, binding), binding.extent)
            for name, binding in named.items()
            if (binding.is_exported or exports_all) and len(binding.values) == 1
        }
        private = {name: " ".join(b.values) for name, b in named.items() if name not in env}
        return self.base._replace(env=_readers_first(env), private={**self.base.private, **private})

    def _start(self, words: Sequence[Traced], command: Simple) -> None:
        reader, text = self.reader, command.text
        before = len(reader.found)
        if any(re.search("(?i)vllm|^--|sh$", word) for word in words):
            slots = TextSlot(text.at, "export ", "\n"), TextSlot(text.at)
            reader.command(words, self.launch_so_far().with_slots(*slots), self._view)
        if len(reader.found) == before:
            self.others.append(words[0])
        reader.found[before:] = (self._checked(f, command) for f in reader.found[before:])

    def _checked(self, found: Found, command: Simple) -> Found:
        """With what the script's author is unlikely to have meant."""
        script, text = command.script, command.text
        if lost := FLAG_ON_NEXT_LINE.match(script, command.end):
            message = f"{lost[1]} does not reach vLLM, as the command ends on an earlier line"
            fix = "End each line of the command with a backslash, with no space or comment after."
            found = found.doubting(Kind.BROKEN, script.offsets[lost.start(1)], message, fix)
        if "#" not in self.variables and re.search(r"\$\{?[@*]", text):
            message = 'the script\'s own arguments, "$@", are taken to be none'
            found = found.doubting(Kind.LEFT_OUT, text.at, message)
        for name, binding in self.variables.items():
            is_used = re.search(rf"\$\{{?{re.escape(name)}\b|-e {re.escape(name)}\b", script)
            if binding.extent and not (binding.is_exported or is_used) and is_documented(name):
                message = f"{name} is not exported, so vLLM does not see it"
                found = found.doubting(Kind.LOST, binding.extent.start, message, "Export it.")
        return found


def _assignments(words: Sequence[Traced]) -> Iterator[re.Match[str]]:
    return filter(None, map(ASSIGNMENT.match, words))


def _exported(binding: Binding) -> Binding:
    return binding._replace(is_exported=True, may_be_private=False)


def _inherited(name: str, binding: Binding) -> Traced:
    (value,) = binding.values
    is_open = binding.may_be_private and not is_deferred(value)
    return value.stand_in(unknown(f"${name}")) if is_open else value


def _restored(state: Variables | None, earlier: Mapping[str, Binding | None]) -> Variables | None:
    if state is None or not earlier:
        return state
    return {name: binding for name, binding in {**state, **earlier}.items() if binding}


def _readers_first(env: Mapping[str, Variable]) -> dict[str, Variable]:
    """A `$NAME` in a value is the outer one, so in env.sh it must be read before it is set."""
    uses = {name: set(re.findall(rf"[\ufdd0{{$]({NAME})", v.value)) for name, v in env.items()}
    outer = {used for name, names in uses.items() for used in names - {name}}
    is_changed = {name for name in outer & env.keys() if env[name].value != placeholder(name)}
    return dict(sorted(env.items(), key=lambda item: item[0] in is_changed))
