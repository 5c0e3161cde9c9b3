"""Render `env.sh` and `serve.sh`, for any POSIX shell."""

from collections.abc import Iterable, Sequence

from vllm_tune.formats.config_yml import explanation, launch_flags, removals
from vllm_tune.formats.seal import vouch_for
from vllm_tune.formats.shell import quote
from vllm_tune.settings.argv import to_words
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch, Origin
from vllm_tune.settings.placeholders import names_in, placeholder

SHEBANG = "#!/bin/sh\n"
SOURCED = "# shellcheck shell=sh\n"
PRELOAD_HEADING = "# policy: Intel OpenMP and tcmalloc, where this machine has them"
PRELOAD_BLOCK = rf"(?m)^{PRELOAD_HEADING}\n(?:.*\n){{,20}}?unset .*"
PRELOAD = f"""
{PRELOAD_HEADING}
_vllm=$(command -v vllm || true)
for _library in libiomp5.so libtcmalloc_minimal.so.4; do
  for _folder in "${{_vllm%/bin/*}}/lib" "${{VIRTUAL_ENV:-/usr}}/lib" /usr/local/lib \\
    "/usr/lib/$(uname -m)-linux-gnu" /usr/lib64; do
    case "$_library ${{LD_PRELOAD-}}" in
      libiomp*libiomp* | libiomp*libgomp* | libiomp*libomp* | libtcmalloc*libtcmalloc*) continue ;;
    esac
    if [ -f "$_folder/$_library" ]; then
      export LD_PRELOAD="$_folder/$_library${{LD_PRELOAD:+:$LD_PRELOAD}}"
    fi
  done
done
unset _vllm _library _folder
"""
# Fills a JSON file's placeholders into a private copy, unless the variable names a file already.
FILL_JSON = """if [ -z "${{{variable}-}}" ]; then
{guards}  {variable}=$(mktemp)
  python3 -c 'import os, sys; print(os.path.expandvars(sys.stdin.read()))' \\
    <"$here/{name}" >"${variable}"
fi
export {variable}
"""
JSON_VARIABLE = r"(?ms)^# JSON checksum .*?^export (\w+)"


def _guard(name: str, stop: str, may_be_empty: bool = True) -> str:
    test = f'"${{{name}+set}}"' if may_be_empty else f'"${{{name}-}}"'
    return f"[ -n {test} ] || {{ echo 'Set and export {name} first.' >&2; {stop} 1; }}\n"


def render_env(launch: Launch, given: Launch) -> str:
    parts = []
    known: set[str] = set()
    for name, value in launch.env.items():
        if decision := launch.decisions.get(name):
            parts.append(explanation(decision, given))
        # An empty API key would leave the server open.
        may_be_empty = launch.origin(name) is not Origin.SECRET
        if value != placeholder(name):
            known.add(name)  # `PATH=/x:$PATH` adds to a list, which may be empty
        needed = [other for other in dict.fromkeys(names_in(value)) if other not in known]
        parts += (_guard(other, "return", may_be_empty) for other in needed)
        parts.append(f"export {name}\n" if value == placeholder(name) else _export(name, value))
        known.update(needed, [name])
    parts.append(removals(launch, given, variables=True))
    return "".join(parts) + (PRELOAD if launch.preloads else "")


def _export(name: str, value: str) -> str:
    return f"export {name}={quote(value)}\n"


def json_file_setup(name: str, variable: str, text: str, placeholders: Iterable[str]) -> str:
    guards = "".join(f"  {_guard(needed, 'exit')}" for needed in dict.fromkeys(placeholders))
    if not guards:
        return f'{vouch_for(text)}export {variable}="${{{variable}:-$here/{name}}}"\n'
    return vouch_for(text) + FILL_JSON.format(variable=variable, name=name, guards=guards)


def render_launcher(words: Sequence[str], setup: str = "", command: str = "") -> str:
    """A script that execs `command`, which is shell text, with `words` and its own arguments."""
    guards = "".join(_guard(name, "exit") for name in dict.fromkeys(names_in(list(words))))
    line = " ".join(filter(None, [command, *map(quote, words), '"$@"']))
    here = (
        'here=$(CDPATH="" cd -- "$(dirname -- "$0")" && pwd)\n'
        if "$here" in setup + command
        else ""
    )
    return f"set -e\n{here}{setup}{guards}exec {line}\n"


def render_serve(
    launch: Launch,
    table: FlagTable,
    setup: str = "",
    config_path: str = "config.yml",
    env_path: str = "env.sh",
) -> str:
    """The paths are relative to the script."""
    config_word, env_word = (f'"$here"/{quote(p)}' for p in (config_path, env_path))
    words = [w for key, value in launch_flags(launch).items() for w in to_words(key, value, table)]
    source = f"# shellcheck source=/dev/null\n. {env_word}\n"
    return render_launcher(words, source + setup, f"vllm serve --config {config_word}")
