"""Look at a config as it is, with no policy applied: for `explain`, `doctor` and `sweep`."""

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.deploy.gather import gather
from vllm_tune.deploy.request import Changes, Target
from vllm_tune.deploy.translate import translate
from vllm_tune.rules.evaluation import Evaluation


def inspect(
    recipe: Recipe,
    target: Target,
    changes: Changes,
    server: Server | None = None,
) -> Evaluation:
    launch = translate(server or recipe.servers[0], changes, target.table, as_vllm_reads=True)
    return Evaluation(launch, gather(launch, recipe, target))
