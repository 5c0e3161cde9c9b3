"""The settings of one vLLM process, and the decisions that shaped them."""

import enum
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

# A flag's value: a bool, a number, text, or JSON made of those. None removes the flag.
Value = Any


class Origin(enum.IntEnum):
    """Where a value came from, weakest first."""

    RECIPE = 0
    REPAIR = 1
    POLICY = 2
    MEASURED = 3
    USER = 4
    # Nothing may put a secret back.
    SECRET = 5

    @property
    def label(self) -> str:
        return self.name.lower()


class Decision(NamedTuple):
    key: str
    value: Value
    reason: str
    origin: Origin = Origin.POLICY
    is_variable: bool = False

    def option(self) -> str:
        """The command-line option that makes the same change."""
        import shlex

        if self.value is None:
            return f"--unset {self.key}"
        assignment = shlex.quote(f"{self.key}={show(self.value)}")
        return f"--env {assignment}" if self.is_variable else f"--set {assignment}"


def variable(name: str, value: object, reason: str, origin: Origin = Origin.POLICY) -> Decision:
    return Decision(name, None if value is None else str(value), reason, origin, is_variable=True)


def show(value: Value) -> str:
    """A value as it is typed after a flag."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class Config(NamedTuple):
    flags: Mapping[str, Value]
    env: Mapping[str, str] = {}
    decisions: Mapping[str, Decision] = {}
    # Whether env.sh preloads Intel OpenMP and tcmalloc where it finds them.
    preloads: bool = False

    def apply(self, decisions: Iterable[Decision]) -> "Config":
        """Make each change, unless a stronger origin has already decided its key."""
        flags, env, made = dict(self.flags), dict(self.env), dict(self.decisions)
        for decision in decisions:
            values = env if decision.is_variable else flags
            earlier = made.get(decision.key)
            if earlier and earlier.origin > decision.origin:
                continue
            if decision.origin is Origin.POLICY and values.get(decision.key) == decision.value:
                continue
            made[decision.key] = decision
            if decision.value is None:
                values.pop(decision.key, None)
            else:
                values[decision.key] = decision.value
        return Config(flags, env, made, self.preloads)

    def what_if(self, changes: Mapping[str, Value]) -> "Config":
        return self.apply(Decision(key, value, "", Origin.USER) for key, value in changes.items())

    def origin(self, key: str) -> Origin:
        return self.decisions[key].origin if key in self.decisions else Origin.RECIPE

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
