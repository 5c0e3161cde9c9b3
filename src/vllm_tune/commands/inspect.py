"""Evaluate a source as it is written, with no repair or policy: for explain, doctor and sweep."""

from collections.abc import Iterator

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.commands.gather import gather
from vllm_tune.commands.inputs import Target
from vllm_tune.commands.translate import Overrides, translate
from vllm_tune.formats.config_file import read_entry
from vllm_tune.rules import files
from vllm_tune.rules.evaluation import Evaluation, evaluate
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch, Origin

# vLLM starts with these, though not as their author meant.
SURVIVABLE_TRAPS = ("dropped-false", "retyped-string")


def inspect(
    recipe: Recipe, target: Target, overrides: Overrides | None = None, server: Server | None = None
) -> Evaluation:
    server = server or recipe.servers[0]
    launch = translate(server, overrides or Overrides(), target.table, as_written=True)
    misread = tuple(_misreadings(server, launch, target.table))
    return evaluate(launch, gather(launch, recipe, target), misread)


def _misreadings(server: Server, launch: Launch, table: FlagTable) -> Iterator[Finding]:
    """Where vLLM's parser would not get the settings that we read."""
    readings = [read_entry(entry, table) for entry in server.entries]
    traps = {reading.trap for reading in readings if not launch.is_pinned(reading.key)}
    for finding in files.RULES.check(files.Files(readings, Launch(), b"")):
        if finding.code in traps:
            yield (
                finding._replace(severity="warning")
                if finding.code in SURVIVABLE_TRAPS
                else finding
            )
    for setting in launch.settings if server.argv else ():
        if setting.origin is Origin.REPAIR:
            message = f"--{setting.key}: {setting.reason}"
            yield Finding("invalid-value", "error", setting.key, message, "Correct the flag.")
