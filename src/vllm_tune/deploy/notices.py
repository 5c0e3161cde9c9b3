"""What a user should know before running a recipe: the files it names, the code it trusts."""

import os
import re
from collections.abc import Iterator, Sequence

from vllm_tune.errors import TuneError
from vllm_tune.settings.launch import Launch, Origin, Setting
from vllm_tune.settings.placeholders import is_deferred

FILE_FLAGS = ("chat-template", "reasoning-parser-plugin", "tool-parser-plugin")
# The working folder of vLLM's images, which holds its examples/.
IMAGE_FOLDER = "/vllm-workspace"
CODE_FLAGS = ("trust-remote-code", "middleware", "worker-cls", "worker-extension-cls")
CODE_VARIABLES = (
    r"(?i)LD_\w+|DYLD_\w+|PATH|PYTHON(PATH|HOME|STARTUP)|HF_ENDPOINT|VLLM_PLUGINS|\w+_PROXY"
)


def named_files(launch: Launch) -> dict[str, str]:
    """The relative files that the config names, by flag."""
    paths = {key: launch.text(key) for key in FILE_FLAGS}
    return {
        key: path
        for key, path in paths.items()
        if re.fullmatch(r"[^/{}\s][^{}\n]*\.\w+", path) and not is_deferred(path)
    }


def _where_from(launch: Launch, path: str) -> str:
    if path.startswith("examples/"):
        return (
            f"It is in vLLM's source tree, and under {IMAGE_FOLDER} in its images "
            "(ROCm: /app/vllm); start vLLM there, or copy the file."
        )
    review = " It is code that vLLM runs, so read it first." if path.endswith(".py") else ""
    command = f"hf download {launch.text('model')} {path} --local-dir ."
    return f"Such files come from the model's repository: `{command}`.{review}"


def notices(launch: Launch, is_remote: bool) -> Iterator[str]:
    for key, path in named_files(launch).items():
        hint = "" if os.path.isfile(path) else f" {_where_from(launch, path)}"
        yield f"{key} names {path}, which must exist where vLLM starts.{hint}"
    if is_remote:
        keys = [key for key in CODE_FLAGS if launch.flags.get(key)]
        keys += (name for name in launch.env if re.fullmatch(CODE_VARIABLES, name))
        if theirs := [key for key in keys if not launch.is_pinned(key)]:
            yield f"The recipe sets {', '.join(theirs)}, which decides what code runs. Review it."


def locate_files(launch: Launch, folders: Sequence[str]) -> Iterator[Setting]:
    """Point at each named file on this machine. Nothing is downloaded."""
    from vllm_tune.models.locate import cached_snapshot

    model = launch.text("model")
    snapshot = cached_snapshot(model, launch.text("revision") or None)
    places = [os.curdir, *folders, IMAGE_FOLDER, str(snapshot or model)]
    for key, path in named_files(launch).items():
        found = next(filter(os.path.isfile, (os.path.join(place, path) for place in places)), None)
        if not found:
            raise TuneError(f"{key} names {path}, which is missing", _where_from(launch, path))
        yield Setting(key, os.path.abspath(found), f"where {path} is on this machine", Origin.USER)
