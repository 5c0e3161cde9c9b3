"""What commands such as `sudo -E`, `ssh host` and `env A=1` do to the launch behind them."""

import posixpath
import re
from collections.abc import Collection, Sequence

from vllm_tune.documents.traced import Traced
from vllm_tune.formats.launches.found import Found, Kind, assignment
from vllm_tune.settings.placeholders import NAME
from vllm_tune.settings.withholding import is_documented

# They only start the command, so a config loses nothing by them.
PLAIN_WRAPPERS = re.compile(r"exec|env|sudo|nohup|time|command|setsid|python[\d.]*|uvx?|run|-.*")
# They start it on another machine or in a container, with variables of its own.
ELSEWHERE = ("ssh", "docker", "podman", "nerdctl", "kubectl", "oc")
APPTAINER = ("apptainer", "singularity")


def wrapped(wrappers: Sequence[Traced], base: Found) -> Found:
    program, outer = "", base.env
    others: list[Traced] = []
    for index, word in enumerate(wrappers):
        name, before = posixpath.basename(word), wrappers[index - 1] if index else ""
        if word.startswith("--export=") or (program in APPTAINER and before == "--env"):
            for item in word.matches(rf"(?<![^=,]){NAME}=[^,]*"):
                base = base.with_env(assignment(item))
        elif re.match(f"{NAME}=", word):
            base = base.with_env(assignment(word))
        elif before in ("-e", "--env") and word in outer:
            base = base.with_env({word: outer[word]})
        elif program == "env" and (word in ("-i", "-") or before == "-u"):
            base = _keeping(base, base.env.keys() - {word} if before == "-u" else ())
        elif name == "sudo":
            base = _under_sudo(word, wrappers[index + 1 :], base)
        elif name in ELSEWHERE:
            base = _elsewhere(word, wrappers[index + 1 :], base)
        elif name in APPTAINER:
            env = {re.sub("^(APPTAINER|SINGULARITY)ENV_", "", n): v for n, v in base.env.items()}
            base = base._replace(env=env)
        if not (PLAIN_WRAPPERS.fullmatch(name) or "=" in word or before.startswith("-u")):
            others.append(word)
        program = name if name in ("env", "sudo", *ELSEWHERE, *APPTAINER) else program
    for word in others[:1]:
        message = f"{word} is not part of a vLLM config, so start vLLM under it yourself"
        base = base.doubting(Kind.LEFT_OUT, word.at, message)
    return base


def _keeping(base: Found, names: Collection[str]) -> Found:
    dropped = {name: v.value for name, v in base.env.items() if name not in names}
    env = {name: variable for name, variable in base.env.items() if name in names}
    return base._replace(env=env, private={**base.private, **dropped})


def _under_sudo(sudo: Traced, following: Sequence[Traced], base: Found) -> Found:
    if any(re.fullmatch(r"-\w*E\w*|--preserve-env", word) for word in following):
        return base
    kept = ",".join(re.findall(r"--preserve-env=(\S+)", " ".join(following))).split(",")
    if lost := [name for name in base.env if name not in kept]:
        base = base.doubting(
            Kind.LOST, sudo.at, f"sudo without -E drops {', '.join(lost)}", "Add -E."
        )
    return _keeping(base, kept)


def _elsewhere(program: Traced, following: Sequence[Traced], base: Found) -> Found:
    if lost := [name for name in base.env if is_documented(name) and name not in following]:
        message = f"{program} does not pass on {', '.join(lost)}"
        base = base.doubting(
            Kind.LOST, program.at, message, "Set them in the command that it runs."
        )
    return _keeping(base, ())
