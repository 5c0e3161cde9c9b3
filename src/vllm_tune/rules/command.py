"""The command that starts vLLM, and what its container or job is given."""

from collections.abc import Iterator

from vllm_tune.formats.launches.found import Kind
from vllm_tune.formats.launches.meaning import Meaning
from vllm_tune.rules.finding import Problem, RuleSet
from vllm_tune.settings.launch import Launch, show
from vllm_tune.settings.placeholders import is_deferred
from vllm_tune.settings.ranks import Layout, local_ranks, uses_ray
from vllm_tune.units import GIB, gib

RULES: RuleSet[Meaning] = RuleSet("Launch commands")
# Flags that bear on no other flag and on no estimate, by their last word.
INERT = ("port", "host", "addr", "address", "name", "key", "token", "dir", "path", "template")


def open_flags(launch: Launch) -> list[str]:
    """Those that an evaluation needs, and that are known only at launch."""
    flags = launch.flags.items()
    unknown = (key for key, value in flags if isinstance(value, str) and is_deferred(value))
    return [key for key in unknown if key != "model" and key.rpartition("-")[2] not in INERT]


def _doubted(read: Meaning, *kinds: Kind) -> Iterator[Problem]:
    for doubt in read.doubts:
        if doubt.kind in kinds:
            yield Problem(None, doubt.message, doubt.fix, place=read.files.place(doubt.at))


@RULES.rule("error")
def broken_command(read: Meaning) -> Iterator[Problem]:
    """vLLM does not get the command that was meant: a backslash is missing, a word belongs to no
    flag, a flag has no value, or the text has a web page's quotes or dashes."""
    return _doubted(read, Kind.BROKEN, Kind.MENDED)


@RULES.rule("warning")
def lost_setting(read: Meaning) -> Iterator[Problem]:
    """A setting never reaches vLLM: a variable is not exported or `sudo` drops it, a `$(NAME)` is
    not defined, or a later use of the flag replaces it."""
    return _doubted(read, Kind.LOST)


@RULES.rule("note")
def not_evaluated(read: Meaning) -> Iterator[Problem]:
    """Part of the launch is known only at run time, or is in a file that is not here. The rest
    is checked."""
    for problem in _doubted(read, Kind.UNKNOWN):
        yield problem._replace(fix="")
    for key in open_flags(read.launch):
        yield Problem(key, f"{key} is {show(read.launch.flags[key])}, known only at run time", "")


@RULES.rule("error")
def config_joined(read: Meaning) -> Iterator[Problem]:
    """vLLM accepts `--config=FILE` and never reads the file, then serves its built-in
    default model. Write `--config FILE`, as two items in Kubernetes' `args`."""
    for word in read.found.words:
        if word.startswith("--config="):
            fix = f"Write `{word.replace('=', ' ', 1)}`, as two words."
            yield Problem("config", f"vLLM never reads {word}", fix)


@RULES.rule("error")
def model_position(read: Meaning) -> Iterator[Problem]:
    """The model must come straight after `vllm serve`. After `--config` vLLM does not
    find it, and after `--served-model-name` it becomes one more name."""
    words, spans = read.found.words, read.arguments.spans
    names = read.launch.flags.get("served-model-name", [])
    is_positional = [span.start for span in spans.get("model", ()) if words[span.start][0] != "-"]
    if any(is_positional) and read.found.config and not _configured_model(read):
        fix = f"Write `vllm serve {words[is_positional[0]]}` first."
        yield Problem("model", "the model follows --config", fix)
    elif "model" not in read.launch.flags and "served-model-name" in spans and len(names) > 1:
        fix = f"Write `vllm serve {names[-1]}` first."
        yield Problem("served-model-name", "the model follows --served-model-name", fix)


def _configured_model(read: Meaning) -> object:
    return next((reading.value for reading in read.readings if reading.key == "model"), None)


@RULES.rule("warning")
def model_conflict(read: Meaning) -> Iterator[Problem]:
    """The command and its config file name different models. The command wins."""
    named, configured = read.arguments.launch.text("model"), _configured_model(read)
    if named and configured not in (None, named) and not is_deferred([named, configured]):
        message = f"the command serves {named}, and its config names {configured}"
        yield Problem("model", message, "Name the model in one place.")


@RULES.rule("error")
def resources_mismatch(read: Meaning) -> Iterator[Problem]:
    """The container or job gets fewer GPUs than its layout has ranks, or less memory than
    `VLLM_CPU_KVCACHE_SPACE` asks for. A warning when a container has GPUs that no rank uses."""
    launch = read.launch
    gpus, memory_bytes = launch.resources.gpus, launch.resources.memory_bytes
    is_open = any(key.endswith(("size", "local", "nodes")) for key in open_flags(launch))
    if is_open or uses_ray(launch) or any(doubt.kind is Kind.UNKNOWN for doubt in read.doubts):
        return
    ranks, layout = local_ranks(launch), Layout.of(launch)
    key = next((key for key in launch.flags if key.endswith("parallel-size")), None)
    if gpus and gpus < ranks:
        message = f"{layout} needs {ranks} GPUs here, and it is given {gpus}"
        yield Problem(key, message, f"Give it {ranks} GPUs, or use a smaller layout.")
    elif gpus and gpus > ranks and read.found.image:
        message = f"it is given {gpus} GPUs, and {layout} uses {ranks}"
        yield Problem(key, message, f"Give it {ranks}, or use a larger layout.", "warning")
    space = launch.env.get("VLLM_CPU_KVCACHE_SPACE", "")
    if memory_bytes and not gpus and space.isdecimal() and ranks * int(space) * GIB >= memory_bytes:
        message = f"the caches of {ranks} rank(s) alone take its limit of {gib(memory_bytes)}"
        yield Problem("VLLM_CPU_KVCACHE_SPACE", message, "Lower it, or raise the memory limit.")
