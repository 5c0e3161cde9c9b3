"""Commands that start vLLM with a config file, in scripts and deployment files."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from vllm_tune.rules.finding import Problem, RuleSet


class Launch(NamedTuple):
    text: str
    # The words after `vllm serve`, if the file holds one such command.
    argv: tuple[str, ...] = ()
    line: int = 1
    # The model in the config file that the command names.
    configured_model: str = ""


RULES: RuleSet[Launch] = RuleSet("Launch commands")


@RULES.rule("error")
def config_joined(launch: Launch) -> Iterator[Problem]:
    """vLLM accepts `--config=FILE` and never reads the file, then serves its built-in
    default model. Write `--config FILE`, as two items in Kubernetes' `args`."""
    for match in re.finditer(r"""(?m)^[^#\n]*?--config=([^\s"',\]]+\.ya?ml)""", launch.text):
        if "vllm" in launch.text[max(match.start() - 1000, 0) : match.end()].lower():
            line = launch.text.count("\n", 0, match.start()) + 1
            message = f"vLLM never reads --config={match[1]}"
            yield Problem(
                "config", message, f"Write `--config {match[1]}`, as two words.", line=line
            )


@RULES.rule("error")
def model_position(launch: Launch) -> Iterator[Problem]:
    """The model must come straight after `vllm serve`. After `--config` vLLM does not
    find it, and after `--served-model-name` it becomes one more name."""
    argv = launch.argv
    if not argv or not argv[0].startswith("-") or launch.configured_model or "--model" in argv:
        return
    for flag, _, stray in zip(argv, argv[1:], argv[2:], strict=False):
        if flag.replace("_", "-") in ("--config", "--served-model-name") and stray[:1] != "-":
            fix = f"Write `vllm serve {stray}` first."
            yield Problem("model", f"the model follows {flag}", fix, line=launch.line)


@RULES.rule("warning")
def model_conflict(launch: Launch) -> Iterator[Problem]:
    """The command and its config file name different models. The command wins."""
    named = launch.argv[0] if launch.argv and not launch.argv[0].startswith("-") else None
    if named and launch.configured_model not in ("", named):
        message = f"the command serves {named}, and its config names {launch.configured_model}"
        yield Problem("model", message, "Name the model in one place.", line=launch.line)
