"""The services of a Compose file."""

import re
from collections.abc import Sequence

from vllm_tune.documents.traced import Traced
from vllm_tune.documents.yaml_nodes import Node, pair_extent
from vllm_tune.formats.bash.expansion import Binding, Scope, unsplit_if_unknown
from vllm_tune.formats.bash.words import plain_words
from vllm_tune.formats.launches import quantities
from vllm_tune.formats.launches.files import Open, View, container_view, dotenv
from vllm_tune.formats.launches.found import Found, Variable, YamlSlot, assignment
from vllm_tune.formats.launches.kubernetes import require_text, word_of
from vllm_tune.formats.launches.reader import Reader, with_env_file
from vllm_tune.settings.launch import Resources, Setting
from vllm_tune.settings.placeholders import NAME

INTERPOLATION = re.compile(rf"\$\$|\${NAME}|\$\{{{NAME}(?:[^{{}}`]|\{{[^{{}}`]*\}})*\}}")


def interpolate(text: Traced, scope: Scope) -> Traced:
    """`$NAME` and `${NAME:-default}`, as Compose and Dockerfiles fill them in."""

    def value(match: re.Match[str]) -> str:
        if match[0] == "$$" or "$(" in match[0]:
            return match[0].replace("$$", "$")
        return scope.text(text.group(match), is_quoted=True)

    return text.sub(INTERPOLATION, value)


def read_services(reader: Reader, services: Node, view: View) -> None:
    known = dotenv(view.open(".env"))
    bindings = {n: Binding((v.value,)) for n, v in known.items() if n not in reader.given}
    for node in services.children():
        _Service(node, Scope(bindings, reader.given), view).read(reader)


class _Service:
    def __init__(self, node: Node, scope: Scope, view: View) -> None:
        self.node, self.scope, self.view = node, scope, view

    def text(self, node: Node) -> Traced:
        return interpolate(word_of(node), self.scope)

    def words(self, node: Node) -> list[Traced]:
        if node.is_scalar:
            return list(map(unsplit_if_unknown, plain_words(self.text(node))))
        return list(map(self.text, node.items()))

    def read(self, reader: Reader) -> None:
        node = self.node
        entrypoint = self.words(node.get("entrypoint")) if node.get("entrypoint") else None
        command = self.words(node.get("command"))
        if not (command or entrypoint):
            return
        reader.understand(node.get("image").text)
        private = {name: "".join(binding.values) for name, binding in self.scope.variables.items()}
        base = Found(image=str(self.text(node.get("image"))), private=private)
        for file in node.get("env_file").items() or node.each("env_file"):
            base = with_env_file(base, self.text(file.get("path") or file), self.view)
        base = self._with_limits(base.with_env(self._environment()))
        base = base.with_slots(YamlSlot(node, self._shape))
        for item in (*node.each("entrypoint.*"), *node.each("command.*")):
            base = require_text(base, item, "Compose")
        view = container_view(self._mounts(), node.get("working_dir").word)
        reader.container(entrypoint, command, base, view)

    def _environment(self) -> dict[str, Variable]:
        """A name with no value passes on the outer variable, if there is one, as a shell would."""
        environment = self.node.get("environment")
        listed = (assignment(self.text(item)) for item in environment.items())
        return {name: variable for item in listed for name, variable in item.items()} | {
            key.word: Variable(self.text(value), pair_extent(key, value))
            for key, value in environment.pairs()
            if value
        }

    def _shape(self, setting: Setting, _: Sequence[str]) -> object:
        if not setting.is_variable:
            return None
        key, value = setting.key, setting.value.replace("$", "$$")
        is_list = self.node.get("environment").items()
        return {"environment": [f"{key}={value}"] if is_list else {key: value}}

    def _mounts(self) -> dict[str, Open]:
        mounts = {}
        for volume in self.node.each("volumes.*"):
            short = self.text(volume).split(":") if volume.is_scalar else []
            source, target = [*short, "", ""][:2]
            source = source or self.text(volume.get("source"))
            mounts[target or volume.get("target").word] = self.view.mounted(source)
        return mounts

    def _with_limits(self, base: Found) -> Found:
        node, stated = self.node, self.node.get("deploy.resources")
        devices = [*stated.each("reservations.devices.*"), *node.each("gpus.*")]
        counts = tuple(self.text(device.get("count")) for device in devices if device.get("count"))
        ids = [item.word for device in devices for item in device.each("device_ids.*")]
        named = len(",".join(ids).split(",")) if ids and "$" not in "".join(ids) else None
        memory = self.text(stated.get("limits.memory") or node.get("mem_limit"))
        resources = Resources(
            gpus=quantities.count(counts[0]) if counts else named,
            cpus=quantities.cpus(self.text(stated.get("limits.cpus") or node.get("cpus"))),
            memory_bytes=quantities.memory_bytes(memory),
        )
        return base._replace(resources=resources, gpu_counts=counts)
