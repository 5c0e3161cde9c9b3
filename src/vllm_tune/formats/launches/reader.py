"""What every format comes down to: a command line, and whether it starts vLLM."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence

from vllm_tune.documents.traced import NOWHERE, Span, Traced, Unreadable, Unsplit
from vllm_tune.formats.config_file import parse_entries
from vllm_tune.formats.launches import quantities
from vllm_tune.formats.launches.files import Files, View, container_view, dotenv
from vllm_tune.formats.launches.found import (
    Config,
    Found,
    Kind,
    TextSlot,
    Variable,
    assignment,
)
from vllm_tune.formats.launches.script import Script
from vllm_tune.formats.launches.wrappers import wrapped
from vllm_tune.settings.argv import serve_position
from vllm_tune.settings.placeholders import placeholder

STARTS_VLLM = re.compile(r"""\bvllm["',\s\\-]{1,80}serve\b|vllm\.entrypoints\.\S*api_server""")
# Flags that no other server has.
OWN_FLAGS = re.compile(
    r"--(max.model.len|max.num.(seqs|batched.tokens)|gpu.memory.utilization|enforce.eager)\b"
)
SERVER_IMAGE = re.compile(
    r"(?!.*(router|proxy|operator|exporter|controller|bench|-sim|-ui))(.*vllm|.*llm-d-(cuda|cpu))"
)
OFFICIAL_IMAGE = re.compile(r"vllm/vllm-openai(-cpu|-rocm)?([:@]|$)")
PROGRAM = re.compile(r"(ba|da|z|k|a)?sh|python[\d.]*|ray|vllm|.*\.(sh|py)")
APPTAINER_IMAGE = re.compile(r".*vllm.*\.sif|docker://.*vllm.*")
SHELL = re.compile(r"(ba|da|z|k|a)?sh")
RUNS_INPUT = re.compile(rf"{SHELL.pattern}|ssh|su|sbatch|qsub|bsub")
# These take `vllm serve` as text, and do not run it.
TALKERS = re.compile(
    r"echo|printf|[ef]?grep|pgrep|pkill|killall|man|sed|awk|git|logger|_?(log|print)\w*"
    r"|info|warn(ing)?|error|die|usage|alias|trap"
)
DOCKER_SWITCHES = re.compile(
    r"-[dirtPq]+|--(rm|privileged|detach|interactive|tty|init|read-only|publish-all|quiet"
    r"|no-healthcheck|oom-kill-disable|replace|sig-proxy|use-api-socket)"
)
MAX_LAUNCHES = 2000
MAX_SCRIPT_DEPTH = 8


