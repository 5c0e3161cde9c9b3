"""From options to the target and the recipe that they name."""

from __future__ import annotations

import dataclasses
import functools
import os
from typing import TYPE_CHECKING, NamedTuple

from vllm_tune.catalogue.client import PUBLIC_CATALOGUE, Catalogue, Choose, refuse_to_choose
from vllm_tune.catalogue.recipe import Recipe
from vllm_tune.catalogue.selection import Selection, resolve
from vllm_tune.catalogue.sources import read_source
from vllm_tune.commands.options import API_BASE_VARIABLE, SourceOptions, TargetOptions
from vllm_tune.commands.workload_file import read_workload
from vllm_tune.errors import UsageError
from vllm_tune.settings.flags import FlagTable, load_table
from vllm_tune.settings.launch import Resources
from vllm_tune.units import parse_size
from vllm_tune.workload import Workload

# Hardware is imported where an option names it, so that a plain conversion loads none of it.
if TYPE_CHECKING:
    from vllm_tune.hardware.host import Accelerator, Host


class Target(NamedTuple):
    """A scenario before its model is known."""

    table: FlagTable
    host: Host | None = None
    gpus: tuple[Accelerator, ...] = ()
    model_config: str | None = None
    workload: Workload = Workload()
    # Whether the Hub may be asked for a model's config.
    online: bool = True
    # Whether no option names the release, so that a user's file may.
    is_release_open: bool = False
    role: str = ""

    def for_release(self, stated: str | None) -> Target:
        return self._replace(table=load_table(stated)) if stated and self.is_release_open else self

    def within(self, resources: Resources) -> Target:
        """The host as a container or job with these limits has it."""
        if not self.host or not (resources.memory_bytes or resources.cpus):
            return self
        host = dataclasses.replace(
            self.host,
            memory_limit_bytes=resources.memory_bytes or self.host.memory_limit_bytes,
            memory_limit_is_nested=resources.are_nested,
            cpu_quota=resources.cpus or self.host.cpu_quota,
        )
        return self._replace(host=host)

    @property
    def has_hardware(self) -> bool:
        return bool(self.host or self.gpus)

    @property
    def is_blank(self) -> bool:
        return not (self.has_hardware or self.model_config or self.workload)

    @property
    def accelerators(self) -> tuple[Accelerator, ...]:
        return self.gpus or (self.host.accelerators if self.host else ())


class Inputs:
    """Reads each host, catalogue, source and workload once, however many deployments share it."""

    def __init__(self, choose: Choose = refuse_to_choose) -> None:
        self.choose = choose
        self.host = functools.cache(_host)
        self._catalogue = functools.cache(Catalogue)
        self._source = functools.lru_cache(maxsize=512)(read_source)
        self._saved_workload = functools.cache(read_workload)
        self._recipe = functools.lru_cache(maxsize=512)(self._resolve)

    def target(self, options: TargetOptions, online: bool = True) -> Target:
        return Target(
            table=load_table(options.vllm_version),
            host=self._host(options),
            gpus=_gpus(options.gpu) if options.gpu else (),
            model_config=_text(options.model_config),
            workload=self._workload(options),
            online=online,
            is_release_open=not options.vllm_version,
        )

    def _workload(self, options: TargetOptions) -> Workload:
        stated = options.stated_workload()
        if not options.workload:
            return stated
        saved = self._saved_workload(str(options.workload))
        if stated.concurrency or stated.target_qps:  # either one says how much load there is
            saved = saved._replace(concurrency=None, target_qps=None)
        return saved._replace(**{k: v for k, v in stated._asdict().items() if v is not None})

    def _host(self, options: TargetOptions) -> Host | None:
        named = {
            "--detect-hardware": options.detect_hardware,
            "--host-file": options.host_file,
            "--cpu": options.cpu,
        }
        if len(given := [name for name, value in named.items() if value]) > 1:
            raise UsageError(f"{given[0]} and {given[1]} name two hosts", "Give one of them.")
        if options.memory and not options.cpu:
            raise UsageError("--memory sizes the server that --cpu names", "Add --cpu NAME.")
        if options.cpu:
            from vllm_tune.hardware.processors import parse_cpu_option

            return parse_cpu_option(
                options.cpu, parse_size(options.memory) if options.memory else None
            )
        return self.host(_text(options.host_file)) if given else None

    def catalogue(self, api_base: str | None) -> Catalogue:
        return self._catalogue(api_base or os.getenv(API_BASE_VARIABLE) or PUBLIC_CATALOGUE)

    def recipe(self, options: SourceOptions, target: Target) -> Recipe:
        gpus = target.accelerators
        selection = Selection(
            source=_text(options.source),
            model=options.model,
            hardware=options.hardware,
            nearest_hardware=_hardware_ids(target) if target.has_hardware else (),
            devices=len(gpus),
            strategy=options.strategy,
            features=tuple(options.feature),
            no_recipe=options.no_recipe,
            has_model_config=bool(options.model_config),
        )
        recipe = self._recipe(selection, _text(options.api_base))
        return recipe._replace(hardware=options.hardware.lower()) if options.hardware else recipe

    def _resolve(self, selection: Selection, api_base: str | None) -> Recipe:
        catalogue = self.catalogue(api_base)
        recipe = resolve(selection, catalogue, self.choose, self._source)
        return recipe._replace(notes=(*catalogue.notes, *recipe.notes))


def _text(path: object) -> str | None:
    return None if path is None else str(path)


def _gpus(text: str) -> tuple[Accelerator, ...]:
    from vllm_tune.hardware.accelerators import parse_gpu_option

    return parse_gpu_option(text)


def _hardware_ids(target: Target) -> tuple[str, ...]:
    from vllm_tune.hardware.accelerators import hardware_ids

    return tuple(hardware_ids(target.host, target.accelerators))


def _host(host_file: str | None) -> Host:
    """The saved host, else this one. Both readers load libraries that nothing else needs."""
    if host_file:
        from vllm_tune.hardware.host_file import read_host_file

        return read_host_file(host_file)
    from vllm_tune.hardware.detect import detect_host

    return detect_host()
