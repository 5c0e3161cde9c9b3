"""Read a `vllm serve` or `docker run` command as model cards and wikis show it."""

import posixpath
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.errors import TuneError
from vllm_tune.formats.shell import Scope, check_variables, split_assignments, statements
from vllm_tune.settings.placeholders import mark, placeholder, unmark

API_SERVER = "vllm.entrypoints.openai.api_server"
DOCKER_SWITCHES = re.compile(
    r"-[dirtPq]+|--(rm|privileged|detach|interactive|tty|init|read-only|publish-all|quiet"
    r"|no-healthcheck|oom-kill-disable|replace)"
)
TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def read_command(text: str, name: str) -> Recipe:
    scope = Scope(name)
    found: list[Recipe] = []
    for _, raw_words in statements(_tidy(text), name):
        assigned, words = split_assignments(tuple(map(scope.expand, raw_words)))
        if not words:
            scope.variables |= assigned
        elif recipe := _read_words(words, ChainMap(assigned, scope.variables), name):
            found.append(recipe)
        if len(found) > 1:
            break
    if len(found) != 1:
        raise TuneError(
            f"{name} holds {'several' if found else 'no'} `vllm serve` or `docker run` commands",
            "Give exactly one command, a recipe or a config.yml.",
        )
    check_variables(found[0].servers[0].env, name)
    return found[0]


def _tidy(text: str) -> str:
    """Undo what web pages add: fences, prompts, long dashes and curly quotes."""
    text = re.sub(r"(?m)^[ \t]*(```\w*[ \t]*$|[$%!>] +(?=\S)|!(?=vllm|python))", "", text)
    text = re.sub(r"(?<=\s)[\u2013\u2014]-?(?=[a-z])", "--", text).replace("\u200b", "")
    # Beside straight quotes, curly ones are somebody's text.
    return text if re.search("['\"]", text) else text.translate(TYPOGRAPHY)


def serve_arguments(words: Sequence[str]) -> tuple[str, ...] | None:
    """What follows `vllm serve`, behind any wrapper such as nohup or `uv run`."""
    for index, word in enumerate(words[:32]):
        if word == API_SERVER:
            return tuple(words[index + 1 :])
        if posixpath.basename(word).lower() == "vllm" and "serve" in words[index + 1 : index + 2]:
            return tuple(words[index + 2 :])
    return None


def _read_words(words: tuple[str, ...], env: Mapping[str, str], name: str) -> Recipe | None:
    if "run" in words[:4] and {"docker", "podman", "nerdctl"}.intersection(words[:2]):
        return _read_docker(list(words[words.index("run") + 1 :]), env, name)
    if words[0] in ("echo", "printf") or (arguments := serve_arguments(words)) is None:
        return None
    wrapped = split_assignments(words[1:])[0]  # as in `sudo A=1 vllm serve`
    return Recipe(name, (Server(argv=arguments, env={**env, **wrapped}),))


def _read_docker(words: list[str], outer_env: Mapping[str, str], name: str) -> Recipe | None:
    env, left_out = {}, []
    position = 0
    while position < len(words) - 1 and words[position].startswith("-"):
        option, equals, value = words[position].partition("=")
        if re.fullmatch(r"-[evp].+", option):
            option, value = option[:2], words[position][2:]
        elif not equals and not DOCKER_SWITCHES.fullmatch(option):
            position += 1
            value = words[position]
        position += 1
        if option in ("-e", "--env"):
            variable, equals, text = value.partition("=")
            env[variable] = text if equals else outer_env.get(variable, placeholder(variable))
        else:
            left_out.append(option)
    image, *command = words[position:] or [""]
    if script := next((word for word in command[:3] if re.search(r"vllm serve\s", word)), None):
        inner = read_command(unmark(script), name).servers[0]
        server = inner._replace(env={**env, **inner.env})
    elif (arguments := serve_arguments(command)) is not None:
        server = Server(argv=arguments, env=env)
    elif "vllm" in image:
        server = Server(argv=tuple(command[command[:1] == ["serve"] :]), env=env)
    else:
        return None
    dropped = ", ".join(dict.fromkeys(left_out))
    notes = (f"Docker's own options are not part of a vLLM config: {dropped}.",) if dropped else ()
    return Recipe(name, (server,), image=image, notes=notes)


def helper_arguments(command: str, name: str) -> tuple[str, ...]:
    """A helper's command as plain words, so that nothing else in it can run."""
    found = list(statements(command, name))
    if len(found) != 1:
        raise TuneError(f"{name}: a helper must have exactly one command", "Correct the recipe.")
    return found[0].words


def marked(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(mark, words))
