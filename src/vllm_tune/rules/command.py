"""Commands that start vLLM with a config file, in scripts and deployment files."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from vllm_tune.rules.finding import Problem, RuleSet


class Command(NamedTuple):
    text: str
    # The words after `vllm serve`, if the file holds one such command.
    argv: tuple[str, ...] = ()
    line: int = 1
    # The model in the config file that the command names.
    configured_model: str = ""


RULES: RuleSet[Command] = RuleSet("Launch commands")


@RULES.rule("error")
def config_joined(command: Command) -> Iterator[Problem]:
    """vLLM accepts `--config=FILE` and never reads the file, then serves its built-in
    default model. Write `--config FILE`, as two items in Kubernetes' `args`."""
    for match in re.finditer(r"""(?m)^[^#\n]*?--config=([^\s"',\]]+\.ya?ml)""", command.text):
        if "vllm" in command.text[max(match.start() - 1000, 0) : match.end()].lower():
            line = command.text.count("\n", 0, match.start()) + 1
            message = f"vLLM never reads --config={match[1]}"
            yield Problem(
                "config", message, f"Write `--config {match[1]}`, as two words.", line=line
            )


@RULES.rule("error")
def model_position(command: Command) -> Iterator[Problem]:
    """The model must come straight after `vllm serve`. After `--config` vLLM does not
    find it, and after `--served-model-name` it becomes one more name."""
    argv = command.argv
    if not argv or not argv[0].startswith("-") or command.configured_model or "--model" in argv:
        return
    for flag, _, stray in zip(argv, argv[1:], argv[2:], strict=False):
        if flag.replace("_", "-") in ("--config", "--served-model-name") and stray[:1] != "-":
            fix = f"Write `vllm serve {stray}` first."
            yield Problem("model", f"the model follows {flag}", fix, line=command.line)


@RULES.rule("warning")
def model_conflict(command: Command) -> Iterator[Problem]:
    """The command and its config file name different models. The command wins."""
    named = command.argv[0] if command.argv and not command.argv[0].startswith("-") else None
    if named and command.configured_model not in ("", named):
        message = f"the command serves {named}, and its config names {command.configured_model}"
        yield Problem("model", message, "Name the model in one place.", line=command.line)
