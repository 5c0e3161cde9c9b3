"""Launches outside containers: systemd's units, and the scripts that a shell or Slurm runs."""

import posixpath
import re
from collections.abc import Iterator, Mapping

from vllm_tune.documents.traced import Traced
from vllm_tune.formats.bash.expansion import unsplit_if_unknown
from vllm_tune.formats.bash.paste import tidy
from vllm_tune.formats.bash.words import plain_words
from vllm_tune.formats.launches import quantities
from vllm_tune.formats.launches.files import View
from vllm_tune.formats.launches.found import Found, Kind, TextSlot, assignment
from vllm_tune.formats.launches.reader import Reader, with_env_file
from vllm_tune.settings.launch import Resources
from vllm_tune.settings.placeholders import NAME, placeholder, unknown

CONTINUATION = r"\\\n(?:[ \t]*[#;].*\n)*"
DIRECTIVE = re.compile(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*\S|)")
SLURM_OPTION = re.compile(r"(?<=\s)(--[\w-]+|-[A-Za-z])[= \t]*([^\s#-][^\s#]*)?")


def read_unit(reader: Reader, text: Traced, disk: View) -> None:
    text = text.sub(CONTINUATION, lambda _: " ")
    lines = [(line[1], _specified(text.group(line, 2)), line) for line in DIRECTIVE.finditer(text)]
    last = {key: value for key, value, _ in lines}

    def open_file(path: str) -> Traced | None:
        """A unit names its files where they are installed; a repository has them beside it."""
        return disk.open(posixpath.basename(path))

    view = View(open_file, last.get("WorkingDirectory", "/"), follows_scripts=True)
    limits = Resources(
        cpus=quantities.cpus(last.get("CPUQuota", "")),
        memory_bytes=quantities.memory_bytes(last.get("MemoryMax", "")),
        are_nested=True,
    )
    base = Found(resources=limits)
    for key, value, _ in lines:
        if key == "Environment":
            for word in plain_words(value):
                base = base.with_env(assignment(word))
        elif key != "ExecStart":
            reader.understand(value)
    for path in (value for key, value, _ in lines if key == "EnvironmentFile"):  # these win
        base = with_env_file(base, path.cut(len(path) - len(path.lstrip("-"))), view)
    known = {
        **{n: Traced(v) for n, v in reader.given.items()},
        **{n: v.value for n, v in base.env.items()},
    }
    for key, value, line in lines:
        if key == "ExecStart":
            command = value.cut(len(value) - len(value.lstrip("-@+!:")))
            words = [new for word in plain_words(command) for new in _expanded(word, known)]
            slot = TextSlot(text.offsets[line.start(1)], "Environment=", "\n")
            reader.command(words, base.with_slots(slot), view)


def _specified(value: Traced) -> Traced:
    return value.sub("%[%a-zA-Z]", lambda match: "%" if match[0] == "%%" else unknown(match[0]))


def _expanded(word: Traced, known: Mapping[str, Traced]) -> Iterator[Traced]:
    """`$NAME` expands only as a word of its own, and is then split. `${NAME}` never is."""
    if alone := re.fullmatch(rf"\$({NAME})", word):
        value = known.get(alone[1], word.stand_in(placeholder(alone[1])))
        yield from map(unsplit_if_unknown, plain_words(value))
    else:
        yield word.sub(
            rf"\$\$|\$\{{({NAME})\}}", lambda m: known.get(m[1], placeholder(m[1])) if m[1] else "$"
        )


def read_script(reader: Reader, text: Traced, view: View) -> None:
    meant, mended = tidy(text)
    before = len(reader.found)
    reader.script(meant, _with_slurm_limits(text), view)
    for index, found in enumerate(reader.found[before:], before):
        ends = [word.extent.end for word in found.words if word.extent] or [found.at]
        texts = (*found.words, *(variable.value for variable in found.env.values()))
        used = {offset for text in texts for offset in text.offsets} if mended else set()
        own = (p for p in mended if found.at <= p.at <= max(ends) or not used.isdisjoint(p.offsets))
        if place := next(own, None):
            is_line_end = place.startswith("\\")
            what = "ends the command here" if is_line_end else f"takes {str(place)!a} as it is"
            fix = "Put nothing after a backslash." if is_line_end else "Type it in plain ASCII."
            reader.found[index] = found.doubting(Kind.MENDED, place.at, f"a shell {what}", fix)


def _with_slurm_limits(text: Traced) -> Found:
    """What one node of the job gets."""
    lines = text.matches(r"(?m)^#SBATCH[^#\n]*")
    options = {m[1]: line.group(m, 2) for line in lines for m in SLURM_OPTION.finditer(line)}
    is_one_node = options.get("--nodes", options.get("-N", "1")) == "1"
    is_one_task = all(
        options.get(key, "1") == "1" for key in ("-n", "--ntasks", "--ntasks-per-node")
    )
    keys = ["--gpus-per-node", *(["--gpus", "-G"] if is_one_node else [])]
    keys += ["--gpus-per-task"] if is_one_task else []
    stated = next(filter(None, map(options.get, keys)), None)
    gres = options.get("--gres", Traced()).matches(r"gpu:[^,]*")
    counts = tuple((stated or next(gres, Traced())).matches(r"(?<![^:])\d+$"))
    memory = options.get("--mem", "")
    limits = Resources(
        gpus=quantities.count(counts[0]) if counts else None,
        cpus=quantities.cpus(options.get("--cpus-per-task") or options.get("-c", "")),
        memory_bytes=quantities.memory_bytes(f"{memory}M" if memory.isdecimal() else memory),
        are_nested=True,
    )
    return Found(resources=limits, gpu_counts=counts)
