"""The containers of any Kubernetes object, with the ConfigMaps that come in the same stream."""

import re
from collections.abc import Iterator, Mapping, Sequence

from vllm_tune.documents.traced import Traced
from vllm_tune.documents.yaml_nodes import Node, pair_extent
from vllm_tune.formats.launches import quantities
from vllm_tune.formats.launches.files import Open, View, container_view
from vllm_tune.formats.launches.found import Found, Kind, Variable, YamlSlot
from vllm_tune.formats.launches.reader import Reader
from vllm_tune.settings.launch import Resources, Setting
from vllm_tune.settings.placeholders import placeholder, unknown

ACCELERATORS = re.compile(r".*/(gpu|tpu|gaudi|i915|xe|mig-.*)")
REFERENCE = re.compile(r"\$\$|\$\(([-.\w]+)\)")
# What Helm, KServe or Ansible fills in later. A chat template has blocks too, and is left alone.
TEMPLATED = re.compile(r"\{\{[^{}\n]{1,200}\}\}")
# Variables that Kubernetes and its controllers add to a pod.
INJECTED = re.compile(r"LWS_\w+|JOB_COMPLETION_INDEX|\w+_SERVICE_(HOST|PORT\w*)")
POD_INDEX = "LWS_WORKER_INDEX"
MOST_GROUP_PODS = 256
ConfigMaps = Mapping[str, Node]


def config_maps(objects: Sequence[Node]) -> ConfigMaps:
    listed = (item for root in objects for item in [root, *root.each("items.*")])
    maps = (item for item in listed if item.get("kind").word == "ConfigMap")
    return {item.get("metadata.name").word: item.get("data") for item in maps}


def word_of(node: Node) -> Traced:
    if node.children():  # `{{ x }}` without quotes parses as a mapping
        return Traced("", (), node.extent).stand_in(unknown("{{ ... }}"))
    text = node.text
    return text if "{%" in text else text.sub(TEMPLATED, lambda match: unknown(match[0]))


def require_text(base: Found, node: Node, schema: str) -> Found:
    if not node.is_scalar or node.is_text:
        return base
    message = f"{schema} takes only strings here, and refuses a bare number or boolean"
    return base.doubting(Kind.MENDED, node.at, message, "Put it in quotes.")


def mapping_variables(mapping: Node, prefix: str = "") -> dict[str, Variable]:
    return {
        prefix + key.word: Variable(word_of(value), pair_extent(key, value))
        for key, value in mapping.pairs()
        if value
    }


