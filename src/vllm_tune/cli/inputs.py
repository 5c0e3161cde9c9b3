"""From parsed options to the values that the pipeline takes."""

import argparse
import functools
from typing import Any

from vllm_tune.catalogue.client import Catalogue
from vllm_tune.catalogue.recipe import Recipe
from vllm_tune.catalogue.sources import Selection, resolve
from vllm_tune.cli import console
from vllm_tune.cli.options import WORKLOAD
from vllm_tune.deploy.request import Changes, Target
from vllm_tune.errors import UsageError
from vllm_tune.settings.flags import load_table
from vllm_tune.workload import Workload


class Inputs:
    """Reads each host, catalogue and recipe once, however many deployments share it."""

    def __init__(self) -> None:
        self._hardware = functools.cache(_hardware)
        self._catalogue = functools.cache(lambda base: Catalogue(base, console.note))
        self._recipe = functools.lru_cache(maxsize=512)(self._resolve)

    def target(self, args: argparse.Namespace, online: bool = True) -> Target:
        if args.detect_hardware and args.host_file:
            raise UsageError(
                "--detect-hardware and --host-file name two hosts", "Give one of them."
            )
        workload = Workload(**{option.dest: getattr(args, option.dest) for option in WORKLOAD})
        blank = Target(load_table(args.vllm_version), None, (), args.model_config, workload, online)
        if not (args.detect_hardware or args.host_file or args.gpu):
            return blank
        found = self._hardware(args.detect_hardware, args.host_file, args.gpu)
        return blank._replace(**found)

    def recipe(self, args: argparse.Namespace, target: Target) -> Recipe:
        hardware: tuple[str, ...] = (args.hardware,) if args.hardware else ()
        if not hardware and target.has_hardware:
            from vllm_tune.hardware.accelerators import hardware_ids

            gpus = target.gpus or (target.host.accelerators if target.host else ())
            hardware = tuple(hardware_ids(target.host, gpus))
        features = tuple(args.feature)
        selection = Selection(
            args.source, args.model, hardware, args.strategy, features, args.no_recipe
        )
        recipe = self._recipe(selection, args.api_base)
        return recipe._replace(hardware=args.hardware.lower()) if args.hardware else recipe

    def _resolve(self, selection: Selection, api_base: str) -> Recipe:
        return resolve(selection, self._catalogue(api_base), console.choose)


def _hardware(detect: bool, host_file: str | None, gpu: str | None) -> dict[str, Any]:
    from vllm_tune.hardware.accelerators import parse_gpu_option
    from vllm_tune.hardware.detect import detect_host
    from vllm_tune.hardware.host_file import read_host_file

    host = read_host_file(host_file) if host_file else detect_host() if detect else None
    return {"host": host, "gpus": parse_gpu_option(gpu) if gpu else ()}


def changes(args: argparse.Namespace) -> Changes:
    length = [("max-model-len", args.max_model_len)] if args.max_model_len is not None else []
    return Changes(
        (*args.set, *length),
        tuple(args.unset),
        dict(args.env),
        dict(args.var),
        getattr(args, "auto_fit_parallelism", True),
        getattr(args, "tune_scheduler", True),
    )
