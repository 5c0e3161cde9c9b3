"""Gather chosen models from a catalogue, as files that work as `--api-base`."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm_tune.catalogue.client import INDEX, Catalogue
from vllm_tune.catalogue.recipe import Document
from vllm_tune.documents.text import as_mapping, parse_json
from vllm_tune.errors import TuneError

DOWNLOADS_AT_ONCE = 8
MAX_FILES = 100_000


def mirror_files(
    catalogue: Catalogue, models: Sequence[str], folder: Path, progress: Callable[[int, int], None]
) -> dict[Path, str]:
    """The files to write under `folder`. Models that it already mirrors stay in its index."""
    files: dict[Path, str] = {}
    waiting = [catalogue.models[model].text("json") for model in models]
    seen = set(waiting)
    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        while waiting:
            batch, waiting = waiting, []
            for link, text in zip(batch, pool.map(catalogue.text, batch), strict=True):
                path = folder / catalogue.relative_path(link)
                if not path.resolve().is_relative_to(folder.resolve()) or len(seen) > MAX_FILES:
                    raise TuneError(f"{link} cannot be mirrored into {folder}", "Check --api-base.")
                files[path] = text
                linked = catalogue.links(Document(as_mapping(parse_json(text, link), link), link))
                waiting += (new := [other for other in linked if other not in seen])
                seen.update(new)
                progress(len(files), len(seen))
    index = folder / INDEX.lstrip("/")
    entries = Catalogue(str(folder)).models if os.path.exists(index) else {}
    entries |= {model: catalogue.models[model] for model in models}
    files[index] = json.dumps([entries[model].values for model in sorted(entries)], indent=2) + "\n"
    return files
