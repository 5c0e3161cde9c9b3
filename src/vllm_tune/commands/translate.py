"""From a recipe's server to canonical settings, with the user's changes and no secrets."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.commands.options import SourceOptions
from vllm_tune.errors import TuneError
from vllm_tune.formats.config_file import read_entry, to_config
from vllm_tune.formats.origins import Remark
from vllm_tune.formats.shell import check_variables
from vllm_tune.settings.argv import parse_argv
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch, Origin, Setting
from vllm_tune.settings.overrides import apply_overrides
from vllm_tune.settings.placeholders import fill, map_text, mark
from vllm_tune.settings.repairs import repair
from vllm_tune.settings.secrets import scrub, secret_decisions, secret_placeholders
from vllm_tune.settings.values import convert


class Overrides(NamedTuple):
    """The user's `--set`, `--unset`, `--env` and `--var`."""

    sets: tuple[tuple[str, str], ...] = ()
    unsets: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    variables: Mapping[str, str] = {}

    @classmethod
    def of(cls, options: SourceOptions) -> "Overrides":
        length = options.max_model_len
        sets = {**options.set, **({} if length is None else {"max-model-len": str(length)})}
        return cls(tuple(sets.items()), tuple(options.unset), options.env, options.var)


def translate(
    server: Server, overrides: Overrides, table: FlagTable, as_written: bool = False
) -> Launch:
    """What the source's author meant, repaired for the release; or what vLLM would make of it."""
    launch = _merge(server, overrides, table, as_written)
    if "config" in launch.flags:
        raise TuneError(
            "the command reads its settings from another file, with --config",
            "Give that file as the source instead.",
        )
    if not launch.text("model") and not as_written:
        raise TuneError("the source names no model", "Add one with --set model=NAME.")
    return launch.apply(secret_decisions(launch))


def _merge(server: Server, overrides: Overrides, table: FlagTable, as_written: bool) -> Launch:
    def expand(text: str) -> str:
        return fill(mark(text), overrides.variables)

    if server.entries:
        entries = (
            entry._replace(
                loaded=map_text(expand, entry.loaded), written=map_text(expand, entry.written)
            )
            for entry in server.entries
        )
        read = to_config([read_entry(entry, table) for entry in entries], as_written)
    else:
        read = parse_argv([fill(word, overrides.variables) for word in server.argv], table)
    env = {name: fill(text, overrides.variables) for name, text in server.env.items()}
    given = Launch.of(read.flags, env, server.origin)
    settings = {(s.is_variable, s.key): s for s in (*given.settings, *_remembered(server, given))}
    launch = Launch(tuple(settings.values()), server.preloads).apply(read.decisions.values())
    launch = launch if as_written else repair(launch, table)
    if not (overrides.sets or overrides.unsets or overrides.env):
        return launch
    check_variables(overrides.env, "--env")
    sets = [(key, expand(text)) for key, text in overrides.sets]
    own_env = {name: expand(text) for name, text in overrides.env.items()}
    return apply_overrides(launch, table, sets, overrides.unsets, own_env)


def _key(remark: Remark, launch: Launch) -> str:
    """A file spells a switch that is off as `no-key`."""
    positive = remark.key.removeprefix("no-")
    return positive if launch.flags.get(positive) is False else remark.key


def _remembered(server: Server, launch: Launch) -> Iterator[Setting]:
    for remark in server.remarks:
        key = _key(remark, launch)
        value = (launch.env if remark.is_variable else launch.flags).get(key)
        yield Setting(key, value, remark.reason, remark.origin, remark.is_variable, was=remark.was)


def before_policies(launch: Launch, table: FlagTable) -> Launch:
    """A reread launch as it was before our policies, which can then decide afresh."""
    settings = []
    for setting in launch.settings:
        if setting.origin is Origin.POLICY:
            flag, was = table.flags.get(setting.key), setting.was
            value = convert(flag, was) if flag and was and not setting.is_variable else was
            setting = Setting(setting.key, value, "", Origin.RECIPE, setting.is_variable)
        settings.append(setting)
    return Launch(tuple(settings), image=launch.image, resources=launch.resources)


def safe_variables(recipe: Recipe, overrides: Overrides, table: FlagTable) -> Mapping[str, str]:
    """The `--var` values that may be written down: those that fill in no secret."""
    if not overrides.variables:
        return {}
    unfilled = overrides._replace(variables={})
    launches = (_merge(server, unfilled, table, False) for server in recipe.servers)
    secret = {name for launch in launches for name in secret_placeholders(launch)}
    return {k: v for k, v in overrides.variables.items() if k not in secret and scrub(k, v) == v}
