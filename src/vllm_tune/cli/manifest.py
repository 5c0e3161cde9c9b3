"""Read a manifest: a list of deployments, each given as `convert`'s own options."""

import argparse
import os
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from vllm_tune.catalogue.client import is_url
from vllm_tune.cli.options import DEPLOYMENT, Option, add_options
from vllm_tune.documents import yaml_text
from vllm_tune.documents.text import as_mapping, beside, check_format_version, read_text
from vllm_tune.errors import TuneError
from vllm_tune.settings.launch import TRUTH, show

FORMAT_VERSION = 1
OPTIONS = {option.name: option for group in DEPLOYMENT.values() for option in group}
TOP_LEVEL = ("format_version", "defaults", "deployments")
# These are relative to the entry's output folder, as on the command line.
INSIDE_OUTPUT = ("config-out", "env-out")


class _EntryParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TuneError(message.replace("argument --", ""), "Correct the manifest.")


class Manifest:
    def __init__(self, path: str) -> None:
        self.path = path
        document = as_mapping(yaml_text.load(read_text(path), path), path)
        document = {str(key).lower().replace("-", "_"): value for key, value in document.items()}
        check_format_version(document, FORMAT_VERSION, path)
        if unknown := document.keys() - TOP_LEVEL:
            raise TuneError(
                f"{path} has an unknown key, {min(unknown)}", f"Use {', '.join(TOP_LEVEL)}."
            )
        self.defaults = _normalised(document.get("defaults") or {}, f"{path}: defaults")
        self.entries = document.get("deployments")
        if not isinstance(self.entries, list) or not self.entries:
            raise TuneError(f"{path} lists no deployments", "Add a list under `deployments:`.")
        self.parser = _EntryParser(add_help=False, allow_abbrev=False)
        add_options(self.parser, DEPLOYMENT)

    def labelled_entries(self) -> Iterator[tuple[str, object]]:
        for number, entry in enumerate(self.entries or (), 1):
            name = isinstance(entry, dict) and (entry.get("output") or entry.get("name"))
            yield f"{self.path}: deployment {number}" + (f" ({name})" if name else ""), entry

    def options(self, entry: object) -> argparse.Namespace:
        """An entry over the defaults. Mappings, such as `set`, merge; other values replace."""
        values = dict(self.defaults)
        for key, value in _normalised(entry, "it").items():
            inherited = values.get(key)
            values[key] = inherited | value if type(inherited) is type(value) is dict else value
        if not values.setdefault("output", values.get("name")):
            raise TuneError("it has no output folder", "Add `output: FOLDER`.")
        source = values.pop("source", None)
        words = [word for key, value in values.items() for word in self._words(OPTIONS[key], value)]
        args = self.parser.parse_args(words)
        args.source = None if source is None else str(source)
        if args.source and os.path.isfile(path := beside(self.path, args.source)):
            args.source = path
        return args

    def _words(self, option: Option, value: object) -> Iterator[str]:
        if option.is_switch and value is not None:
            is_on = TRUTH.get(str(value).lower())
            if is_on is None:
                raise TuneError(f"{option.name} must be true or false", "Correct the manifest.")
            if is_on != option.settings["default"]:
                yield f"--{'' if is_on else 'no-'}{option.name}"
            return
        if isinstance(value, dict | list) and option.settings.get("action") != "append":
            raise TuneError(f"{option.name} takes a single value", "Correct the manifest.")
        if isinstance(value, dict):
            value = [f"{key}={_text(item)}" for key, item in value.items() if item is not None]
        for item in value if isinstance(value, list) else [] if value is None else [value]:
            text = _text(item)
            if option.is_path and not is_url(text) and option.name not in INSIDE_OUTPUT:
                text = beside(self.path, text)
            yield f"--{option.name}={text}"


def _text(value: object) -> str:
    return str(value) if isinstance(value, float) else show(value)


def _normalised(entry: object, where: str) -> dict[str, Any]:
    values: Mapping[Any, Any] = as_mapping(entry, where)
    normalised = {}
    for key, value in values.items():
        name = str(key).lower().replace("_", "-").lstrip("-")
        if name.startswith("no-") and name[3:] in OPTIONS:
            name, value = name[3:], not value
        if name not in OPTIONS and name != "source":
            import difflib

            close = difflib.get_close_matches(name, [*OPTIONS, "source"], 1)
            hint = f"Did you mean {close[0]}?" if close else "See `vllm-tune convert --help`."
            raise TuneError(f"{where} has an unknown option, {key}", hint)
        normalised[name] = value
    return normalised
