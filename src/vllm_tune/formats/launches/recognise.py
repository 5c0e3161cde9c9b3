"""What kind of file this is, and whether it has anything to do with vLLM."""

import enum
import functools
import os
import re

from vllm_tune.formats.seal import read_seal
from vllm_tune.settings.flags import every_flag
from vllm_tune.settings.repairs import REMOVED


class Format(enum.Enum):
    CONFIG = enum.auto()
    ENV = enum.auto()
    YAML = enum.auto()
    DOCKERFILE = enum.auto()
    UNIT = enum.auto()
    SHELL = enum.auto()
    OTHER = enum.auto()


class Evidence(enum.IntEnum):
    """That a YAML file is a vLLM config."""

    NONE = 0
    # Enough to read a file that the user names.
    WEAK = 1
    # Enough to change it, too.
    FAIR = 2
    # Enough for a file that we came upon.
    GOOD = 3


YAML_SUFFIXES = (".yml", ".yaml")
SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".pbs", ".job")
# They may start vLLM, in a language that we do not read.
OTHER_SUFFIXES = (
    *(".py", ".tf", ".hcl", ".nomad", ".jsonnet", ".toml", ".conf", ".ini", ".container", ".mk"),
    *(".tpl", ".tmpl", ".template", ".j2", ".ps1", ".bat", "makefile", "justfile", "procfile"),
)
DOCKERFILE_NAME = re.compile(r"(^|[.-])(docker|container)file([._-][\w.-]*)?$")
_PREAMBLE = r"(?:[ \t]*(?:#.*|---.*|%YAML.*)?\n)*[ \t]*"
# After comments and document markers, YAML starts with `key:` and a command never does.
STARTS_AS_YAML = re.compile(rf"""{_PREAMBLE}(?:(?:- )?["']?[\w.=+-]+["']? *:\s|\{{\s*["\w]+ *:)""")
STARTS_AS_DOCKERFILE = re.compile(rf"{_PREAMBLE}(?:FROM|ARG) ")
KEY = r"""["']?-*(\w[\w-]*)(?:[.=][\w.=+-]*)?["']? *:"""
OTHER_KEYS = frozenset(("apiversion", "services", "applications", "servingenginespec", "command"))
# Flags whose names trainers, proxies and databases have too.
COMMON_NAMES = re.compile(
    r"[a-z]+|ssl-.*|allow(ed)?-.*|.*-(dir|port|addr|path|timeout|level|revision|key|token|format)"
    r"|trust-remote-code|node-rank|chat-template|block-size|(quantization|generation|logging)-config"
    r"|(tensor|pipeline|data)-parallel-size|device-ids|lora-.*|enable-lora|ignore-patterns"
)
MODEL_WITH_VALUE = r"""(?im)(^|[{,]) *["']?model["']? *: *[^\s{#]"""
# Shares of a file's keys that are vLLM's flags.
HALF, MOST = 0.5, 0.75
MENTIONS_VLLM = re.compile(
    r"vllm|llm_configs|prefill_config|inferenceservice|modelcommand|servingenginespec"
    r"|--(?:max.model.len|max.num.seqs|gpu.memory.utilization)"
)


def is_worth_opening(name: str) -> bool:
    name = name.lower()
    suffixes = (*YAML_SUFFIXES, *SHELL_SUFFIXES, *OTHER_SUFFIXES, ".service")
    return name.endswith(suffixes) or "." not in name or bool(DOCKERFILE_NAME.search(name))


def format_of(path: str, text: str, is_named: bool = True) -> Format:
    """A file that the user named gets the benefit of the doubt. One that we came upon does not."""
    name, start = os.path.basename(path).lower(), text[:65536]
    if name.endswith(SHELL_SUFFIXES) or re.match(r"#!.*sh\b", start):
        return Format.SHELL
    if name.endswith(OTHER_SUFFIXES) or start.startswith("#!"):
        return Format.OTHER
    if name.endswith(YAML_SUFFIXES) or (is_named and STARTS_AS_YAML.match(start)):
        least = Evidence.WEAK if is_named else Evidence.GOOD
        return Format.CONFIG if config_evidence(path, text) >= least else Format.YAML
    if DOCKERFILE_NAME.search(name) or STARTS_AS_DOCKERFILE.match(start):
        return Format.DOCKERFILE
    if name.endswith(".service") or re.search(r"(?m)^\[Service\]", start):
        return Format.UNIT
    return Format.SHELL if is_named else Format.OTHER


def config_evidence(path: str, text: str) -> Evidence:
    if (seal := read_seal(text)) and "config" in seal.name:
        return Evidence.GOOD
    written = _top_level_keys(text)
    keys = [key.lower().replace("_", "-").removeprefix("no-") for key in written]
    if OTHER_KEYS.intersection(keys):
        return Evidence.NONE
    known = [key for key in keys if key in _flag_names()]
    known += [key for key in keys[:50] if known and key not in known and _is_misspelt_flag(key)]
    share = len(known) / max(len(keys), 1)
    names_model = "model" in keys and re.search(MODEL_WITH_VALUE, text)
    # vLLM's flags are written with dashes. Programs that wrap it mostly use underscores.
    is_dashed = "-" in "".join(written) and "_" not in "".join(written)
    is_placed = os.path.basename(path).startswith("config.") or "vllm" in path.lower()
    has_own_flag = not all(map(COMMON_NAMES.fullmatch, known))
    if has_own_flag and share >= (HALF if is_dashed else MOST):
        return Evidence.GOOD
    if names_model and share == 1 and (is_placed or is_dashed):
        return Evidence.GOOD
    if share >= (MOST if names_model else 1):
        return Evidence.FAIR
    is_one_line = len(re.findall(r"(?m)^[ \t]*[^\s#]", text)) <= 1
    is_likely = (
        names_model or is_one_line or (has_own_flag and "model" not in keys and share >= HALF)
    )
    return Evidence.WEAK if is_likely else Evidence.NONE


def _top_level_keys(text: str) -> list[str]:
    start = re.search(r"(?m)^( *)(?!---)([^\s#%])", text)
    if start and start[2] == "{":
        inside = text[start.end() : 65536].rstrip().removesuffix("}")
        for _ in range(4):
            inside = re.sub(r"\{[^{}]*\}", "0", inside)
        return re.findall(rf"(?:^|,)\s*{KEY}", inside)
    return re.findall(rf"(?m)^{start[1]}{KEY}", text) if start else []


@functools.cache
def _flag_names() -> frozenset[str]:
    return every_flag().union(REMOVED)


@functools.lru_cache(maxsize=4096)
def _is_misspelt_flag(key: str) -> bool:
    import difflib

    alike = [flag for flag in _flag_names() if flag[:3] == key[:3] and flag.count("-") > 1]
    return key.count("-") > 1 and bool(difflib.get_close_matches(key, alike, 1, 0.9))
