"""Look at a config as it is, with no policy applied: for `explain`, `doctor` and `sweep`."""

from vllm_tune.plan.gather import OnUnknown, gather
from vllm_tune.plan.request import Changes, Target
from vllm_tune.plan.translate import translate
from vllm_tune.recipes.recipe import Recipe, Server
from vllm_tune.rules.finding import Subject


def inspect(
    recipe: Recipe,
    target: Target,
    changes: Changes,
    on_unknown: OnUnknown,
    server: Server | None = None,
) -> Subject:
    config = translate(server or recipe.servers[0], changes, target.table, as_vllm_reads=True)
    return Subject(
        config, target.table, gather(config, recipe, target, on_unknown), recipe.variants
    )
