"""A model page's opt-in features, minimum release and variants, applied to a rendering."""

from collections.abc import Sequence

from vllm_tune.catalogue.command import marked
from vllm_tune.catalogue.recipe import Document, Recipe
from vllm_tune.errors import CannotRunError, TuneError


def with_page(
    recipe: Recipe, page: Document, rendering: Document, features: Sequence[str]
) -> Recipe:
    variants = page.section("variants")
    variant = variants.section(rendering.text("variant") or "default")
    extra = [word for name in features for word in _feature_words(name, page, rendering, variant)]
    minimums = (part.text("min_vllm_version") for part in (page.section("model"), variant))
    memory = variant.values.get("vram_minimum_gb")
    others = map(variants.section, variants.values)
    return recipe._replace(
        servers=tuple(s._replace(argv=s.argv + marked(extra)) for s in recipe.servers),
        min_versions=(*recipe.min_versions, *minimums),
        min_memory_gb=memory if isinstance(memory, int | float) else 0,
        variants={v.text("model_id"): v.text("precision") for v in others if v.text("model_id")},
    )


def feature_names(page: Document) -> list[str]:
    """Each feature, and `feature:mode` for each way to run it."""
    features = page.section("features")
    names = []
    for name in features.values:
        names += [
            name,
            *(f"{name}:{mode}" for mode in features.section(name).section("modes").values),
        ]
    return list(map(str, names))


def _feature_words(
    wanted: str, page: Document, rendering: Document, variant: Document
) -> list[str]:
    known = {name.lower().replace("-", "_"): name for name in feature_names(page)}
    if not (chosen := known.get(wanted.lower().replace("-", "_"))):
        listed = f"It has: {', '.join(known.values())}." if known else "This source lists none."
        raise TuneError(f"--feature {wanted} is not a feature of {page.name}", listed)
    name, _, mode = chosen.partition(":")
    feature = page.section("features").section(name)
    hardware = _hardware_keys(rendering)
    modes = feature.section("modes")
    preferred = [variant.section("default_modes").text(name), feature.text("default_mode")]
    names = [mode] if mode else [m for m in (*preferred, *modes.values) if m in modes.values]
    options = [modes.section(m) for m in names] or [feature]
    usable = [option for option in options if _suits(option, rendering, hardware)]
    if not usable or not _suits(feature, rendering, hardware):
        raise CannotRunError(
            f"the recipe does not support {chosen} with this hardware, strategy and variant",
            f"Leave out --feature {wanted}, or see `vllm-tune recipes show`.",
            "unsupported-feature",
        )
    overrides = usable[0].section("hardware_overrides")
    specific = next((overrides.section(key) for key in hardware if key in overrides.values), None)
    return (specific or usable[0]).words("args")


def _hardware_keys(rendering: Document) -> list[str]:
    """The names under which a page may mention this hardware, most specific first."""
    profile = rendering.section("hardware_profile")
    return [rendering.text("hardware"), profile.text("generation"), profile.text("brand").lower()]


def _suits(option: Document, rendering: Document, hardware: list[str]) -> bool:
    strategy = rendering.text("serving_strategy") or rendering.text("strategy")
    return (
        all(option.section("hardware").text(key) != "unsupported" for key in hardware)
        and strategy in (option.words("strategies") or [strategy])
        and rendering.text("variant") in (option.words("variants") or [rendering.text("variant")])
    )
