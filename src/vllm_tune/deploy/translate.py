"""From a recipe's server to canonical settings, with the user's changes and no secrets."""

from collections.abc import Mapping

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.deploy.request import Changes
from vllm_tune.errors import TuneError
from vllm_tune.formats.config_file import read_entry, to_config
from vllm_tune.formats.shell import check_variables
from vllm_tune.settings.argv import parse_argv
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.overrides import apply_overrides
from vllm_tune.settings.placeholders import fill, map_text, mark
from vllm_tune.settings.repairs import repair
from vllm_tune.settings.secrets import scrub, secret_decisions, secret_placeholders


def translate(
    server: Server, changes: Changes, table: FlagTable, as_vllm_reads: bool = False
) -> Launch:
    """With `as_vllm_reads`, a config file's traps have the effect that they have in vLLM."""
    launch = _merge(server, changes, table, as_vllm_reads)
    if "config" in launch.flags:
        raise TuneError(
            "the command reads its settings from another file, with --config",
            "Give that file as the source instead.",
        )
    if not launch.text("model") and not as_vllm_reads:
        raise TuneError("the source names no model", "Add one with --set model=NAME.")
    return launch.apply(secret_decisions(launch))


def _merge(server: Server, changes: Changes, table: FlagTable, as_vllm_reads: bool) -> Launch:
    def expand(text: str) -> str:
        return fill(mark(text), changes.variables)

    if server.entries:
        entries = (
            entry._replace(
                loaded=map_text(expand, entry.loaded), written=map_text(expand, entry.written)
            )
            for entry in server.entries
        )
        launch = to_config([read_entry(entry, table) for entry in entries], as_vllm_reads)
    else:
        launch = parse_argv([fill(word, changes.variables) for word in server.argv], table)
    env = {name: fill(text, changes.variables) for name, text in server.env.items()}
    launch = repair(Launch(launch.settings + Launch.of({}, env).settings, server.preloads), table)
    if not (changes.sets or changes.unsets or changes.env):
        return launch
    check_variables(changes.env, "--env")
    sets = [(key, expand(text)) for key, text in changes.sets]
    own_env = {name: expand(text) for name, text in changes.env.items()}
    return apply_overrides(launch, table, sets, changes.unsets, own_env)


def safe_variables(recipe: Recipe, changes: Changes, table: FlagTable) -> Mapping[str, str]:
    """The `--var` values that may be written down: those that fill in no secret."""
    if not changes.variables:
        return {}
    unfilled = changes._replace(variables={})
    configs = (_merge(server, unfilled, table, False) for server in recipe.servers)
    secret = {name for launch in configs for name in secret_placeholders(launch)}
    return {k: v for k, v in changes.variables.items() if k not in secret and scrub(k, v) == v}
