"""Read the variables of an `env.sh` without running it."""

import os
import re
from typing import NamedTuple

from vllm_tune.documents.text import beside
from vllm_tune.formats.shell import Scope, split_assignments, statements
from vllm_tune.settings.placeholders import NAME, placeholder

PRELOAD_HEADING = "# policy: Intel OpenMP and tcmalloc, where this machine has them"
# The parts of our own files that check placeholders and find libraries.
GENERATED = re.compile(
    rf"^\[ -n .* return 1; \}}$|^{PRELOAD_HEADING}\n(?:.*\n){{,20}}?unset .*", re.MULTILINE
)


class EnvFile(NamedTuple):
    variables: dict[str, str]
    lines: dict[str, int]
    # Lines with commands or conditions, whose effect we cannot know.
    skipped_lines: list[int]
    preloads: bool


def env_beside(path: str, config_text: str) -> str | None:
    """The one that the config's header names; `env.tuned.sh` for `config.tuned.yml`; `env.sh`."""
    stem = os.path.splitext(os.path.basename(path))[0]
    names = re.findall(r"(?m)^#   vllm-tune .* '?--env-out=(.+?)'?$", config_text[:65536])
    names += ([f"{stem.replace('config', 'env', 1)}.sh"] if "config" in stem else []) + ["env.sh"]
    return next(filter(os.path.isfile, (beside(path, name) for name in names)), None)


def parse_env(text: str, name: str) -> EnvFile:
    scope = Scope(name)
    found = EnvFile(scope.variables, {}, [], PRELOAD_HEADING in text)
    text = GENERATED.sub(lambda match: "\n" * match[0].count("\n"), text)
    depth = 0
    for line, words in statements(text, name):
        depth += words[0] in ("if", "for", "while", "case")
        assigned, command = split_assignments(words)
        if depth or (command and command[0] != "set"):
            found.skipped_lines.append(line)
        else:
            # A bare `export NAME` passes on what the environment has.
            bare = (word for word in words[1:] if words[0] == "export" and re.fullmatch(NAME, word))
            assigned |= {variable: placeholder(variable) for variable in bare}
            for variable, value in assigned.items():
                found.variables[variable] = scope.expand(value)
                found.lines[variable] = line
        depth -= bool(depth) and words[0] in ("fi", "done", "esac")
    return found
