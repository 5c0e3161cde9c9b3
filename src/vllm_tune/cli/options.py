"""The options that commands share, defined once for the command line and for manifests."""

import argparse
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from vllm_tune.catalogue.client import PUBLIC_CATALOGUE


class Option(NamedTuple):
    name: str
    help: str
    settings: Mapping[str, Any]
    aliases: tuple[str, ...] = ()
    is_path: bool = False

    @property
    def dest(self) -> str:
        return self.name.replace("-", "_")

    @property
    def is_switch(self) -> bool:
        return self.settings.get("action") in ("store_true", argparse.BooleanOptionalAction)


def positive(kind: type) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            number = kind(text)
        except ValueError:
            number = math.nan
        if not 0 < number <= 1e9:
            raise argparse.ArgumentTypeError(
                f"expected a positive {'whole ' * (kind is int)}number"
            )
        return number

    return parse


def duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `30m` or `1h30m`."""
    part = r"(\d+(?:\.\d+)?)(h|min|m|s|$)"
    parts = re.findall(part, text.lower()) if re.fullmatch(f"(?:{part})+", text.lower()) else []
    seconds = sum(float(number) * {"h": 3600, "m": 60}.get(unit[:1], 1) for number, unit in parts)
    if seconds <= 0:
        raise argparse.ArgumentTypeError("expected a time such as 90s, 30m or 2h")
    return seconds


def assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name.strip() or not equals:
        raise argparse.ArgumentTypeError("expected NAME=VALUE")
    return name.strip(), value


def _value(name: str, metavar: str, help: str, **settings: Any) -> Option:
    return Option(name, help, {"metavar": metavar, **settings})


def _path(name: str, metavar: str, help: str, *aliases: str, **settings: Any) -> Option:
    return Option(name, help, {"metavar": metavar, **settings}, aliases, is_path=True)


def _many(name: str, metavar: str, help: str, **settings: Any) -> Option:
    return _value(name, metavar, help, action="append", default=[], **settings)


def _switch(name: str, help: str) -> Option:
    return Option(name, help, {"action": "store_true", "default": False})


def _on_by_default(name: str, help: str, *aliases: str) -> Option:
    return Option(name, help, {"action": argparse.BooleanOptionalAction, "default": True}, aliases)


API_BASE = _path("api-base", "URL_OR_DIR", "the catalogue, or a mirror", default=PUBLIC_CATALOGUE)
RECIPE = (
    _value("model", "ID", "find this model's recipe in the catalogue"),
    _value("hardware", "ID", "such as h100 or xeon6 (default: from the target)"),
    _value("strategy", "NAME", "such as multi_node_tp (default: the recommended one)"),
    _many("feature", "NAME", "turn on an opt-in feature, such as spec_decoding"),
    API_BASE,
    _switch("no-recipe", "start from the bare --model"),
)
TARGET = (
    _switch("detect-hardware", "plan for this host"),
    _path("host-file", "FILE", "plan for a host saved by `detect -o`"),
    _value("gpu", "NAME[:COUNT]", "plan for named GPUs, such as h100:4"),
    _path("model-config", "DIR", "read the model's config.json here"),
    _value("vllm-version", "V", "default: the installed one, else the newest known; "
           "`installed` also asks it for its flags"),
)  # fmt: skip
WORKLOAD = (
    _value("input-tokens", "N", "prompt length", type=positive(int)),
    _value("output-tokens", "N", "answer length", type=positive(int)),
    _value("concurrency", "N", "requests at once", type=positive(int)),
    _value("ttft-sla-ms", "MS", "objective for the time to the first token", type=positive(float)),
    _value("tpot-sla-ms", "MS", "objective for the time per output token", type=positive(float)),
    _value("target-qps", "RATE", "requests a second", type=positive(float)),
)
CHANGES = (
    _many("set", "KEY=VALUE", "set a vLLM flag, or a flag.nested_key", type=assignment),
    _many("unset", "KEY", "remove a flag, a nested key or a variable"),
    _many("env", "NAME=VALUE", "set an environment variable", type=assignment),
    _many("var", "NAME=VALUE", "fill a recipe's $NAME", type=assignment),
    _value("max-model-len", "N", "the same as --set max-model-len=N"),
)
TUNING = (
    _on_by_default("auto-fit-parallelism", "refit TP, PP and DP", "--auto-fit-xpu-parallelism"),
    _on_by_default("tune-scheduler", "size the batch from the workload"),
)
OUTPUT_FOLDER = _path("output", "DIR", "the folder to write to (default: here)", "-o", default=".")
OUTPUT = (
    _path("config-out", "FILE", "where config.yml goes"),
    _path("env-out", "FILE", "where env.sh goes"),
    _many("emit", "KIND", "also write kubernetes, compose or systemd files",
          choices=("kubernetes", "compose", "systemd"), type=str.lower),
    _value("name", "NAME", "the deployment's name (default: from the model)"),
    _value("image", "IMAGE", "the container image (default: the target release's)"),
)  # fmt: skip
FORCE = _switch("force", "overwrite files that were edited, or are not ours")

# Everything that decides the content of a deployment's files.
DEPLOYMENT = {
    "recipe": RECIPE,
    "target": TARGET,
    "workload": WORKLOAD,
    "changes": CHANGES + TUNING,
    "output": (OUTPUT_FOLDER, *OUTPUT),
}
SOURCE_HELP = (
    "a recipe file or URL, a bundled recipe's name, a config.yml, "
    "or a file (or -) holding a `vllm serve` or `docker run` command"
)


def add_options(parser: argparse.ArgumentParser, groups: Mapping[str, Iterable[Option]]) -> None:
    for title, options in groups.items():
        group = parser.add_argument_group(title)
        for option in options:
            names = sorted((f"--{option.name}", *option.aliases), key=len)
            group.add_argument(*names, dest=option.dest, help=option.help, **option.settings)


def add_format(parser: argparse.ArgumentParser, *others: str) -> None:
    parser.add_argument("--format", choices=("text", "json", *others), default="text")
