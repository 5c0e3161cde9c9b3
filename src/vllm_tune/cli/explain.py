"""Predict the memory budget, KV capacity and real defaults that a config gets on its first start.

examples:
  vllm-tune explain config.yml --gpu h100:2
  vllm-tune explain qwen3-8b-h100 --gpu l4 --set kv-cache-dtype=fp8"""

import argparse

from vllm_tune.cli import console, options
from vllm_tune.cli.explanation import full_report, known_facts, print_report
from vllm_tune.cli.inputs import Inputs, changes
from vllm_tune.deploy.inspect import inspect
from vllm_tune.engine.defaults import SEQS, TOKENS
from vllm_tune.engine.remedies import remedies
from vllm_tune.errors import CannotEstimateError, UsageError
from vllm_tune.hardware.accelerators import accelerator_of, platform_of
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.settings.ranks import local_ranks

USAGE = "%(prog)s [SOURCE | --model ID] [options]"
NO_ESTIMATE = "Start vLLM with `max-model-len: auto`, then run `vllm-tune doctor --log`."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=options.SOURCE_HELP)
    groups = {"recipe": options.RECIPE, "target": options.TARGET, "workload": options.WORKLOAD}
    options.add_options(parser, {**groups, "what if": options.CHANGES})
    parser.add_argument("--process", metavar="NAME", help="which one, if the recipe has several")
    options.add_format(parser)


def run(args: argparse.Namespace) -> int:
    evaluation = _subject(args)
    if not (found := evaluation.estimate):
        assert evaluation.gap
        raise _refusal(evaluation.gap, evaluation)
    findings = list(evaluation.findings)
    fixes = (
        remedies(evaluation.launch, evaluation.scenario, found, evaluation.scenario.variants)
        if found.failure
        else []
    )
    report = full_report(evaluation, found, findings, fixes)
    if args.format == "json":
        console.print_json(report)
    else:
        print_report(report, evaluation, found, findings, fixes)
    return 0 if report["fits"] else 3


def _refusal(error: CannotEstimateError, evaluation: Evaluation) -> CannotEstimateError:
    """The defaults do not depend on the memory model, so they are still worth telling."""
    known = known_facts(evaluation)
    defaults = (
        f"It would run with {SEQS} {known['max_num_seqs']} and {TOKENS} "
        f"{known['max_num_batched_tokens']}."
    )
    refusal = CannotEstimateError(
        f"cannot estimate: {error.cause}",
        f"{error.next_step or NO_ESTIMATE} {defaults}",
        "cannot-estimate",
    )
    refusal.partial_result = {"fits": None, "kv_cache_tokens": None, **known}
    return refusal


def _subject(args: argparse.Namespace) -> Evaluation:
    inputs = Inputs()
    target = inputs.target(args)
    recipe = inputs.recipe(args, target)
    servers = {server.name: server for server in recipe.servers}
    if args.process and args.process not in servers:
        raise UsageError(f"there is no process {args.process}", f"Use {', '.join(servers)}.")
    server = servers.get(args.process)
    if not target.has_hardware:
        if gpu := accelerator_of(recipe.hardware):
            blind = inspect(recipe, target._replace(model_config=None), changes(args), server)
            target = target._replace(gpus=(gpu,) * local_ranks(blind.launch))
        elif platform_of(recipe.hardware) == "cpu":
            target = inputs.target(argparse.Namespace(**{**vars(args), "detect_hardware": True}))
        else:
            raise UsageError(
                "explain needs a target", "Add --gpu NAME, --detect-hardware or --host-file."
            )
    return inspect(recipe, target, changes(args), server)
