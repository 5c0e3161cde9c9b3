"""What to write for a plan. The emitters load only with `--emit`, to keep a plain run quick."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_tune.deploy.files import CONFIG, ENV, render_files
from vllm_tune.deploy.plan import Plan
from vllm_tune.errors import UsageError

if TYPE_CHECKING:
    from vllm_tune.hardware.host import Host


class Output(NamedTuple):
    emit: tuple[str, ...] = ()
    name: str | None = None
    image: str | None = None
    replicas: int = 1
    # Where the files go. The config's relative paths are looked for here first.
    folder: Path = Path()


class Rendered(NamedTuple):
    # By name within the output folder.
    texts: dict[str, str]
    # What the deployment needs that we could not supply.
    notes: tuple[str, ...] = ()


def plan_for(output: Output, host: "Host | None", build: "Callable[[Host | None], Plan]") -> Plan:
    """The plan for the host as vLLM will see it from inside the deployment."""
    if not (host and output.emit):
        return build(host)
    from vllm_tune.deploy.confinement import plan_inside

    return plan_inside(output.emit, host, build)


def render(
    plan: Plan, output: Output, heading: str, config_path: str = CONFIG, env_path: str = ENV
) -> Rendered:
    if output.replicas > 1 and output.emit and "kubernetes" not in output.emit:
        raise UsageError(
            "Compose and systemd files hold one replica",
            "Use --emit kubernetes, or list each replica in a manifest, which divides the host.",
        )
    texts = render_files(plan, heading, bool(output.emit), config_path, env_path)
    if not output.emit:
        return Rendered(texts)
    from vllm_tune.deploy.deployment import describe
    from vllm_tune.deploy.kubernetes import render_kubernetes
    from vllm_tune.deploy.paths import module_notes
    from vllm_tune.deploy.single_host import render_compose, render_systemd

    emitters = {
        "kubernetes": render_kubernetes,
        "compose": render_compose,
        "systemd": render_systemd,
    }
    deployment = describe(plan, output)
    parts = [emit(deployment) for kind, emit in emitters.items() if kind in output.emit]
    texts |= {name: f"{heading}\n{text}" for part in parts for name, text in part.texts.items()}
    notes = [note for part in parts for note in part.notes]
    notes += (note for process in plan.processes for note in module_notes(process.launch))
    return Rendered(texts, tuple(dict.fromkeys(notes)))
