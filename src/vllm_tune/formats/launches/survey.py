"""Tell a file's format, and find every launch in it."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from vllm_tune.documents.text import beside, read_text
from vllm_tune.documents.traced import Traced, Unreadable
from vllm_tune.documents.yaml_nodes import Node, documents
from vllm_tune.errors import TuneError
from vllm_tune.formats.config_file import parse_entries
from vllm_tune.formats.config_yml import PASSED_AT_LAUNCH
from vllm_tune.formats.launches import charts, compose, kubernetes
from vllm_tune.formats.launches.dockerfile import read_dockerfile
from vllm_tune.formats.launches.files import Files, View
from vllm_tune.formats.launches.found import Config, Found, Kind, TextSlot, Variable
from vllm_tune.formats.launches.host_jobs import read_script, read_unit
from vllm_tune.formats.launches.reader import STARTS_VLLM, Reader
from vllm_tune.formats.launches.recognise import STARTS_AS_YAML, Format, format_of
from vllm_tune.formats.launches.script import Script
from vllm_tune.formats.scripts import JSON_VARIABLE
from vllm_tune.settings.launch import Place
from vllm_tune.settings.placeholders import placeholder

STANDARD_INPUT = "standard input"
VLLM_IMAGE = re.compile(r"vllm-(?:openai|cpu|release)|/vllm:")
# Where a workflow, a job or a recipe keeps its command.
COMMAND_KEYS = ("run", "script", "command", "cmd", "entrypoint", "argv")
# KubeRay keeps Ray Serve's config as text.
EMBEDDED_KEYS = ("serveConfigV2",)


class Survey(NamedTuple):
    path: str
    format: Format
    files: Files
    launches: Sequence[Found]
    # The first place that seems to start vLLM, and that no reader accounts for.
    unread: Place | None = None
    given: Mapping[str, str] = {}
    is_remote: bool = False

    def again(self, given: Mapping[str, str], drafts: Mapping[str, str] = {}) -> "Survey":
        """The same file with other values for `--var`, or with other texts than those on disk."""
        text = self.files.texts[self.path]
        return survey(self.path, text, self.format, given, drafts, self.is_remote)


def survey(
    path: str,
    text: str | None = None,
    file_format: Format | None = None,
    given: Mapping[str, str] = {},
    drafts: Mapping[str, str] = {},
    is_remote: bool = False,
) -> Survey:
    """`given` has the values of `--var`. A remote text can name no file of ours."""
    text = read_text(path) if text is None else str(text)
    path = STANDARD_INPUT if path == "-" else path if is_remote else os.path.normpath(path)
    files = Files(drafts)
    source, reader = files.add(path, text), Reader(files, given, _read_embedded)
    file_format = file_format or format_of(path, text)
    view = View() if is_remote else files.view_from(path)
    try:
        if file_format is Format.CONFIG:
            _read_config(reader, source, None if is_remote else env_beside(path, text), view)
        elif file_format is not Format.OTHER:
            READERS[file_format](reader, source, view)
    except Unreadable as fault:
        raise files.error(fault.at, fault.problem, fault.fix) from None
    unread = None if file_format is Format.CONFIG else next(_unread(reader, source), None)
    return Survey(path, file_format, files, reader.found, unread, given, is_remote)


def _unread(reader: Reader, text: Traced) -> Iterator[Place]:
    images = () if reader.found else VLLM_IMAGE.finditer(text)
    reached = [(start - text.at, end - text.at) for start, end in sorted(set(reader.understood))]
    index = 0
    for at in sorted(match.start() for match in (*STARTS_VLLM.finditer(text), *images)):
        while index < len(reached) and reached[index][1] <= at:
            index += 1
        is_understood = index < len(reached) and reached[index][0] <= at
        if not is_understood and not re.search(r"(^|\s)#", text[text.rfind("\n", 0, at) + 1 : at]):
            yield reader.files.place(text.at + at)


def env_beside(path: str, config_text: str) -> str | None:
    """The one that the config's header names; `env.tuned.sh` for `config.tuned.yml`; `env.sh`."""
    stem = os.path.splitext(os.path.basename(path))[0]
    names = re.findall(r"(?m)^#   vllm-tune .* '?--env-out=(.+?)'?$", config_text[:65536])
    names += ([f"{stem.replace('config', 'env', 1)}.sh"] if "config" in stem else []) + ["env.sh"]
    found = filter(os.path.isfile, (beside(path, name) for name in names))
    return None if path == STANDARD_INPUT else next(found, None)