class Reader:
    """Each method takes the launch as far as it is known, and adds what it finds to `found`."""

    def __init__(
        self,
        files: Files,
        given: Mapping[str, str],
        read_embedded: Callable[["Reader", Traced, str, View], None],
    ) -> None:
        self.files = files
        self.given = given
        # Reads a text in any format, given its name if it has one.
        self.read_embedded = read_embedded
        self.found: list[Found] = []
        # Text that names vLLM and whose meaning we know, whether or not it starts a server.
        self.understood: list[Span] = []
        self.depth = 0

    def understand(self, *texts: Traced) -> None:
        self.understood += (t.extent for t in texts if t.extent and "vllm" in t)

    def script(
        self, text: Traced, base: Found, view: View, arguments: Sequence[Traced] | None = None
    ) -> None:
        if self.depth >= MAX_SCRIPT_DEPTH:
            raise Unreadable(text.at, "scripts start each other too deeply", "Look for a loop.")
        self.depth += 1
        Script(self, base, view, arguments).read(text)
        self.depth -= 1

    def document(
        self, words: Sequence[Traced], text: Traced, path: str, base: Found, view: View
    ) -> None:
        """A here-document, which `words` run, or apply, or write to `path`."""
        names = [posixpath.basename(word) for word in words]
        shell = next((i for i, name in enumerate(names) if RUNS_INPUT.fullmatch(name)), None)
        if shell is None or path or re.search(r"\b(cat|tee|kubectl)\b", " ".join(words[shell:])):
            self.read_embedded(self, text, path, view)
        else:
            end = shell if SHELL.fullmatch(names[shell]) else len(words)
            self.script(text, wrapped(words[:end], base), view)

    def container(
        self,
        entrypoint: Sequence[Traced] | None,
        command: Sequence[Traced],
        base: Found,
        view: View,
    ) -> None:
        """With no `entrypoint`, the image's own applies."""
        first = command[0] if command else Traced()
        is_official = OFFICIAL_IMAGE.search(base.image)
        is_program = PROGRAM.fullmatch(posixpath.basename(first)) or serve_position(command)
        if entrypoint is None and is_program and is_official:
            message = f"this image runs `vllm serve` itself, and passes it {first} as the model"
            base = base.doubting(Kind.MENDED, first.at, message, "Set the entry point.")
        # Another image may have any entry point, so its arguments must look like vLLM's.
        has_flags = any(word.startswith("-") for word in command[:2]) or first == "serve"
        is_server = SERVER_IMAGE.match(base.image) or any(map(OWN_FLAGS.match, command))
        if entrypoint is None and not is_program and (is_official or (is_server and has_flags)):
            self.launch(
                command[1:] if first == "serve" else command, base._replace(at=first.at), view
            )
        else:
            self.command([*(entrypoint or ()), *command], base, view)

    def command(self, words: Sequence[Traced], base: Found, view: View) -> None:
        names = [posixpath.basename(word) for word in words[:64]]
        if not words or TALKERS.fullmatch(names[0]):
            return self.understand(*words)
        position = serve_position(words)
        for index, name in enumerate(names[: position[0] if position else None]):
            rest = words[index + 1 :]
            if name in ("docker", "podman", "nerdctl") and "run" in rest[:2]:
                return self._docker(rest[rest.index("run") :], wrapped(words[:index], base), view)
            if not position and "run" in words[:index] and APPTAINER_IMAGE.fullmatch(words[index]):
                self.understand(words[index])
                inside = wrapped(words[:index], base)._replace(image=str(words[index]))
                return self.container(None, rest, inside, view)
            if SHELL.fullmatch(name):
                return self._shell(rest, wrapped(words[:index], base), view)
            if STARTS_VLLM.search(words[index]) and " " in words[index] and index:
                # As in `ssh host "..."`, `tmux new "..."` or `sbatch --wrap="..."`.
                text = words[index].sub(r"^--[\w-]+=", lambda _: "")
                return self.script(text, wrapped(words[:index], base), view)
            is_script = view.follows_scripts and (index == 0 or name.endswith(".sh"))
            if is_script and re.match(r"#!.*sh\b", view.open(words[index]) or ""):
                return self._script_file(words[index:], wrapped(words[:index], base), view)
        if position:
            start, end = position
            self.understand(Traced("vllm", extent=Span(words[start].at, words[end - 1].at + 1)))
            self.understand(*words[start:end])
            self.launch(
                words[end:], wrapped(words[:start], base)._replace(at=words[start].at), view
            )
        return None

    def launch(self, words: Sequence[Traced], base: Found, view: View) -> None:
        if not (words or base.fields) or {"--help", "-h"} & {w.partition("=")[0] for w in words}:
            return
        if len(self.found) >= MAX_LAUNCHES:
            problem = f"the file has more than {MAX_LAUNCHES:,} launches"
            raise Unreadable(base.at, problem, "Split it.")
        found = base._replace(words=tuple(words))
        if "--config" in words[:-1]:
            path = words[words.index("--config") + 1]
            if (text := view.open(path)) is None:
                message = f"its config {path} is not here"
                found = found.doubting(Kind.UNKNOWN, path.at, message, "Give that file instead.")
            else:
                name = self.files.place(text.at).path if text else path
                found = found._replace(config=Config(text, parse_entries(text, name)))
        self.found.append(found)

    def _shell(self, words: Sequence[Traced], base: Found, view: View) -> None:
        options, rest = "", list(words)
        while rest and re.fullmatch(r"[-+][\w-]*", rest[0]):
            option = rest.pop(0)
            options += "" if option.startswith("--") else option
            rest = rest[1:] if option.endswith("o") else rest
        if rest and "c" in options:
            if (flags := [w for w in rest[1:] if re.match(r"--\w", w)]) and not re.search(
                r"\$\{?[@*\d]", rest[0]
            ):
                message = f"{flags[0].partition('=')[0]} goes to the shell, and not to vLLM"
                base = base.doubting(Kind.LOST, flags[0].at, message, "Put it in the -c command.")
            self.script(rest[0], base, view, rest[2:])
        elif rest and view.follows_scripts:
            self._script_file(rest, base, view)

    def _script_file(self, words: Sequence[Traced], base: Found, view: View) -> None:
        if text := view.open(words[0]):
            script = Variable(Traced(view.path(words[0])))
            self.script(text, base.with_env({"0": script}), view, words[1:])

    def _docker(self, words: Sequence[Traced], outer: Found, view: View) -> None:
        options, rest = _docker_options(words[1:])
        base = Found(doubts=outer.doubts, private=outer.private, image=str(rest[0]) if rest else "")
        base = base.with_slots(TextSlot(rest[0].at if rest else NOWHERE, "-e "))
        mounts, entrypoint, folder, left_out = {}, None, "", {}
        for option, value in options:
            if option in ("-e", "--env"):
                passed = outer.env.get(value, Variable(value.stand_in(placeholder(value))))
                base = base.with_env(assignment(value) or {str(value): passed})
            elif option == "--env-file":
                base = with_env_file(base, value, view)
            elif option == "--entrypoint":
                entrypoint = [value] if value else []
            else:
                left_out[option] = value
                source, _, target = value.partition(":")
                if option == "--mount":
                    source, target = (
                        _mount_field(value, n) for n in ("source|src", "target|d\\w*")
                    )
                if option in ("-v", "--volume", "--mount"):
                    here = re.sub("^.(PWD|\\$\\(pwd\\)).", ".", source)
                    mounts[target.partition(":")[0]] = view.mounted(here)
                folder = value if option in ("-w", "--workdir") else folder
        if left_out:
            message = f"Docker's own options are not part of a vLLM config: {', '.join(left_out)}"
            base = base.doubting(Kind.LEFT_OUT, words[0].at, message)
        self.understand(*rest[:1])
        base = _with_docker_limits(base, left_out)
        self.container(entrypoint, rest[1:], base, container_view(mounts, folder))


