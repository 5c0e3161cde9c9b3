"""The flags that each vLLM release takes, as `probe.py` recorded them."""

import functools
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tune.errors import TuneError
from vllm_tune.settings.release import (
    TABLES,
    Version,
    default_version,
    format_version,
    installed_metadata,
    known_releases,
    require_version,
)

PROBE_TIMEOUT_S = 300


class Flag(NamedTuple):
    name: str
    # bool, int, float, str, json, json-or-str, size (takes 8k) or length (also takes auto).
    type: str
    # As argparse's nargs: 0 for a switch, "+" for a list, "?" for an optional value.
    arity: int | str = 1
    aliases: Sequence[str] = ()
    negations: Sequence[str] = ()
    default: bool | None = None
    choices: Sequence[Any] = ()
    nullable: bool = False
    repeats: bool = False
    keys: Mapping[str, Any] | None = None

    @property
    def takes_list(self) -> bool:
        return self.arity not in (0, 1, "?")


class FlagTable:
    """`verified` is false when this is only the nearest table that we have."""

    def __init__(self, document: dict[str, Any], version: Version, verified: bool) -> None:
        self.version = version
        self.label = format_version(version)
        self.verified = verified
        self.flags = {name: Flag(name, **entry) for name, entry in document["flags"].items()}
        self.variables = frozenset(document["variables"])
        self._abbreviations: dict[str, tuple[Flag, bool] | None] = {}
        flags = self.flags.values()
        self._spellings = {s: (f, True) for f in flags for s in (f"--{f.name}", *f.aliases)}
        self._spellings |= {spelling: (f, False) for f in flags for spelling in f.negations}

    def find(self, spelling: str) -> tuple[Flag, bool] | None:
        """The flag that vLLM reads `spelling` as, and False if that negates it."""
        if not spelling.startswith("--"):
            return self._spellings.get(spelling)
        spelling = spelling.replace("_", "-")
        if exact := self._spellings.get(spelling):
            return exact
        if spelling not in self._abbreviations:
            longer = [found for full, found in self._spellings.items() if full.startswith(spelling)]
            self._abbreviations[spelling] = longer[0] if len(longer) == 1 else None
        return self._abbreviations[spelling]

    def takes(self, path: str) -> bool:
        """Whether a flag, or a `flag.nested_key`, exists in this release."""
        name, *nested = path.split(".")
        if not (found := self.find(f"--{name}")):
            return False
        keys = found[0].keys
        for key in nested:
            if keys is not None and key not in keys:
                return False
            keys = keys and keys[key].get("keys")
        return True


@functools.cache
def load_table(version_text: str | None = None) -> FlagTable:
    if version_text == "installed":
        return _probe_installed()
    text = version_text or default_version()
    version, releases = require_version(text), known_releases()
    nearest = max((known for known in releases if known <= version), default=releases[0])
    verified = nearest[:2] == version[:2] and version <= releases[-1] and "dev" not in text
    document = json.loads((TABLES / f"{format_version(nearest)}.json").read_bytes())
    return FlagTable(document, version, verified)


def releases_taking(path: str) -> list[Version]:
    return [known for known in known_releases() if load_table(format_version(known)).takes(path)]


def releases_reading(variable: str) -> list[Version]:
    tables = (load_table(format_version(known)) for known in known_releases())
    return [table.version for table in tables if variable in table.variables]


@functools.cache
def every_flag() -> frozenset[str]:
    """Those of any release that we know of."""
    tables = (load_table(format_version(known)) for known in known_releases())
    return frozenset(name for table in tables for name in table.flags)


def _probe_installed() -> FlagTable:
    import subprocess

    from vllm_tune.documents import cache

    if not (metadata := installed_metadata()):
        raise TuneError(
            "--vllm-version installed found no vLLM",
            "Put `vllm` on PATH, or name a release such as 0.36.0.",
        )
    # Installing a plug-in changes the folder's time, and may change the flags.
    key = f"{metadata} {metadata.parent.stat().st_mtime_ns}"
    document = cache.recall("flags", key) or {}
    if not document.keys() >= {"version", "flags", "variables"}:
        python = metadata.parents[3] / "bin" / "python3"
        script = Path(__file__).with_name("probe.py").read_text()
        command = [str(python) if python.exists() else sys.executable, "-c", script]
        try:
            output = subprocess.run(
                command, capture_output=True, check=True, timeout=PROBE_TIMEOUT_S, cwd="/"
            ).stdout
            document = json.loads(output[output.index(b'{"version"') :])
        except (subprocess.SubprocessError, ValueError):
            raise TuneError(
                f"the vLLM in {metadata.parent} did not list its flags",
                "Check that `vllm serve --help` works, or name a release with --vllm-version.",
            ) from None
        cache.remember("flags", key, document)
    return FlagTable(document, require_version(document["version"]), verified=True)
