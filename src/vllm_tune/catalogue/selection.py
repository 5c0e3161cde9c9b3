"""Find the recipe that the user means: by source, or by model and hardware."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm_tune.catalogue import bundled
from vllm_tune.catalogue.client import Catalogue, Choose, is_url, match_id, recommended_command
from vllm_tune.catalogue.features import with_page
from vllm_tune.catalogue.recipe import Document, Recipe, Server
from vllm_tune.catalogue.rendering import read_rendering
from vllm_tune.catalogue.sources import read_source, without_features
from vllm_tune.errors import TuneError, UnreachableError, UsageError

HUB_URL = (
    r"(?i)(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)(?!datasets/|spaces/)"
    r"([\w.-]+(?:/[\w.-]+)?)(?:/(?:tree|blob)/([\w.-]+)(?:/config\.json|/README\.md)?)?/?(?:[?#].*)?"
)
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
FILE_SUFFIX = r"(?i)\.(ya?ml|json|sh|bash|txt|md|service|slurm|sbatch)$"
SINGLE_NODE = "single_node"
# What tells the servers of a multi-node recipe where the others are.
NODE_FLAGS = r"--(nnodes|node-rank|master-addr|master-port)$"
Read = Callable[[str, Sequence[str], Callable[[str], None]], Recipe]


class Selection(NamedTuple):
    source: str | None = None
    model: str | None = None
    hardware: str | None = None
    # The catalogue's ids for the target, best first, and how many accelerators it has.
    nearest_hardware: Sequence[str] = ()
    devices: int = 0
    strategy: str | None = None
    features: Sequence[str] = ()
    no_recipe: bool = False
    has_model_config: bool = False

    @property
    def hardware_ids(self) -> Sequence[str]:
        return (self.hardware,) if self.hardware else self.nearest_hardware


def resolve(selection: Selection, catalogue: Catalogue, choose: Choose, read: Read) -> Recipe:
    source = selection.source
    if source is None:
        return _for_model(selection.model, selection, catalogue, choose)
    if selection.model:
        raise UsageError(
            "--model does not go with a SOURCE",
            "To serve another model with this source, use --set model=NAME.",
        )
    if folder := _model_folder(source):
        note = f"{folder} has no recipe, so it starts from vLLM's defaults and its config.json."
        return _bare(folder, selection, note)
    if not os.path.isfile(source) and (url := re.fullmatch(HUB_URL, source)):
        recipe = _for_model(url[1], selection, catalogue, choose)
        pinned = (f"--revision={url[2]}",) if url[2] not in (None, "main") else ()
        return recipe._replace(
            servers=tuple(s._replace(argv=s.argv + pinned) for s in recipe.servers)
        )
    if not (source == "-" or is_url(source) or os.path.exists(source) or _is_bundled(source)):
        if HUB_ID.fullmatch(source) and not re.search(FILE_SUFFIX, source):
            return _for_model(source, selection, catalogue, choose)
        raise _no_such_source(source, catalogue)
    if selection.strategy or selection.no_recipe:
        raise UsageError("--strategy and --no-recipe go with a model", "Name one as the SOURCE.")
    return read(source, selection.features, catalogue.notes.append)


def _is_bundled(name: str) -> bool:
    return name.lower() in bundled.paths()


def _model_folder(source: str) -> str | None:
    if os.path.isdir(source) and not os.path.isfile(os.path.join(source, "config.json")):
        raise TuneError(
            f"{source} is a folder with no config.json",
            "Name a model's folder, or the file in it that launches vLLM.",
        )
    return source if os.path.isdir(source) else None


def _no_such_source(source: str, catalogue: Catalogue) -> TuneError:
    import difflib

    near = difflib.get_close_matches(source.lower(), bundled.paths(), 3, 0.7)
    if re.fullmatch(r"[\w. -]+", source) and not re.search(FILE_SUFFIX, source):
        with contextlib.suppress(TuneError):
            near += catalogue.search(source)[:5]
    return TuneError(
        f"{source} is not a file, a URL, a model or a bundled recipe",
        f"Did you mean {' or '.join(near)}?"
        if near
        else f"A model is named ORG/NAME. Bundled recipes: {', '.join(bundled.paths())}.",
    )


def _bare(model: str, selection: Selection, *notes: str) -> Recipe:
    recipe = Recipe("no recipe", (Server(argv=(f"--model={model}",)),), notes=notes)
    return without_features(recipe, selection.features)


def _for_model(
    model: str | None, selection: Selection, catalogue: Catalogue, choose: Choose
) -> Recipe:
    if selection.no_recipe:
        if not model:
            raise UsageError("--no-recipe needs a model", "Name one as the SOURCE.")
        return _bare(model, selection)
    try:
        if model and not match_id(model, catalogue.models) and _exists(model, selection):
            note = f"The catalogue has no recipe for {model}, so it starts from its config.json."
            return _bare(model, selection, note)
        return _from_catalogue(catalogue.find_model(model, choose), selection, catalogue, choose)
    except UnreachableError as error:
        return _offline(model or "", selection, error)


def _exists(model: str, selection: Selection) -> bool:
    """Whether its config.json can be had, which tells a model with no recipe from a typo."""
    from vllm_tune.models.locate import from_name  # only this path needs the models' readers

    if selection.strategy or selection.features or not HUB_ID.fullmatch(model):
        return False
    with contextlib.suppress(TuneError):
        return selection.has_model_config or bool(from_name(model, None, online=True))
    return False


def _offline(model: str, selection: Selection, error: UnreachableError) -> Recipe:
    ids = selection.hardware_ids
    name = bundled.for_model(model, ids) if ids or selection.source else None
    if name and (selection.strategy or "single_node_tp").lower() == "single_node_tp":
        recipe = read_source(name, selection.features, print)
        return recipe._replace(notes=(f"{error.cause}; using the bundled recipe {name}.",))
    if selection.source and _exists(model, selection):
        return _bare(model, selection, f"{error.cause}; starting from {model}'s config.json.")
    raise UnreachableError(
        f"{error.cause}, and no cached or bundled recipe matches",
        "Use a mirror with --api-base, or start from the bare model with --no-recipe.",
    )


def _from_catalogue(
    model: str, selection: Selection, catalogue: Catalogue, choose: Choose
) -> Recipe:
    page = catalogue.page(model)
    recommended = recommended_command(page)
    links = recommended.section("by_hardware")
    if not (hardware := _hardware(list(links.values), recommended, selection, choose)):
        note = (
            f"{model} has no recipe for this kind of hardware, so it starts from its config.json."
        )
        return _bare(model, selection, note)
    rendering = catalogue.document(links.text(hardware))
    alternatives = rendering.section("alternatives")
    strategy = _strategy(rendering, selection, choose)
    if strategy in alternatives.values and strategy != rendering.text("strategy"):
        # An alternative leaves out the hardware's profile, which features need.
        profile = {"hardware_profile": rendering.values.get("hardware_profile")}
        other = catalogue.document(alternatives.text(strategy))
        rendering = Document({**profile, **other.values}, other.name)
    choices = {"model": model, **{key: rendering.text(key) for key in ("hardware", "strategy")}}
    label = "{model} on {hardware}, {strategy}".format_map(choices)
    recipe = with_page(read_rendering(rendering, label), page, rendering, selection.features)
    if not selection.strategy and _exceeds_target(rendering, selection):
        return _on_one_node(recipe)._replace(choices={"model": model}, is_remote=True)
    return recipe._replace(choices=choices, is_remote=True)


def _hardware(
    offered: list[str], recommended: Document, selection: Selection, choose: Choose
) -> str | None:
    """The id whose recipe to use; None if the target is of a kind that has none."""
    if found := next(filter(None, (match_id(i, offered) for i in selection.hardware_ids)), None):
        return found
    if selection.nearest_hardware and not selection.hardware:
        from vllm_tune.hardware.accelerators import platform_of  # only a target loads hardware

        platform = platform_of(selection.nearest_hardware[-1])
        return next((other for other in offered if platform_of(other) == platform), None)
    if selection.source and not selection.hardware:
        return match_id(recommended.text("hardware"), offered) or choose("hardware", offered)
    return choose("hardware", offered, selection.hardware)


def _strategy(rendering: Document, selection: Selection, choose: Choose) -> str:
    strategies = [rendering.text("strategy"), *rendering.section("alternatives").values]
    if selection.strategy or not (selection.hardware_ids or selection.source):
        wanted = selection.strategy
        return match_id(wanted or "", strategies) or choose("strategy", strategies, wanted)
    if _exceeds_target(rendering, selection):
        return next((name for name in strategies if name.startswith(SINGLE_NODE)), strategies[0])
    return strategies[0]


def _exceeds_target(rendering: Document, selection: Selection) -> bool:
    if not selection.nearest_hardware or rendering.text("deploy_type") in ("", SINGLE_NODE):
        return False
    node = rendering.section("hardware_profile").number("gpu_count") or 8
    return max(rendering.number("node_count"), 2) * node > selection.devices


def _on_one_node(recipe: Recipe) -> Recipe:
    """A multi-node recipe's first server, alone, for the search to refit."""
    head, kept, is_dropping = recipe.servers[0], [], False
    for word in head.argv:
        is_dropping = bool(re.match(NODE_FLAGS, word)) if word.startswith("-") else is_dropping
        if not is_dropping:
            kept.append(word)
    env = {name: text for name, text in head.env.items() if not name.endswith("_SOCKET_IFNAME")}
    note = "The recipe spans nodes, and the target is one; --strategy keeps the recipe's nodes."
    return recipe._replace(servers=(Server(argv=tuple(kept), env=env),), notes=(note,))
