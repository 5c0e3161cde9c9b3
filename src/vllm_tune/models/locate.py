"""Find a model's files in a folder, the Hugging Face cache or the Hub. Never its weights."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from vllm_tune.documents import cache
from vllm_tune.documents.text import read_json
from vllm_tune.errors import CannotEstimateError, TuneError
from vllm_tune.models.reader import ModelFiles

SMALL_FILES = ("config.json", "hf_quant_config.json", "modules.json", "generation_config.json")
HUB_TIMEOUT_S = 10
USE_A_LOCAL_COPY = "pass --model-config with a folder that holds its config.json"


def from_folder(path: str | Path) -> ModelFiles:
    config = Path(path) if os.path.isfile(path) else Path(path, "config.json")
    folder = config.parent
    values = read_json(config)
    sidecar, index = folder / "hf_quant_config.json", folder / "model.safetensors.index.json"
    if index.exists():  # true even while the shards are still downloading
        metadata = read_json(index).get("metadata")
        size = metadata.get("total_size") if isinstance(metadata, dict) else None
    else:
        files = (file for file in folder.iterdir() if file.is_file())
        size = _checkpoint_bytes({file.name: file.stat().st_size for file in files})
    return ModelFiles(
        values,
        read_json(sidecar) if sidecar.exists() else None,
        size if isinstance(size, int) else None,
        (folder / "modules.json").exists(),
        _uses_top_p(folder / "generation_config.json"),
    )


def _uses_top_p(file: Path) -> bool | None:
    try:
        return read_json(file).get("top_p") not in (None, 1)
    except TuneError:  # vLLM starts without this file
        return None


def _checkpoint_bytes(sizes: Mapping[str, int]) -> int | None:
    """The size of one whole copy of the weights; a repository may hold several."""
    for stem in (
        r"model[^/]*\.safetensors",
        r"consolidated[^/]*\.safetensors",
        r"pytorch_model.*\.bin",
    ):
        names = [name for name in sizes if re.fullmatch(stem, name)]
        shards = re.search(r"-of-(\d+)", names[0]) if names else None
        if names and len(names) >= int(shards[1] if shards else 1):
            return sum(sizes[name] for name in names)
    return None


def cached_snapshot(model: str, revision: str | None) -> Path | None:
    """The model's folder in the Hugging Face cache, found without the library's slow import."""
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", model) or ".." in (revision or ""):
        return None
    home = os.getenv("HF_HOME") or Path(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    hub = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    repository = Path(hub).expanduser() / f"models--{model.replace('/', '--')}"
    reference = repository / "refs" / (revision or "main")
    commit = reference.read_text().strip() if os.path.isfile(reference) else revision or "main"
    snapshot = repository / "snapshots" / commit
    return snapshot if os.path.exists(snapshot / "config.json") else None


def from_name(model: str, revision: str | None, online: bool) -> ModelFiles:
    if os.path.isdir(model):
        return from_folder(model)
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise CannotEstimateError("it is not on this machine", f"To size it, {USE_A_LOCAL_COPY}.")
    online = online and os.getenv("HF_HUB_OFFLINE", "").lower() not in ("1", "true", "yes", "on")
    snapshot = cached_snapshot(model, revision)
    files = _from_snapshot(snapshot) if snapshot else None
    if files and (files.checkpoint_bytes is not None or not online):
        return files
    if not online:
        raise CannotEstimateError(
            "its config.json is not in the Hugging Face cache", f"To size it, {USE_A_LOCAL_COPY}."
        )
    try:
        return _from_snapshot(_download(model, revision))
    except TuneError:
        if files:
            return files
        raise


def _from_snapshot(snapshot: Path) -> ModelFiles:
    files = from_folder(snapshot)
    # The Hub's figure comes first, so that a plan stays the same once the weights arrive.
    listed = cache.recall("checkpoint", snapshot.name, int)
    return files if listed is None else files._replace(checkpoint_bytes=listed or 0)


def _download(model: str, revision: str | None) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        info = hub.model_info(model, revision=revision, files_metadata=True, timeout=HUB_TIMEOUT_S)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        names = [name for name in SMALL_FILES if name in sizes or name == "config.json"]
        config, *_ = [hub.hf_hub_download(model, name, revision=revision) for name in names]
    except errors.GatedRepoError:
        raise CannotEstimateError(
            "it is gated on the Hugging Face Hub",
            f"Accept its licence there and set HF_TOKEN, or {USE_A_LOCAL_COPY}.",
        ) from None
    except Exception as error:  # the library's HTTP client, and so its errors, vary by release
        status = getattr(getattr(error, "response", None), "status_code", None)
        reason = f"answered {status}" if status else f"could not be asked ({type(error).__name__})"
        raise CannotEstimateError(
            f"the Hugging Face Hub {reason}",
            "Check the name, set HF_TOKEN if the model is gated or private, or "
            f"{USE_A_LOCAL_COPY}.",
        ) from None
    snapshot = Path(config).parent
    cache.remember("checkpoint", snapshot.name, _checkpoint_bytes(sizes) or 0)
    return snapshot
