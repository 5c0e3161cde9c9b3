"""The options that commands share."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_tune.commands.option import (
    Options,
    among,
    assignments,
    group,
    number,
    several,
    size,
    switch,
)
from vllm_tune.workload import Workload

AnyPath = str | os.PathLike[str]
API_BASE_VARIABLE = "VLLM_TUNE_API_BASE"
API_BASE_HELP = f"the catalogue, or a mirror (default: ${API_BASE_VARIABLE}, else the public one)"
FORCE_HELP = "overwrite files that were edited, or are not ours"
PROCESS_HELP = "which one, if the recipe has several"
MOST_TOKENS, MOST_USERS, MOST_REQUESTS, MOST_MS = 10_000_000, 1_000_000, 10**9, 10**9

recipe, target, load = map(group, ("recipe", "target", "workload"))
changes, tuning, files, writing = map(group, ("changes", "tuning", "output", "writing"))
tokens, milliseconds = number(int, MOST_TOKENS), number(float, MOST_MS)

# fmt: off


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TargetOptions(Options):
    """Where a launch runs, and under what load."""

    detect_hardware: bool = target("", "plan for this host", switch, False)
    host_file: AnyPath | None = target("FILE", "plan for a host saved by `detect -o`", is_path=True)
    gpu: str | None = target("NAME[:COUNT]", "plan for named GPUs, such as h100:4")
    cpu: str | None = target("NAME[:CORES]", "plan for a named processor's server, or a slice")
    memory: str | None = target("SIZE", "with --cpu, the memory, such as 128Gi", size)
    model_config: AnyPath | None = target("DIR", "read the model's config.json here", is_path=True)
    vllm_version: str | None = target(
        "V", "default: the installed one, else the newest known; `installed` asks it for its flags")

    input_tokens: int | None = load("N", "mean prompt length", tokens)
    output_tokens: int | None = load("N", "mean answer length", tokens)
    concurrency: int | None = load(
        "N", "users, each sending when its last reply ends", number(int, MOST_USERS))
    ttft_sla_ms: float | None = load("MS", "p99 time to the first token", milliseconds)
    tpot_sla_ms: float | None = load("MS", "p99 time per output token", milliseconds)
    itl_sla_ms: float | None = load("MS", "p99 gap between tokens", milliseconds)
    target_qps: float | None = load(
        "RATE", "requests a second, arriving at random", number(float, MOST_USERS))
    requests: int | None = load(
        "N", "a finite run, as `vllm bench serve` makes it", number(int, MOST_REQUESTS))
    length_spread: float | None = load(
        "F", "lengths are uniform within this share of their means", number(float, 1, -1e-9))
    shared_prefix_tokens: int | None = load(
        "N", "tokens that every prompt shares", number(int, MOST_TOKENS, -1))
    acceptance_rate: float | None = load(
        "F", "the share of drafted tokens that are accepted", number(float, 1, -1e-9))
    workload: AnyPath | None = load(
        "FILE", "these options from a file, such as `doctor --workload-out` writes", is_path=True)

    def stated_workload(self) -> Workload:
        return Workload(**{field: getattr(self, field) for field in Workload._fields})


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SourceOptions(TargetOptions):
    """Which launch, and the user's changes to it."""

    source: AnyPath | None = recipe(
        "SOURCE", "a model (Hub id, Hub URL or folder), a recipe (file, URL or bundled name), "
        "or a file (or -) that launches vLLM", is_positional=True)
    model: str | None = recipe("ID", "find this model's recipe in the catalogue")
    hardware: str | None = recipe("ID", "such as h100 or xeon6 (default: from the target)")
    strategy: str | None = recipe("NAME", "such as multi_node_tp (default: the recommended one)")
    feature: Sequence[str] = recipe(
        "NAME", "turn on an opt-in feature, such as spec_decoding", several, ())
    api_base: AnyPath | None = recipe("URL_OR_DIR", API_BASE_HELP, is_path=True)
    no_recipe: bool = recipe("", "start from the bare model", switch, False)
    launch: int | None = recipe("N", "which launch, if the file has several", number(int, 10_000))

    set: Mapping[str, Any] = changes(
        "KEY=VALUE", "set a vLLM flag, or a flag.nested_key", assignments)
    unset: Sequence[str] = changes("KEY", "remove a flag, a nested key or a variable", several, ())
    env: Mapping[str, Any] = changes("NAME=VALUE", "set an environment variable", assignments)
    var: Mapping[str, Any] = changes("NAME=VALUE", "fill the source's $NAME", assignments)
    max_model_len: int | str | None = changes("N", "the same as --set max-model-len=N")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DeploymentOptions(SourceOptions):
    """Everything that decides a deployment's files. A manifest's entries take these."""

    auto_fit_parallelism: bool = tuning(
        "", "refit TP, PP and DP", switch, True, aliases=("--auto-fit-xpu-parallelism",))
    tune_scheduler: bool = tuning("", "size the batch and the token budget", switch, True)
    allow_lossy: bool = tuning("", "use changes that can alter the model's output", switch, False)

    output: AnyPath = files(
        "DIR", "the folder to write to (default: here)", default=".", aliases=("-o",), is_path=True)
    config_out: AnyPath | None = files("FILE", "where config.yml goes, within that folder")
    env_out: AnyPath | None = files("FILE", "where env.sh goes, within that folder")
    emit: Sequence[str] = files(
        "KIND", "also write kubernetes, compose or systemd files",
        among("kubernetes", "compose", "systemd"), ())
    name: str | None = files("NAME", "the deployment's name (default: from the model)")
    image: str | None = files("IMAGE", "the container image (default: the recipe's or release's)")
    replicas: int = files("N", "copies that share the load", number(int, 10_000), 1)