def _read_config(reader: Reader, text: Traced, env_path: str | None, view: View) -> None:
    config = Config(text, parse_entries(text, reader.files.place(text.at).path))
    _read_env(reader, (env_path and reader.files.open(env_path)) or Traced(), view)
    found = reader.found.pop()._replace(at=text.at, config=config)
    reader.found[:] = [_with_own_script(reader, found, text, view)]


def _with_own_script(reader: Reader, found: Found, config: Traced, view: View) -> Found:
    """Our serve.sh passes the flags that hold a placeholder, and names the JSON files."""
    passed = list(re.finditer(PASSED_AT_LAUNCH, config))
    script = view.open("serve.sh") if passed or "Mooncake" in config else None
    names = re.findall(JSON_VARIABLE, script or "")
    found = found.with_env({name: Variable(Traced(placeholder(name))) for name in names})
    if passed:
        read_script(reader, script or Traced(), view)
    for started in reader.found:
        if started.config and started.config.text is config:
            return found._replace(words=started.words)
    for flag in passed:
        message = f"serve.sh passes {flag[1]}, and there is none here that reads this config"
        fix = "Put that script beside it, or write the flag in place of this comment."
        found = found.doubting(Kind.UNKNOWN, config.offsets[flag.start()], message, fix)
    return found


def _read_env(reader: Reader, text: Traced, view: View) -> None:
    """The variables of an `env.sh`, exported or not: it has no other purpose."""
    script = Script(reader, Found(), view, None)
    script.read(text)
    found = script.launch_so_far(exports_all=True)
    for command in script.others:
        if command != "echo":
            found = found.doubting(Kind.LEFT_OUT, command.at, f"{command} is not carried over")
    if text:
        start = "export " if text.endswith("\n") else "\nexport "
        found = found.with_slots(TextSlot(text.offsets[-1] + 1, start, "\n"))
    reader.found[:] = [found]


def _read_embedded(reader: Reader, text: Traced, name: str, view: View) -> None:
    """It may be any text, such as a script's help, so a fault only leaves it unread."""
    file_format = format_of(name, text, is_named=bool(STARTS_AS_YAML.match(text)))
    if file_format in READERS:
        depth = reader.depth
        with contextlib.suppress(TuneError, Unreadable):
            READERS[file_format](reader, text, view)
        reader.depth = depth


def _read_yaml(reader: Reader, text: Traced, view: View) -> None:
    roots = documents(text, reader.files.place(text.at).path)
    maps = kubernetes.config_maps(roots)
    for root in roots:
        if root.get("services").is_mapping:
            compose.read_services(reader, root.get("services"), view)
        else:
            _walk(reader, root, maps, view, set())
    for key, value in (pair for data in maps.values() for pair in data.pairs()):
        span = STARTS_VLLM.search(value.word) and value.extent
        if span and not any(span.start <= start < span.end for start, _ in reader.understood):
            _read_embedded(reader, value.text, key.word, View())  # no container led to it


def _walk(
    reader: Reader, node: Node, maps: kubernetes.ConfigMaps, view: View, done: set[int]
) -> None:
    """`done` has the nodes that a reader has taken, or that an alias has led to before."""
    if id(node.node) in done or node.is_scalar:
        return None
    done.add(id(node.node))
    pairs = {key.word: value for key, value in node.pairs()}
    if not charts.FIRST_KEYS.isdisjoint(pairs):
        done.update(id(server.node) for server in charts.read_charts(reader, node, maps))
    if "workerTemplate" in pairs or "containers" in pairs:
        is_group = "containers" not in pairs
        for pod, indexes in kubernetes.group_indexes(node) if is_group else [(node, range(0))]:
            for item in (*pod.each("initContainers.*"), *pod.each("containers.*")):
                if id(item.node) not in done:
                    done.add(id(item.node))
                    kubernetes.read_container(reader, item, pod, maps, indexes)
    elif "image" in pairs and ("args" in pairs or pairs.get("command", Node()).items()):
        return kubernetes.read_container(reader, node, node, maps)
    job = Found(env=kubernetes.mapping_variables(pairs.get("env") or pairs.get("envs") or Node()))
    for key, value in pairs.items():
        if key in EMBEDDED_KEYS and value.is_scalar:
            _read_yaml(reader, value.text, view)
        elif key in COMMAND_KEYS and STARTS_VLLM.search(value.word):
            reader.script(kubernetes.word_of(value), job, view)
        elif key in COMMAND_KEYS and value.items():
            reader.command([*map(kubernetes.word_of, value.items())], job, view)
    for child in node.children():
        _walk(reader, child, maps, view, done)
    return None


READERS = {
    Format.ENV: _read_env,
    Format.YAML: _read_yaml,
    Format.DOCKERFILE: read_dockerfile,
    Format.UNIT: read_unit,
    Format.SHELL: read_script,
}
