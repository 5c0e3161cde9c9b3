"""What a conversion decided: each process, with its settings and their evaluation."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.deploy.notices import notices
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch


class Process(NamedTuple):
    server: Server
    # The settings as the source gave them, and as they will be written.
    given: Launch
    evaluation: Evaluation

    @property
    def launch(self) -> Launch:
        return self.evaluation.launch


class Plan(NamedTuple):
    recipe: Recipe
    table: FlagTable
    processes: tuple[Process, ...]
    variables: Mapping[str, str]
    findings: tuple[Finding, ...]
    # What came up while planning.
    remarks: tuple[str, ...]

    @property
    def notes(self) -> list[str]:
        per_process = (n for p in self.processes for n in notices(p.launch, self.recipe.is_remote))
        return list(dict.fromkeys((*self.remarks, *per_process)))

    @property
    def is_single(self) -> bool:
        recipe = self.recipe
        return len(self.processes) == 1 and not (recipe.stores or recipe.router)

    @property
    def digest(self) -> str:
        """Identifies the recipe's settings, without its secrets."""
        settings = [(process.given.flags, process.given.env) for process in self.processes]
        return f"{zlib.crc32(ascii(settings).encode()):08x}"
