"""The files and folders that a launch names, which a deployment must provide."""

import enum
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vllm_tune.deploy.deployment import CACHE, Deployment
from vllm_tune.deploy.images import working_folder
from vllm_tune.settings.launch import Launch, Value
from vllm_tune.settings.placeholders import is_deferred


class Kind(enum.Enum):
    # A template, a plug-in or another small file.
    FILE = enum.auto()
    # Weights and the like, which are only read.
    FOLDER = enum.auto()
    # A key or a certificate.
    SECRET = enum.auto()
    # A folder that vLLM fills and should find again.
    CACHE = enum.auto()
    # One of the examples that come with vLLM.
    EXAMPLE = enum.auto()
    # We do not know what vLLM does with it.
    OTHER = enum.auto()


KINDS = {
    key: kind
    for kind, keys in {
        Kind.FILE: "chat-template tool-parser-plugin reasoning-parser-plugin log-config-file "
        "mm-encoder-fp8-scale-path VLLM_LOGGING_CONFIG_PATH LMCACHE_CONFIG_FILE",
        Kind.FOLDER: "model tokenizer hf-config-path generation-config lora-modules spec-model "
        "speculative-config allowed-local-media-path VLLM_TUNED_CONFIG_FOLDER",
        Kind.SECRET: "ssl-keyfile ssl-certfile ssl-ca-certs GOOGLE_APPLICATION_CREDENTIALS",
        Kind.CACHE: "download-dir HF_HOME HF_HUB_CACHE VLLM_CACHE_ROOT XDG_CACHE_HOME "
        "TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR",
    }.items()
    for key in keys.split()
}
IMPORT_FLAGS = (
    *("middleware", "logits-processors"),
    *("worker-cls", "worker-extension-cls", "scheduler-cls"),
)
NOT_PATHS = ("root-path", "served-model-name")
# Every image has these, and a mount would hide what it keeps there.
IN_THE_IMAGE = re.compile(
    rf"/|(/(app|bin|dev|etc/ssl/certs|lib|opt/rocm|opt/venv|proc|sys|usr|vllm-workspace)|{CACHE})(/.*)?"
)
EXPLICIT_PATH = re.compile(r"(/|\./|\.\./)[^\n{}]*")
FILE_NAME = re.compile(r"[^\n{}]+\.\w+")


class NamedPath(NamedTuple):
    key: str
    kind: Kind
    # As the config has it.
    written: str
    # Where a container looks for it.
    inside: str
    # Where it is on this machine. None if it is missing, or not ours to hand out.
    found: Path | None
    # False when a downloaded recipe reaches outside the working folder.
    is_trusted: bool

    @property
    def is_relative(self) -> bool:
        return not posixpath.isabs(self.written)

    def __str__(self) -> str:
        return f"{self.key} names {self.written}"


def named_paths(deployment: Deployment, launch: Launch) -> list[NamedPath]:
    paths = {}
    for key, value in (*launch.flags.items(), *launch.env.items()):
        for text in _texts(key, value) if key not in NOT_PATHS else ():
            if path := _named_path(deployment, launch, key, text):
                paths[path.inside] = path
    return list(paths.values())


def _texts(key: str, value: Value) -> Iterator[str]:
    if isinstance(value, dict | list):
        fields = value.items() if isinstance(value, dict) else enumerate(value)
        for field, item in fields:
            yield from _texts(key, item) if field not in ("name", "base_model_name") else ()
    elif isinstance(value, str) and not is_deferred(value):
        yield _adapter_path(value) if key == "lora-modules" else value


def _adapter_path(module: str) -> str:
    """vLLM takes `name=path`, or a JSON object."""
    field = re.search(r'"path"\s*:\s*"([^"]*)"', module)
    return field[1] if field else module.split("=", 1)[-1]


def module_notes(launch: Launch) -> Iterator[str]:
    """Code that is named by its import path, which says nothing of where its files are."""
    for key in IMPORT_FLAGS:
        for name in _texts(key, launch.flags.get(key)):
            if "." in name and not name.startswith("vllm."):
                yield f"{key} names {name}, so install that where vLLM runs, or in its image."


def _named_path(deployment: Deployment, launch: Launch, key: str, text: str) -> NamedPath | None:
    kind, plain = KINDS.get(key, Kind.OTHER), posixpath.normpath(text)
    places = (Path(folder, text) for folder in (deployment.folder, os.curdir))
    found = next(filter(os.path.exists, places), None) if text else None
    is_path = (
        EXPLICIT_PATH.fullmatch(text)
        or (kind in (Kind.FILE, Kind.SECRET) and FILE_NAME.fullmatch(text))
        or (kind is Kind.FOLDER and found)
        or (kind is Kind.CACHE and text)
    )
    if not is_path or IN_THE_IMAGE.fullmatch(plain):
        return None
    stays_inside = not plain.startswith(("/", ".."))
    is_trusted = stays_inside or launch.is_pinned(key) or not deployment.plan.recipe.is_remote
    if kind is Kind.FILE and plain.startswith("examples/") and not found:
        kind = Kind.EXAMPLE
    return NamedPath(
        key=key,
        kind=kind,
        written=text,
        inside=posixpath.normpath(posixpath.join(working_folder(deployment), text)),
        found=found if is_trusted else None,
        is_trusted=is_trusted,
    )