class Container:
    """`base` is its launch without the command."""

    def __init__(self, node: Node, maps: ConfigMaps, base: Found) -> None:
        self.node, self.maps = node, maps
        # Whether it gets variables whose names we cannot see, as llm-d's chart adds its own.
        self.has_unseen_variables = bool(node.get("modelCommand"))
        self.base = with_resources(base, node.get("resources"))._replace(
            image=base.image or node.get("image").word
        )
        self.base = self.base.with_slots(YamlSlot(node, _env_item))
        for source in node.each("envFrom.*"):
            self._add_source(source)
        for item in node.each("env.*"):
            self._add_variable(item)

    def _add_source(self, source: Node) -> None:
        name = source.get("configMapRef.name") or source.get("secretRef.name")
        if source.get("configMapRef") and name.word in self.maps:
            variables = mapping_variables(self.maps[name.word], source.get("prefix").word)
            self.base = self.base.with_env(variables)
        else:
            self.has_unseen_variables = True
            message = f"the variables in {name.word} were not read"
            self.base = self.base.doubting(Kind.LEFT_OUT, name.at, message)

    def _add_variable(self, item: Node) -> None:
        name, reference = item.get("name"), item.get("valueFrom.configMapKeyRef")
        data = mapping_variables(self.maps.get(reference.get("name").word, Node()))
        if not item.get("valueFrom"):
            value = self._expanded(item.get("value"))
        elif reference.get("key").word in data:
            value = data[reference.get("key").word].value
        elif any(flag.word == "true" for flag in item.each("valueFrom.*.optional")):
            self.has_unseen_variables = True
            return
        else:
            value = name.text.stand_in(placeholder(name.word))
        self.base = self.base.with_env({name.word: Variable(value, item.extent)})

    def words(self, path: str) -> list[Traced]:
        return [self._expanded(item) for item in self.node.get(path).items()]

    def _expanded(self, node: Node) -> Traced:
        text = word_of(node)
        self.base = require_text(self.base, node, "Kubernetes")

        def value(match: re.Match[str]) -> str:
            name = match[1]
            if not name:
                return "$"
            if name in self.base.env:
                return self.base.env[name].value
            if INJECTED.fullmatch(name) or (name.isupper() and self.has_unseen_variables):
                return placeholder(name)
            if name.isupper():
                message = f"nothing sets {name}, so Kubernetes leaves {match[0]} as it is"
                self.base = self.base.doubting(Kind.LOST, node.at, message, "Set it under `env`.")
            return text.group(match)

        return text.sub(REFERENCE, value)

    def view(self, pod: Node) -> View:
        volumes = {volume.get("name").word: volume for volume in pod.each("volumes.*")}
        mounts = {
            mount.get("mountPath").word: self._mount(
                volumes.get(mount.get("name").word, Node()), mount.get("subPath").word
            )
            for mount in self.node.each("volumeMounts.*")
        }
        return container_view(mounts, self.node.get("workingDir").word)

    def _mount(self, volume: Node, below: str) -> Open:
        files: dict[str, Node] = {}
        for source in (*volume.each("configMap"), *volume.each("projected.sources.*.configMap")):
            data = {k.word: v for k, v in self.maps.get(source.get("name").word, Node()).pairs()}
            keys = {item.get("path").word: item.get("key").word for item in source.each("items.*")}
            files |= {path: data.get(key, Node()) for path, key in keys.items()} or data
        return lambda rest: node.text if (node := files.get(f"{below}/{rest}".strip("/"))) else None


def read_container(
    reader: Reader, node: Node, pod: Node, maps: ConfigMaps, indexes: Sequence[int] = ()
) -> None:
    """`indexes` are those of the LeaderWorkerSet's pods that this container is the template of."""
    container = Container(node, maps, Found())
    entrypoint, arguments = container.words("command"), container.words("args")
    if not (arguments or entrypoint):
        return
    reader.understand(node.get("image").text)
    own_folder = f"/{placeholder(POD_INDEX)}/"
    has_own_script = any(own_folder in word for word in entrypoint)
    for index in indexes if has_own_script else [0]:
        command = [word.sub(own_folder, f"/{index}/".format) for word in entrypoint]
        reader.container(command or None, arguments, container.base, container.view(pod))


def group_indexes(group: Node) -> Iterator[tuple[Node, range]]:
    """Each template of a LeaderWorkerSet, with the pods that are made from it."""
    size = min(quantities.count(group.get("size").word) or 1, MOST_GROUP_PODS)
    leader = group.get("leaderTemplate.spec")
    yield leader, range(1)
    yield group.get("workerTemplate.spec"), range(1 if leader else 0, size)


def with_resources(base: Found, resources: Node) -> Found:
    stated = [pair for side in ("requests", "limits") for pair in resources.get(side).pairs()]
    gpus = tuple(value.text for key, value in stated if ACCELERATORS.fullmatch(key.word))
    limits = Resources(
        gpus=quantities.count(gpus[-1]) if gpus else base.resources.gpus,
        cpus=quantities.cpus(resources.get("limits.cpu").word),
        memory_bytes=quantities.memory_bytes(resources.get("limits.memory").word, base=1000),
    )
    return base._replace(resources=limits, gpu_counts=gpus or base.gpu_counts) if stated else base


def _env_item(setting: Setting, _: Sequence[str]) -> object:
    return {"env": [{"name": setting.key, "value": setting.value}]} if setting.is_variable else None
