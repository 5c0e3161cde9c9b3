"""Check one config with its `env.sh`, or one script that starts vLLM."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from vllm_tune.catalogue.command import read_command
from vllm_tune.catalogue.recipe import Recipe
from vllm_tune.commands.inputs import Target
from vllm_tune.documents.text import beside, decode, read_bytes, read_text
from vllm_tune.engine.scenario import Scenario
from vllm_tune.errors import TuneError
from vllm_tune.formats.config_file import parse_entries, read_entry, to_config
from vllm_tune.formats.env_file import env_beside, parse_env
from vllm_tune.formats.seal import read_seal
from vllm_tune.rules import command, files
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.argv import parse_argv
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.placeholders import map_text, mark

SILENCE = re.compile(r"#\s*vllm-tune:\s*ignore(-file)?[ =\[]+([\w, -]+)", re.IGNORECASE)


def reporting_errors(
    check: Callable[[str, Target], list[Finding]], path: str, target: Target
) -> list[Finding]:
    """An unreadable file is one finding, and does not stop the others from being checked."""
    try:
        return check(path, target)
    except TuneError as error:
        line = re.search(r"line (\d+)", error.cause)
        return [
            Finding(
                "unreadable",
                "error",
                None,
                error.cause,
                error.next_step,
                path,
                int(line[1]) if line else 1,
            )
        ]


def check_config(path: str, target: Target) -> list[Finding]:
    data = read_bytes(path)
    text = decode(data, path)
    env_path = env_beside(path, text)
    env_data = read_bytes(env_path) if env_path else b""
    env_text = decode(env_data, env_path or "")
    entries, env = parse_entries(text, path), parse_env(env_text, env_path or "")
    readings = [read_entry(entry, target.table) for entry in entries or ()]
    launch = replace(Launch.of(to_config(readings).flags, env.variables), preloads=env.preloads)
    config_seal, env_seal = read_seal(text), read_seal(env_text)
    set_ids = (config_seal and config_seal.set_id, env_seal and env_seal.set_id)
    evaluation = files.Files(None if entries is None else readings, launch, data, env_data, set_ids)
    # A `$NAME` has its own finding, so the other rules take it for a placeholder.
    marked = replace(
        Launch.of(map_text(mark, dict(launch.flags)), launch.env), preloads=env.preloads
    )
    findings = [*files.RULES.check(evaluation), *_check_settings(marked, target)]

    lines = {reading.key: reading.entry.line for reading in readings}
    in_env = [f for f in findings if f.key not in lines and f.key in (*env.lines, files.ENV_FILE)]
    in_config = [finding for finding in findings if finding not in in_env]
    return [
        *_located(in_config, path, text, lines),
        *_located(in_env, env_path or path, env_text, env.lines),
    ]


def _check_settings(launch: Launch, target: Target) -> Iterator[Finding]:
    scenario = Scenario(target.table)
    if target.has_hardware or target.model_config or target.workload:
        from vllm_tune.commands.gather import gather

        scenario = gather(launch, Recipe("", ()), target)
    yield from Evaluation(launch, scenario).findings
    if gap := scenario.model_gap:
        message = f"the fit is unverified: {gap.cause}"
        yield Finding("fit-unverified", "note", "model", message, gap.next_step)


def check_launcher(path: str, target: Target) -> list[Finding]:
    text = read_text(path)
    start = re.search(r"(?m)^[^#\n]*?\bvllm serve", text)
    evaluation = command.Command(text, line=text.count("\n", 0, start.start()) + 1 if start else 1)
    findings = []
    with contextlib.suppress(TuneError):  # few scripts hold exactly one plain command
        if not path.lower().endswith((".yml", ".yaml")) and not read_seal(text):
            server = read_command(text, path).servers[0]
            evaluation = evaluation._replace(argv=server.argv)
            own = parse_argv(server.argv, target.table)
            configured = _named_config(path, own, target)
            evaluation = evaluation._replace(configured_model=configured.text("model"))
            for decision in own.decisions.values():
                message = f"--{decision.key}: {decision.reason}"
                findings.append(
                    Finding("invalid-value", "error", decision.key, message, "Correct the flag.")
                )
            merged = Launch.of({**configured.flags, **own.flags}, server.env)
            found = _check_settings(merged, target)
            findings += (f for f in found if f.key not in configured.flags or f.key in own.flags)
    findings += command.RULES.check(evaluation)
    return list(_located(findings, path, text, {}, evaluation.line))


def _named_config(script: str, command: Launch, target: Target) -> Launch:
    path = beside(script, command.text("config"))
    entries = parse_entries(read_text(path), path) if os.path.isfile(path) else None
    return to_config([read_entry(entry, target.table) for entry in entries or ()])


def _located(
    findings: Iterable[Finding], path: str, text: str, lines: dict[str, int], default_line: int = 1
) -> Iterator[Finding]:
    """Give each finding its place, and drop those that a comment silences."""
    for finding in findings:
        line = finding.line or lines.get(finding.key or "", default_line)
        if not is_silenced(finding.code, line, text):
            yield finding._replace(path=path, line=line)


def is_silenced(code: str, line: int, text: str) -> bool:
    """By a comment on that line or alone on the line above, or anywhere with `ignore-file`."""
    for match in SILENCE.finditer(text):
        own_line = text.count("\n", 0, match.start()) + 1
        is_alone = not text[text.rfind("\n", 0, match.start()) + 1 : match.start()].strip()
        is_near = match[1] or line == own_line + is_alone
        if is_near and code in re.split(r"[, ]+", match[2].lower()):
            return True
    return False
