"""What a conversion changed, and what the result is predicted to hold."""

import shlex
from typing import Any

from vllm_tune.cli import console
from vllm_tune.cli.deployments import Deployment
from vllm_tune.deploy.plan import Plan, Process
from vllm_tune.settings.launch import Origin, show


def as_json(deployment: Deployment) -> dict[str, Any]:
    plan = deployment.plan
    return {
        "recipe": plan.recipe.label,
        "vllm_version": plan.table.label,
        "files": list(map(str, deployment.files)),
        "processes": list(map(_process_json, plan.processes)),
        "findings": [finding._asdict() for finding in plan.findings],
        "notes": plan.notes,
    }


def _process_json(process: Process) -> dict[str, Any]:
    found = process.evaluation.estimate
    return {
        "name": process.server.name,
        "config": process.launch.flags,
        "env": process.launch.env,
        "changes": [
            {"key": d.key, "value": d.value, "origin": d.origin.label, "reason": d.reason}
            for d in process.launch.decisions.values()
        ],
        "predicted": found
        and {"kv_cache_tokens": found.kv_cache_tokens, "max_concurrency": found.max_concurrency},
    }


def print_notes(plan: Plan, prefix: str = "") -> None:
    for text in plan.notes:
        console.note(prefix + text)
    for finding in plan.findings:
        text = f"{prefix}{finding.message}. {finding.fix} [{finding.code}]"
        console.labelled(finding.severity, "yellow", text)
    length = plan.processes[0].launch.decisions.get("max-model-len")
    if length and length.origin is Origin.POLICY:
        text = f"max-model-len is {length.value:,}, {length.reason}. vLLM refuses longer requests."
        console.labelled("warning", "yellow", prefix + text)


def print_summary(deployment: Deployment, was_written: bool) -> None:
    plan = deployment.plan
    print(console.paint(console.plain(f"{plan.recipe.label}, for vLLM {plan.table.label}"), "bold"))
    rows = {
        (d.key, "removed" if d.value is None else _short(show(d.value)), d.reason): None
        for process in plan.processes
        for d in process.launch.decisions.values()
    }
    if rows:
        console.table(list(rows))
    if found := plan.processes[0].evaluation.estimate:
        each = " a replica" if found.effective.layout.dp > 1 else ""
        if found.cache.groups:
            console.say(
                f"Predicted: {found.kv_cache_tokens:,} KV tokens{each}, "
                f"{found.max_concurrency:.2f} requests of {found.effective.max_model_len:,} tokens."
            )
    verb = "Wrote" if was_written else "Unchanged:"
    if not plan.is_single:
        folders = dict.fromkeys(
            name.split("/")[0] + ("/" if "/" in name else "") for name in deployment.paths
        )
        console.say(f"{verb} {', '.join(folders)} in {deployment.folder}")
        console.say(f"Next: see {deployment.paths['README.md']} for what runs where.")
        return
    console.say(f"{verb} {', '.join(map(str, deployment.files))}")
    paths = {name: shlex.quote(str(path)) for name, path in deployment.paths.items()}
    start = f"source {paths['env.sh']} && vllm serve --config {paths['config.yml']}"
    console.say(f"Next: {'sh ' + paths['serve.sh'] if 'serve.sh' in paths else start}")


def _short(text: str, most: int = 24) -> str:
    text = console.plain(text).replace("\n", " ")
    return text if len(text) <= most else f"{text[: most - 3]}..."
