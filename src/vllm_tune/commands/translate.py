"""From a source's server to canonical settings, with the user's changes and no secrets."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.commands.inputs import Target
from vllm_tune.commands.options import SourceOptions
from vllm_tune.errors import TuneError
from vllm_tune.formats.shell import check_variables
from vllm_tune.settings.argv import parse_argv
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch, Origin, Setting, show, variable
from vllm_tune.settings.overrides import apply_overrides
from vllm_tune.settings.placeholders import EXPRESSION, UNKNOWN, fill, mark, texts_in, unmark
from vllm_tune.settings.repairs import repair
from vllm_tune.settings.values import convert
from vllm_tune.settings.withholding import (
    UNVOUCHED,
    scrub,
    secret_decisions,
    secret_placeholders,
    secrets_of,
)

# The readers of users' files are imported where a server has a survey, as a recipe needs none.
if TYPE_CHECKING:
    from vllm_tune.formats.launches.meaning import Meaning


class Overrides(NamedTuple):
    """The user's `--set`, `--unset`, `--env`, `--var` and `--launch`."""

    sets: tuple[tuple[str, str], ...] = ()
    unsets: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    variables: Mapping[str, str] = {}
    # Which launch of the file, from 1.
    launch: int | None = None

    @classmethod
    def of(cls, options: SourceOptions) -> "Overrides":
        length = options.max_model_len
        sets = {**options.set, **({} if length is None else {"max-model-len": str(length)})}
        return cls(
            tuple(sets.items()), tuple(options.unset), options.env, options.var, options.launch
        )


def own_launch(
    server: Server, overrides: Overrides, table: FlagTable, as_written: bool = False
) -> "Meaning | None":
    """None for a recipe's server."""
    if not server.survey:
        return None
    from vllm_tune.commands.own_launch import choose
    from vllm_tune.formats.launches.meaning import meaning

    survey, found = choose(server.survey, overrides.variables, overrides.launch)
    return meaning(found, survey.files, table, overrides.variables, as_written)


def own_target(server: Server, overrides: Overrides, target: Target) -> Target:
    """With the release that the user's file states, unless the options name one."""
    if not (read := own_launch(server, overrides, target.table)):
        return target
    from vllm_tune.formats.launches.meaning import stated_release

    return target.for_release(stated_release(read.found, read.files))


def translate(
    server: Server, overrides: Overrides, table: FlagTable, as_written: bool = False
) -> Launch:
    """What the source's author meant, repaired for the release; or what vLLM would make of it."""
    read = own_launch(server, overrides, table, as_written)
    launch = _merge(server, read, overrides, table, as_written)
    private: Mapping[str, str] = {}
    is_trusted = False
    if read:
        from vllm_tune.commands.own_launch import is_ours, require_sound

        if not as_written:
            require_sound(read, is_moving=not server.stays_in_place)
        private, is_trusted = read.found.private, is_ours(read)
    if "config" in launch.flags and not server.stays_in_place:
        raise TuneError(
            "the command reads its settings from another file, with --config",
            "Give that file as the source instead.",
        )
    if not launch.text("model") and not as_written:
        raise TuneError("the source names no model", "Add one with --set model=NAME.")
    if server.stays_in_place:
        return launch
    return launch.apply(secret_decisions(launch, private, is_trusted))


def _merge(
    server: Server, read: "Meaning | None", overrides: Overrides, table: FlagTable, as_written: bool
) -> Launch:
    def expand(text: str) -> str:
        return fill(mark(text), overrides.variables)

    if read:
        from vllm_tune.commands.own_launch import with_origins

        launch = with_origins(read)
    else:
        launch = parse_argv([fill(word, overrides.variables) for word in server.argv], table)
        env = ((name, fill(text, overrides.variables)) for name, text in server.env.items())
        launch = launch.apply(variable(name, text, origin=Origin.RECIPE) for name, text in env)
    launch = launch if as_written else repair(launch, table)
    if not (overrides.sets or overrides.unsets or overrides.env):
        return launch
    check_variables(overrides.env, "--env")
    sets = [(key, expand(text)) for key, text in overrides.sets]
    own_env = {name: expand(text) for name, text in overrides.env.items()}
    return apply_overrides(launch, table, sets, overrides.unsets, own_env)


def carry_over(
    recipe: Recipe, server: Server, launch: Launch, overrides: Overrides, table: FlagTable
) -> Iterator[str]:
    """Refuses what config.yml and env.sh cannot say, and yields a note on what they leave out."""
    if server.stays_in_place:
        return
    for setting in launch.settings:
        # env.sh can hold an expression, but a stranger's must not run on this machine.
        marks = [UNKNOWN] if setting.is_variable and not recipe.is_remote else [UNKNOWN, EXPRESSION]
        for text in texts_in(setting.value):
            if found := next(filter(None, (pattern.search(text) for pattern in marks)), None):
                raise _not_carried(setting, found[1], recipe)
        if setting.reason == UNVOUCHED:
            option = f"--{'env' if setting.is_variable else 'set'} {setting.key}=VALUE"
            needed = ", ".join(re.findall(r"\$\{(\w+)\}", unmark(show(setting.value))))
            advice = f"Export {needed} at launch, or write it with {option}."
            yield f"{setting.key} may hold a secret, so it is not written. {advice}"
    if len(launch.flags.get("api-key") or ()) > 1:
        yield "Each API key comes from a variable of its own. Only serve.sh passes them all."
    if read := own_launch(server, overrides, table):
        from vllm_tune.commands.own_launch import left_behind

        yield from left_behind(read)


def _not_carried(setting: Setting, source: str, recipe: Recipe) -> TuneError:
    where = "{}, line {}".format(*setting.place) if setting.place else recipe.label
    name = re.fullmatch(r"\$\{?(\w+)[^(`]*", source)
    option = f"--{'env' if setting.is_variable else 'set'} {setting.key}=VALUE"
    return TuneError(
        f"{where}: {setting.key} depends on {source}, which only a run would tell",
        f"Give it with --var {name[1]}=VALUE, or {option}."
        if name
        else f"Give it with {option}, or assign it to a variable and give that with --var.",
    )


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
    secret_names, secrets = set(), set()
    for server in recipe.servers:
        read = own_launch(server, overrides, table)
        filled = _merge(server, read, overrides, table, False)
        secrets |= secrets_of(filled, read.found.private if read else {})
        if not read:
            unfilled = _merge(server, None, overrides._replace(variables={}), table, False)
            secret_names |= secret_placeholders(unfilled)
    return {
        name: value
        for name, value in overrides.variables.items()
        if name not in secret_names and value not in secrets and scrub(name, value) == value
    }
