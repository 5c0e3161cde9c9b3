"""Convert, and give the command that becomes `vllm serve` on the files just written."""

import os
import shutil
from dataclasses import dataclass

from vllm_tune.commands.convert import Conversion, summarise
from vllm_tune.commands.deployments import plan_deployment, render_deployment
from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.option import switch
from vllm_tune.commands.options import FORCE_HELP, PROCESS_HELP, DeploymentOptions, recipe, writing
from vllm_tune.commands.saving import save
from vllm_tune.deploy.files import CONFIG, ENV, SERVE
from vllm_tune.deploy.notices import locate_files
from vllm_tune.errors import TuneError, UsageError

LAUNCH = '. "$1" && exec vllm serve --config "$2"'


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ServeOptions(DeploymentOptions):
    process: str | None = recipe("NAME", PROCESS_HELP)
    force: bool = writing("", FORCE_HELP, switch, False)


def prepare(options: ServeOptions, inputs: Inputs) -> tuple[Conversion, list[str]]:
    # The vLLM that will run is the one here, whatever the source's image or header says.
    plan = plan_deployment(options, inputs, inputs.target(options)._replace(is_release_open=False))
    names = [process.server.name for process in plan.processes]
    if not plan.is_single and options.process not in names:
        raise UsageError(
            "this recipe has several processes", f"Add --process {' or '.join(names)}."
        )
    folders = [str(options.output), os.path.dirname(options.source or "")]
    located = (
        process._replace(
            evaluation=process.evaluation.changed(locate_files(process.launch, folders))
        )
        for process in plan.processes
    )
    plan = plan._replace(processes=tuple(located))
    if not shutil.which("vllm"):
        raise TuneError("`vllm` is not on PATH", "Install vLLM, or activate its environment.")
    deployment = render_deployment(plan, options)
    kept = [c.path for _, c in save([deployment], options.force, removes=False) if c.new is None]
    if kept:
        note = f"Kept {', '.join(map(str, kept))}, from an earlier conversion with other options."
        deployment = deployment._replace(plan=plan._replace(remarks=(*plan.remarks, note)))
    paths = {name: str(path.absolute()) for name, path in deployment.paths.items()}
    script = paths.get(SERVE if plan.is_single else f"{options.process}/{SERVE}")
    words = [script] if script else ["-c", LAUNCH, "sh", paths[ENV], paths[CONFIG]]
    return summarise(deployment), ["sh", *words]
