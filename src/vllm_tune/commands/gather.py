"""Gather the facts that policies and rules decide on."""

import contextlib
import functools
import json
from dataclasses import replace

from vllm_tune.catalogue import bundled
from vllm_tune.catalogue.recipe import Recipe
from vllm_tune.commands.inputs import Target
from vllm_tune.engine.scenario import GPU_PLATFORMS, Scenario
from vllm_tune.engine.speculation import speculation_of
from vllm_tune.errors import CannotEstimateError, CannotRunError
from vllm_tune.hardware.accelerators import accelerator_of, platform_of
from vllm_tune.hardware.host import Accelerator
from vllm_tune.models import locate
from vllm_tune.models.fields import Fields
from vllm_tune.models.quantization import read_quantization
from vllm_tune.models.reader import ModelFiles, read_shape
from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.launch import Launch, Origin
from vllm_tune.settings.placeholders import unmark

# Of a checkpoint, or of the catalogue's minimum memory, at least this much is loaded.
LOADED_SHARE = 0.75
USUAL_SCHEMES = {
    "fp8": {"quant_method": "fp8"},
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


def gather(launch: Launch, recipe: Recipe, target: Target) -> Scenario:
    platform, gpus = _hardware(recipe, target)
    model = draft = gap = None
    if target.has_hardware or target.model_config:
        try:
            model = _model(launch, recipe, target)
            if model.unknown_layout:
                raise CannotEstimateError(model.unknown_layout)
        except CannotEstimateError as error:
            name = unmark(launch.text("model", "the model"))
            gap = CannotEstimateError(f"{name}: {error.cause}", error.next_step)
        if draft_name := speculation_of(launch).model:
            with contextlib.suppress(CannotEstimateError):
                draft = _load(draft_name, None, None, "{}", target.online)
    is_the_recipes = launch.origin("model") <= Origin.OWN
    stated = int(recipe.min_memory_gb * 1e9) if is_the_recipes else 0
    return Scenario(
        release=target.table,
        platform=platform,
        host=target.host,
        gpus=gpus,
        model=model,
        draft=draft,
        workload=target.workload,
        has_target=target.has_hardware,
        least_weights_bytes=int(LOADED_SHARE * ((model and model.checkpoint_bytes) or stated)),
        variants=_variants(recipe, model) if model and is_the_recipes and not gap else {},
        model_gap=gap,
        stated_memory_bytes=stated,
        role=target.role,
    )


def _variants(recipe: Recipe, model: ModelShape) -> dict[str, ModelShape]:
    """One of each precision, shaped as that is usually stored, which spares a download for each."""
    names = {precision: name for name, precision in reversed(list(recipe.variants.items()))}
    return {
        names[precision]: _quantized(model, precision)
        for precision in USUAL_SCHEMES
        if precision in names and not model.quantization
    }


@functools.lru_cache(maxsize=256)
def _quantized(model: ModelShape, precision: str) -> ModelShape:
    scheme = read_quantization(Fields({"quantization_config": USUAL_SCHEMES[precision]}), None)
    return replace(model, quantization=scheme, checkpoint_bytes=None)


def _hardware(recipe: Recipe, target: Target) -> tuple[str | None, tuple[Accelerator, ...]]:
    meant = platform_of(recipe.hardware)
    if meant in ("tpu", "npu") or not target.has_hardware:
        labelled = accelerator_of(recipe.hardware)
        return meant, (labelled,) if labelled else ()
    gpus = target.gpus or (target.host.accelerators if target.host and meant != "cpu" else ())
    found = gpus[0].platform if gpus else "cpu"
    if meant in GPU_PLATFORMS and found != meant:
        raise CannotRunError(
            f"the recipe is for {recipe.hardware}, and the target has "
            + (gpus[0].name if gpus else "no GPU"),
            "Choose a recipe for this hardware, or name the real target with --gpu or --host-file.",
            "wrong-hardware",
        )
    return found, gpus


def _model(launch: Launch, recipe: Recipe, target: Target) -> ModelShape:
    name = launch.text("hf-config-path") or launch.text("model")
    overrides = json.dumps(launch.mapping("hf-overrides"), default=str)
    revision = launch.text("revision") or None
    is_borrowed = launch.origin("model") > Origin.OWN or "hf-config-path" in launch.flags
    if recipe.model_config and not (target.model_config or is_borrowed or revision):
        return _carried(json.dumps(recipe.model_config), recipe.checkpoint_bytes, overrides)
    return _load(name, revision, target.model_config, overrides, target.online)


@functools.lru_cache(maxsize=256)
def _carried(model_config: str, checkpoint_bytes: int | None, overrides: str) -> ModelShape:
    files = ModelFiles(json.loads(model_config), checkpoint_bytes=checkpoint_bytes)
    return read_shape(files, json.loads(overrides))


@functools.lru_cache(maxsize=256)
def _load(
    name: str, revision: str | None, folder: str | None, overrides: str, online: bool
) -> ModelShape:
    try:
        files = locate.from_folder(folder) if folder else locate.from_name(name, revision, online)
    except CannotEstimateError:
        if not (starter := bundled.for_model(name)):
            raise
        values = bundled.document(starter).values
        files = ModelFiles(values["model_config"], checkpoint_bytes=values.get("checkpoint_bytes"))
    return read_shape(files, json.loads(overrides))
