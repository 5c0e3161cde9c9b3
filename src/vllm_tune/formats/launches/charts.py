"""Helm values and operators' objects, which build the command from keys of their own."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_tune.documents.traced import Traced, joined
from vllm_tune.documents.yaml_nodes import Node
from vllm_tune.formats.bash.words import plain_words
from vllm_tune.formats.config_file import Entry, entry_of
from vllm_tune.formats.launches import quantities
from vllm_tune.formats.launches.chart_table import CHARTS, Chart
from vllm_tune.formats.launches.found import Found, Variable, YamlSlot
from vllm_tune.formats.launches.kubernetes import ConfigMaps, Container, mapping_variables, word_of
from vllm_tune.formats.launches.reader import Reader
from vllm_tune.settings.launch import Resources, Setting
from vllm_tune.settings.placeholders import placeholder

FIRST_KEYS = frozenset(chart.servers.partition(".")[0] for chart in CHARTS)
# A container's arguments in a variable, which KServe's LLMInferenceService adds to its command.
MORE_ARGUMENTS = "VLLM_ADDITIONAL_ARGS"


def read_charts(reader: Reader, root: Node, maps: ConfigMaps) -> Iterator[Node]:
    """Yields each server that a chart accounts for."""
    for chart in CHARTS:
        for trail in _trails([root], chart.servers.split(".")):
            server = _Server(chart, trail)
            is_custom = trail[-1].get("command") or not trail[-1].is_mapping
            if not is_custom and re.fullmatch(chart.only_if[1], server.get(chart.only_if[0]).word):
                server.read(reader, maps)
                yield trail[-1]


def _trails(trail: list[Node], path: Sequence[str]) -> Iterator[list[Node]]:
    if not path:
        yield trail
    for node in trail[-1].each(path[0]) if path else ():
        yield from _trails([*trail, node], path[1:])


class _Server(NamedTuple):
    chart: Chart
    # The nodes from the chart's root down to the server.
    trail: Sequence[Node]

    def get(self, path: str) -> Node:
        steps_up = len(path) - len(path.lstrip("^"))
        start = self.trail[0] if path.startswith("/") else self.trail[-1 - steps_up]
        return start.get(path.lstrip("/^")) if path else Node()

    def read(self, reader: Reader, maps: ConfigMaps) -> None:
        chart, node = self.chart, self.trail[-1]
        names = [self.get(path).text for path in chart.image]
        reader.understand(*names)
        if self.get(chart.switch).word == "false" or "inference-sim" in "".join(names):
            return
        gpus, cpus = self.get(chart.gpus).text, quantities.cpus(self.get(chart.cpus).word)
        memory = quantities.memory_bytes(self.get(chart.memory).word, base=1000)
        factor = chart.gpu_factor(self.get)
        base = Found(
            at=node.at,
            image=str(joined(filter(None, names), ":")),
            resources=Resources(
                gpus=(quantities.count(gpus) or 0) * factor or None, cpus=cpus, memory_bytes=memory
            ),
            gpu_counts=(gpus,) if gpus and factor == 1 else (),
            fields=tuple(self._entries()),
            env={
                name: Variable(Traced(placeholder(name)))
                for path, name in chart.secrets.items()
                if self.get(path).word or self.get(path).children()
            },
        )
        container = Container(
            node, maps, base.with_env(mapping_variables(self.get(chart.variables)))
        )
        # Helm quotes what it passes on, so only a container's own `args` must be strings.
        listed = self.get(chart.args).items()
        words = container.words("args") if chart.args == "args" else [*map(word_of, listed)]
        env = dict(container.base.env)
        more = plain_words(env.pop(MORE_ARGUMENTS).value) if MORE_ARGUMENTS in env else []
        base = container.base._replace(env=env).with_slots(YamlSlot(node, self._shape))
        reader.launch([*more, *self._without_own(words)], base, container.view(Node()))

    def _entries(self) -> Iterator[Entry]:
        for path, flag in self.chart.flags.items():
            parent, _, name = path.rpartition(".")
            holder = self.get(parent) if parent else self.trail[-1]
            for key, value in holder.pairs():
                if key.word == name and value.is_scalar:
                    yield _plain(entry_of(key, value)._replace(key=flag))
        for key, value in self.get(self.chart.keywords).pairs():
            yield entry_of(key, value)
        for flag, derived in self.chart.derived(self.get):
            yield Entry(flag, derived, None)

    def _without_own(self, words: Sequence[Traced]) -> Iterator[Traced]:
        is_own = False
        for word in words:
            option = word.partition("=")[0]
            flag = self.chart.own_options.get(option)
            is_own = flag == "" if word.startswith("-") else is_own
            if not is_own:
                yield word.sub("^[^=]+", lambda _, new=flag: new) if flag else word  # type: ignore[misc]

    def _shape(self, setting: Setting, words: Sequence[str]) -> object:
        chart, key = self.chart, setting.key
        own = [path for path, flag in chart.flags.items() if flag == key and path[0] not in "/^"]
        if setting.is_variable:
            return _nested(chart.variables, {key: setting.value}) if chart.variables else None
        if chart.keywords:
            return _nested(chart.keywords, {key.replace("-", "_"): setting.value})
        path, value = (own[-1], setting.value) if own else (chart.args, list(words))
        section, _, name = path.partition(".")
        if section in chart.new_sections and not self.get(section):
            return {section: {**chart.new_sections[section], name: value}}
        return _nested(path, value)


def _plain(entry: Entry) -> Entry:
    """`hf://org/name` is the model org/name."""
    if entry.key != "model" or not isinstance(entry.written, str):
        return entry
    name = entry.written.removeprefix("hf://")
    return entry._replace(loaded=name, written=name)


def _nested(path: str, value: object) -> object:
    for key in reversed(path.split(".")):
        value = {key: value}
    return value