def with_env_file(base: Found, path: Traced, view: View) -> Found:
    if (text := view.open(path)) is not None:
        return base.with_env(dotenv(text))
    message = f"the variables in {path} were not read, as it is not here"
    return base.doubting(Kind.LEFT_OUT, path.at, message)


def _mount_field(mount: str, names: str) -> str:
    return "".join(re.findall(rf"(?:^|,)(?:{names})=([^,]*)", mount))


def _docker_options(words: Sequence[Traced]) -> tuple[list[tuple[str, Traced]], Sequence[Traced]]:
    """The options with their values, and the image with its command."""
    options, position = [], 0
    while position < len(words) - 1:
        word = words[position]
        option, equals, _ = word.partition("=")
        following = words[position + 1]
        is_vllms = OWN_FLAGS.match(following) or following.startswith("--model")
        if isinstance(word, Unsplit) and following.startswith("-") and not is_vllms:
            position += 1  # more options, which a variable holds
            continue
        if not word.startswith("-"):
            break
        if re.fullmatch(r"-[evpmw].+", option):
            options.append((option[:2], word.cut(2)))
        elif equals or DOCKER_SWITCHES.fullmatch(option):
            options.append((option, word.cut(len(option) + 1)))
        else:
            position += 1
            options.append((option, words[position]))
        position += 1
    return options, words[position:]


def _with_docker_limits(base: Found, options: Mapping[str, Traced]) -> Found:
    gpus = options.get("--gpus", Traced())
    listed = re.fullmatch(r'"?device=([\w,-]+)"?', gpus)
    resources = base.resources._replace(
        gpus=len(listed[1].split(",")) if listed else quantities.count(gpus),
        cpus=quantities.cpus(options.get("--cpus", "")),
        memory_bytes=quantities.memory_bytes(options.get("--memory") or options.get("-m", "")),
    )
    return base._replace(resources=resources, gpu_counts=(gpus,) if gpus.isdecimal() else ())
