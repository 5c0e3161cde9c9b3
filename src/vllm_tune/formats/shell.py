"""Write words and variables for a shell."""

import re
from collections.abc import Mapping

from vllm_tune.errors import TuneError
from vllm_tune.settings.placeholders import EXPRESSION, NAME, unmark

# Of shell text that we read, and of what its variables expand to.
MAX_CHARACTERS = 1 << 20
# Assigning these runs code or breaks the shell that sources the file.
SHELL_OWNED = (
    r"BASH\w*|ENV|E?[UG]ID|HIST\w+|IFS|LINENO|MAIL\w*|OPT(ARG|IND)|PPID|R?PROMPT\w*|R?PS\d"
    r"|S?RANDOM|SECONDS|SHELLOPTS|SHLVL|COLUMNS|LINES|ZDOTDIR|_|status|path|argv"
)


def check_variables(env: Mapping[str, str], where: str) -> None:
    for name, value in env.items():
        if not re.fullmatch(NAME, name) or re.fullmatch(SHELL_OWNED, name):
            raise TuneError(
                f"{where}: {name!r} cannot be an environment variable",
                "Use letters, digits and underscores, and no name that the shell owns.",
            )
        if "\0" in value:
            raise TuneError(f"{where}: {name} holds a NUL character", "Remove it.")


def quote(word: str) -> str:
    """One shell word in which only what is marked expands."""
    if re.fullmatch(r"[\w@%+:,./-][\w@%+=:,./-]*", word, re.ASCII) and ":=" not in word:
        return word
    # A leading tilde means the same inside the quotes, but there shellcheck suspects a mistake.
    tilde = "\\~" if word.startswith("~") else ""
    return f'{tilde}"{escape(word.removeprefix("~"))}"'


def escape(text: str) -> str:
    """As it is written between double quotes."""
    special = rf'{EXPRESSION.pattern}|[\\"$`]'
    return unmark(re.sub(special, lambda match: match[0] if match[1] else f"\\{match[0]}", text))
