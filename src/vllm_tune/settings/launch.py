"""One `vllm serve`: its settings, where each came from, and changes to them."""

import enum
import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

# A flag's value: a bool, a number, text, or JSON made of those. None removes the flag.
Value = Any
TRUTH = {"true": True, "yes": True, "on": True, "1": True}
TRUTH |= {"false": False, "no": False, "off": False, "0": False}
DEFAULT_PORT = 8000


class Origin(enum.IntEnum):
    """Where a value came from, weakest first."""

    RECIPE = 0
    # The user's own script or config. A search replaces it only if it cannot work.
    OWN = 1
    REPAIR = 2
    POLICY = 3
    MEASURED = 4
    USER = 5
    # Nothing may put a secret back.
    SECRET = 6

    @property
    def label(self) -> str:
        return self.name.lower()


class Place(NamedTuple):
    path: str
    line: int


class Setting(NamedTuple):
    key: str
    value: Value
    # Empty for a value that the source gave and nothing has touched.
    reason: str = ""
    origin: Origin = Origin.POLICY
    is_variable: bool = False
    place: Place | None = None
    # In a file of ours that is read again: what the source had, as it is typed.
    was: str | None = None

    def option(self) -> str:
        """The command-line option that makes the same change."""
        if self.value is None:
            return f"--unset {self.key}"
        assignment = shlex.quote(f"{self.key}={show(self.value)}")
        return f"--env {assignment}" if self.is_variable else f"--set {assignment}"


def variable(name: str, value: object, reason: str = "", origin: Origin = Origin.POLICY) -> Setting:
    return Setting(name, None if value is None else str(value), reason, origin, is_variable=True)


def show(value: Value) -> str:
    """A value as it is typed after a flag."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class Change(NamedTuple):
    """Settings that go together: a knob yields them, and a finding carries them as its fix."""

    settings: tuple[Setting, ...]
    reason: str = ""
    # Whether it can alter the model's output.
    is_lossy: bool = False

    @classmethod
    def of(cls, flags: Mapping[str, Value], reason: str = "", is_lossy: bool = False) -> "Change":
        return cls(tuple(Setting(*flag) for flag in flags.items()), reason, is_lossy)

    def __hash__(self) -> int:
        return hash(self.options())  # a value may be a mapping

    def made_by(self, origin: Origin) -> list[Setting]:
        return [s._replace(origin=origin, reason=s.reason or self.reason) for s in self.settings]

    def applied_to(self, launch: "Launch") -> "Change":
        """Without the settings that the launch already has."""
        settings = (
            s
            for s in self.settings
            if s.value != (launch.env if s.is_variable else launch.flags).get(s.key)
        )
        return self._replace(settings=tuple(settings))

    def options(self) -> str:
        return " ".join(setting.option() for setting in self.settings)


class Resources(NamedTuple):
    """What a container or a job is given. None where its file does not say."""

    gpus: int | None = None
    cpus: float | None = None
    memory_bytes: int | None = None
    # A unit's or a job's limits are on a nested cgroup, where vLLM does not see them.
    are_nested: bool = False


@dataclass(frozen=True)
class Launch:
    """The flags and variables of one server, and what it runs in."""

    # A removed setting stays, with the value None, so that its reason can be told.
    settings: tuple[Setting, ...] = ()
    # Whether env.sh preloads Intel OpenMP and tcmalloc where it finds them.
    preloads: bool = False
    image: str = ""
    resources: Resources = field(default_factory=Resources)
    place: Place | None = None

    @classmethod
    def of(
        cls, flags: Mapping[str, Value], env: Mapping[str, str] = {}, origin: Origin = Origin.RECIPE
    ) -> "Launch":
        settings = [Setting(key, value, origin=origin) for key, value in flags.items()]
        settings += (variable(name, text, origin=origin) for name, text in env.items())
        return cls(tuple(settings))

    @cached_property
    def flags(self) -> Mapping[str, Value]:
        return {s.key: s.value for s in self.settings if not s.is_variable and s.value is not None}

    @cached_property
    def env(self) -> Mapping[str, str]:
        return {s.key: s.value for s in self.settings if s.is_variable and s.value is not None}

    @cached_property
    def decisions(self) -> Mapping[str, Setting]:
        """The settings that are not as the source gave them."""
        return {setting.key: setting for setting in self.settings if setting.origin > Origin.OWN}

    @property
    def port(self) -> int:
        return self.number("port", DEFAULT_PORT)

    def apply(self, changes: Iterable[Setting]) -> "Launch":
        """Make each change, unless a stronger origin has already decided its key."""
        settings = {(s.is_variable, s.key): s for s in self.settings}
        for change in changes:
            slot = (change.is_variable, change.key)
            earlier = settings.get(slot) or Setting(change.key, None, origin=Origin.RECIPE)
            is_moot = change.origin is Origin.POLICY and change.value == earlier.value
            if change.origin >= earlier.origin and not is_moot:
                settings[slot] = change._replace(place=earlier.place) if earlier.place else change
        return replace(self, settings=tuple(settings.values()))

    def what_if(self, flags: Mapping[str, Value]) -> "Launch":
        return self.apply(Setting(key, value, "", Origin.USER) for key, value in flags.items())

    def without(self, keys: Iterable[str]) -> "Launch":
        """As if these flags and variables had never been set."""
        dropped = set(keys)
        return replace(self, settings=tuple(s for s in self.settings if s.key not in dropped))

    def unpinned(self) -> "Launch":
        """With every value open to change."""
        return replace(
            self, settings=tuple(s._replace(origin=Origin.RECIPE) for s in self.settings)
        )

    def find(self, key: str) -> Setting | None:
        return next((setting for setting in self.settings if setting.key == key), None)

    def origin(self, key: str) -> Origin:
        return setting.origin if (setting := self.find(key)) else Origin.RECIPE

    def is_pinned(self, key: str) -> bool:
        return self.origin(key) is Origin.USER

    # The getters skip values of the wrong type: rules report those, and some are placeholders.

    def number(self, key: str, default: int = 0) -> int:
        value = self.flags.get(key)
        return value if type(value) is int and value > 0 else default

    def fraction(self, key: str) -> float | None:
        value = self.flags.get(key)
        return value if isinstance(value, float) and 0 < value <= 1 else None

    def switch(self, key: str, default: bool = False) -> bool:
        value = self.flags.get(key)
        return value if isinstance(value, bool) else default

    def text(self, key: str, default: str = "") -> str:
        value = self.flags.get(key)
        return value if isinstance(value, str) and value != "None" else default

    def mapping(self, key: str) -> Mapping[str, Any]:
        value = self.flags.get(key)
        return value if isinstance(value, dict) else {}

    def is_on(self, name: str) -> bool:
        """Whether a variable that is a switch is on. Set to `0`, it is as if absent."""
        return TRUTH.get(self.env.get(name, "").strip().lower(), False)
