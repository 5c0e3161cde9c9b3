"""Browse the recipe catalogue, or copy models from it into a folder that works as --api-base.

examples:
  vllm-tune recipes search llama 70b
  vllm-tune recipes show Qwen/Qwen3-32B
  vllm-tune recipes mirror Qwen/Qwen3-32B -o catalogue"""

import argparse
from pathlib import Path
from typing import Any

from vllm_tune.catalogue import bundled
from vllm_tune.catalogue.client import Catalogue
from vllm_tune.catalogue.features import feature_names
from vllm_tune.catalogue.recipe import Document
from vllm_tune.cli import console, options
from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.options import API_BASE_HELP
from vllm_tune.errors import TuneError, UnreachableError
from vllm_tune.formats.writer import locked, write_all


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    examples = (parser.epilog or "").splitlines()[1:]
    summaries = {
        _search: "list the models and bundled recipes that match",
        _show: "show a model's hardware, strategies, variants and features",
        _mirror: "copy models into a folder",
    }
    search, show, mirror = parsers = [
        actions.add_parser(action.__name__[1:], help=summary, epilog=f"example:{example}")
        for (action, summary), example in zip(summaries.items(), examples, strict=True)
    ]
    search.add_argument("words", nargs="*", metavar="WORD")
    show.add_argument("model", metavar="MODEL", help="a model id, or a bundled recipe's name")
    show.add_argument("--hardware", metavar="ID", help="list the strategies of this hardware")
    mirror.add_argument("models", nargs="+", metavar="MODEL")
    mirror.add_argument("-o", "--output", metavar="DIR", required=True, help="the mirror's folder")
    for action, own_parser in zip(summaries, parsers, strict=True):
        own_parser.add_argument("--api-base", metavar="URL_OR_DIR", help=API_BASE_HELP)
        options.add_format(own_parser)
        own_parser.set_defaults(action=action)


def run(args: argparse.Namespace) -> int:
    catalogue = Inputs().catalogue(args.api_base)
    args.action(args, catalogue)
    for text in catalogue.notes:
        console.note(text)
    return 0


def _search(args: argparse.Namespace, catalogue: Catalogue) -> None:
    starters = {name: bundled.document(name).text("hf_id") for name in bundled.paths()}
    starters = {
        n: m
        for n, m in starters.items()
        if all(w.lower() in f"{n} {m}".lower() for w in args.words)
    }
    try:
        models = {
            m: catalogue.models[m].text("title") for m in catalogue.search(" ".join(args.words))
        }
    except UnreachableError as error:
        if not starters:
            raise
        console.note(f"{error.cause}; listing the bundled recipes only.")
        models = {}
    if args.format == "json":
        console.print_json(
            {
                "models": [{"id": model, "title": title} for model, title in models.items()],
                "bundled": [{"name": name, "model": model} for name, model in starters.items()],
            }
        )
    elif models or starters:
        console.table([*models.items(), *((n, f"bundled: {m}") for n, m in starters.items())], "")
    else:
        raise TuneError(f"no recipe matches {' '.join(args.words)}", "Try fewer words.")


def _show(args: argparse.Namespace, catalogue: Catalogue) -> None:
    if args.model.lower() in bundled.paths():
        page = rendering = bundled.document(args.model.lower())
        hardware = [page.text("hardware")]
    else:
        page = catalogue.page(catalogue.find_model(args.model, console.choose))
        rendering = page.section("recommended_command")
        hardware = list(rendering.section("by_hardware").values)
        if args.hardware:
            rendering = catalogue.rendering(page, [args.hardware], console.choose)
    facts = _describe(page, rendering, hardware)
    if args.format == "json":
        console.print_json(facts)
        return
    rows = []
    for key, value in facts.items():
        lines = [f"{k}: {v}" for k, v in value.items()] if isinstance(value, dict) else [value]
        for index, line in enumerate(filter(None, lines)):
            text = ", ".join(line) if isinstance(line, list) else line
            rows.append(("" if index else key.replace("_", " ").capitalize(), text))
    console.table(rows, indent="")


def _describe(page: Document, rendering: Document, hardware: list[str]) -> dict[str, Any]:
    model, variants, features = (
        page.text("hf_id"),
        page.section("variants"),
        page.section("features"),
    )
    descriptions = {n: features.section(n.partition(":")[0]) for n in feature_names(page)}
    for name in descriptions:
        if mode := name.partition(":")[2]:
            descriptions[name] = descriptions[name].section("modes").section(mode)
    return {
        "model": model,
        "description": page.section("meta").text("description"),
        "min_vllm_version": page.section("model").text("min_vllm_version"),
        "hardware": hardware,
        "strategies": [
            *filter(None, [rendering.text("strategy")]),
            *rendering.section("alternatives").values,
        ],
        "variants": {
            name: variants.section(name).text("model_id") or model for name in variants.values
        },
        "features": {
            name: " ".join(f.text("description").split()) for name, f in descriptions.items()
        },
    }


def _mirror(args: argparse.Namespace, catalogue: Catalogue) -> None:
    from vllm_tune.catalogue.mirror import mirror_files

    folder = Path(args.output)
    models = list(
        dict.fromkeys(catalogue.find_model(model, console.choose) for model in args.models)
    )
    with locked([folder / "models.json"]), console.progress("Mirroring") as update:
        files = mirror_files(catalogue, models, folder, update)
        write_all(files)
    if args.format == "json":
        console.print_json({"models": models, "files": len(files), "api_base": str(folder)})
    else:
        console.say(
            f"Mirrored {len(models)} model(s) in {len(files)} files. Use --api-base {folder}"
        )
