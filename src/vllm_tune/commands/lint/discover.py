"""Which files under some paths are vLLM configs, and which start vLLM."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm_tune.documents.text import read_text
from vllm_tune.errors import TuneError
from vllm_tune.settings.flags import FlagTable

YAML = (".yml", ".yaml")
SCRIPTS = (".sh", ".bash", ".service", "Dockerfile")
OTHER_YAML = re.compile(
    r"^(apiVersion|services|deployments|jobs|repos|argv|command):", re.MULTILINE
)
SKIPPED_FOLDERS = ("node_modules", "site-packages")


class Found(NamedTuple):
    path: str
    is_config: bool


def discover(paths: Iterable[str], table: FlagTable) -> list[Found]:
    found: dict[Found, None] = {}
    for path in paths:
        if os.path.isdir(path):
            found |= dict.fromkeys(_walk(path, table))
        elif not os.path.exists(path):
            raise TuneError(f"{path} does not exist", "Name configs, or folders that hold them.")
        elif os.path.basename(path) == "env.sh":
            found |= dict.fromkeys(_configs_beside(path))
        else:
            is_config = path.lower().endswith(YAML) and not OTHER_YAML.search(_peek(path))
            found[Found(os.path.normpath(path), is_config)] = None
    return list(found)


def _peek(path: str) -> str:
    try:
        return read_text(path)
    except TuneError:
        return ""  # reported if the file turns out to be ours to check


def _configs_beside(env_file: str) -> list[Found]:
    paths = (os.path.join(os.path.dirname(env_file), f"config{suffix}") for suffix in YAML)
    return [Found(os.path.normpath(path), True) for path in paths if os.path.isfile(path)]


def _walk(folder: str, table: FlagTable) -> Iterator[Found]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in SKIPPED_FOLDERS)
        for name in sorted(names):
            path = os.path.normpath(os.path.join(parent, name))
            is_yaml = name.lower().endswith(YAML)
            if (
                name == "env.sh"
                or not (is_yaml or name.endswith(SCRIPTS))
                or not os.path.isfile(path)
            ):
                continue
            text = _peek(path)
            if is_yaml and not OTHER_YAML.search(text) and _reads_like_a_config(name, text, table):
                yield Found(path, True)
            elif "vllm" in text.lower():
                yield Found(path, False)


def _reads_like_a_config(name: str, text: str, table: FlagTable) -> bool:
    keys = re.findall(r"(?m)^([\w-]+) *:", text)
    known = sum(key.lower().replace("_", "-").removeprefix("no-") in table.flags for key in keys)
    if name.lower().startswith("config."):
        return bool(known) or len(keys) <= 1
    return known > 1 and 2 * known >= len(keys)
