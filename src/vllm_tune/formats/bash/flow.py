"""Follow a script's control flow. Where a condition is unknown, follow both ways and merge."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vllm_tune.documents.traced import NOWHERE, Traced, joined
from vllm_tune.formats.bash import syntax
from vllm_tune.formats.bash.conditions import matches
from vllm_tune.formats.bash.expansion import Binding, Scope, Variables
from vllm_tune.settings.placeholders import NAME, UNKNOWN, is_deferred, unknown

MAX_NESTING = 150


class Outcome(NamedTuple):
    """The variables if a command succeeded, and if it failed. None where that cannot happen."""

    passed: Variables | None
    failed: Variables | None = None


class Flow(Scope):
    """A subclass gives simple commands and functions their meaning."""

    steps = nesting = 0

    def command(self, command: syntax.Simple) -> Outcome:
        raise NotImplementedError

    def define(self, function: syntax.Function) -> None:
        raise NotImplementedError

    def merged(self, *states: Variables | None) -> Variables | None:
        live = [state for state in states if state is not None]
        return functools.reduce(self._merge, live) if live else None

    def _merge(self, one: Variables, other: Variables) -> Variables:
        if one is other:
            return one
        self.variables = {**one, **other}
        for name in [name for name in self.variables if one.get(name) != other.get(name)]:
            self.bind(name, _either(name, one.get(name), other.get(name)))
        return self.variables

    def run(self, command: syntax.Command, state: Variables | None) -> Outcome:
        if state is None:
            return Outcome(None)
        self.variables = state
        self.steps, self.nesting = self.steps + 1, self.nesting + 1
        if self.steps > syntax.MAX_COMMANDS or self.nesting > MAX_NESTING:
            raise syntax.too_long(NOWHERE)
        outcome = self._step(command, state)
        self.nesting -= 1
        return outcome

    def _step(self, command: syntax.Command, state: Variables) -> Outcome:
        match command:
            case syntax.Simple():
                return self.command(command)
            case syntax.Block(commands):
                outcome = Outcome(state)
                for each in commands:
                    outcome = self.run(each, self.merged(*outcome))
                return outcome
            case syntax.Subshell(commands):
                for each in commands:
                    self.run(each, state)
                return Outcome(state, state)
            case syntax.Not(negated):
                passed, failed = self.run(negated, state)
                return Outcome(failed, passed)
            case syntax.AndOr():
                return self._and_or(command, state)
            case syntax.If():
                return self._if(command, state)
            case syntax.Case():
                return self._case(command, state)
            case syntax.For():
                return self._for(command)
            case syntax.Loop(condition, body):
                return self._unknown_loop(body, self.merged(*self.run(condition, state)))
            case syntax.Arithmetic(source):
                return self._arithmetic(source)
            case syntax.Function():
                self.define(command)
                return Outcome(self.variables)

    def _and_or(self, chain: syntax.AndOr, state: Variables) -> Outcome:
        passed, failed = self.run(chain.first, state)
        for operator, command in chain.rest:
            if operator == "&&":
                passed, now_failed = self.run(command, passed)
                failed = self.merged(failed, now_failed)
            else:
                now_passed, failed = self.run(command, failed)
                passed = self.merged(passed, now_passed)
        return Outcome(passed, failed)

    def _if(self, clause: syntax.If, state: Variables | None) -> Outcome:
        endings = []
        for condition, body in clause.branches:
            taken, state = self.run(condition, state)
            endings.append(self.run(body, taken))
        return self.any_of([*endings, self.run(clause.otherwise, state)])

    def any_of(self, outcomes: Sequence[Outcome]) -> Outcome:
        return Outcome(*(self.merged(*side) for side in zip(*outcomes, strict=True)))

    def _case(self, clause: syntax.Case, state: Variables) -> Outcome:
        subject, endings = self.text(clause.subject), []
        for patterns, body in clause.items:
            self.variables = state
            found = {matches(subject, self.pattern(word)) for word in patterns}
            if found != {False}:
                endings.append(self.run(body, state))
            if True in found:
                return self.any_of(endings)
        return self.any_of([*endings, Outcome(state)])

    def pattern(self, word: Traced) -> str:
        """Quotes make its wildcards plain."""
        text = self.text(word)
        return re.sub(r"[*?[]", r"[\g<0>]", text) if re.fullmatch("([\"']).*\\1", word) else text

    def _for(self, loop: syntax.For) -> Outcome:
        items = [field for word in loop.words or () for field in self.fields(word)]
        is_open = any(is_deferred(item) or "*" in item for item in items)
        if is_open or loop.has_jumps or not items:
            self.forget([loop.name])
            return self._unknown_loop(loop.body, self.variables)
        state: Variables | None = self.variables
        for item in items:
            if state is not None:
                self.variables = state
                self.assign(loop.name, item)
                state = self.merged(*self.run(loop.body, self.variables))
        return Outcome(state, state)

    def _unknown_loop(self, body: syntax.Command, state: Variables | None) -> Outcome:
        """One turn stands for any number of them."""
        ending = self.merged(state, *self.run(body, state))
        return Outcome(ending, ending)

    def _arithmetic(self, source: Traced) -> Outcome:
        number = self.number(source)
        self.forget(source.matches(rf"\b{NAME}(?=\s*(?:[-+*/%]?=(?!=)|\+\+|--))|(?<=\+\+){NAME}"))
        return self.decided(None if number is None else number != 0)

    def decided(self, truth: bool | None) -> Outcome:
        return Outcome(
            None if truth is False else self.variables, None if truth else self.variables
        )

    def assign(self, name: Traced, value: Traced) -> None:
        was = self.variables.get(name, Binding(()))
        is_exported = was.is_exported or self.exports_all
        self.bind(str(name), Binding((value,), is_exported, name.extent))

    def forget(self, names: Iterable[Traced]) -> None:
        for name in names:
            self.assign(name, name.stand_in(unknown(f"${name}")))


def _either(name: str, one: Binding | None, other: Binding | None) -> Binding:
    """A variable after two branches: the words that both begin with, and then the unknown."""
    sides = [side for side in (other, one) if side]
    is_exported = any(side.is_exported for side in sides)
    is_certain = all(side and side.is_exported and not side.may_be_private for side in (one, other))
    merged = sides[0]._replace(
        is_exported=is_exported, may_be_private=is_exported and not is_certain
    )
    first, second = (side.values if side else () for side in (other, one))
    rest = Traced("", (), merged.extent).stand_in(unknown(f"${name}"))
    if first == second and one and other and one.is_exported == other.is_exported:
        return merged
    if first == second:
        return merged._replace(values=(rest,))
    if len(first) != 1 or len(second) != 1:
        return merged._replace(values=(*_shared_start(first, second), rest))
    words = (list(value.matches(r"\S+")) for value in (*first, *second))
    flags = _shared_start(*words) if first[0].lstrip().startswith("-") else []
    return merged._replace(values=(joined([*flags, rest], " "),))


def _shared_start(one: Sequence[Traced], other: Sequence[Traced]) -> list[Traced]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [word for word, _ in pairs if not UNKNOWN.search(word)]
