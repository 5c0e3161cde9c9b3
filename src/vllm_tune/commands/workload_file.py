"""A workload file: the workload options, as `doctor` writes them and `--workload` reads them."""

from collections.abc import Mapping
from typing import Any

from vllm_tune.commands.options import TargetOptions
from vllm_tune.documents import yaml_text
from vllm_tune.documents.text import as_mapping, check_format_version, read_text
from vllm_tune.errors import TuneError, UsageError
from vllm_tune.workload import Workload

FORMAT_VERSION = 1
HEADING = "# vllm-tune workload. Give it to a command as --workload; other options override it.\n"
# What the figures rest on. It is for people, and no plan depends on it.
OBSERVED = "observed"


def render_workload(workload: Workload, observed: Mapping[str, Any]) -> str:
    stated = {name: value for name, value in workload._asdict().items() if value is not None}
    return HEADING + yaml_text.dump(
        {"format_version": FORMAT_VERSION, **stated, OBSERVED: observed}
    )


def read_workload(path: str) -> Workload:
    document = as_mapping(yaml_text.load(read_text(path), path), path)
    values = {str(key).lower().replace("-", "_"): value for key, value in document.items()}
    check_format_version(values, FORMAT_VERSION, path)
    values = {
        key: value for key, value in values.items() if key not in ("format_version", OBSERVED)
    }
    if unknown := sorted(values.keys() - Workload._fields):
        known = ", ".join(Workload._fields)
        raise TuneError(f"{path} has an unknown key, {unknown[0]}", f"Use {known}.")
    try:
        workload = TargetOptions(**values).stated_workload()
    except UsageError as error:
        raise TuneError(f"{path}: {error.cause.lstrip('-')}", "Correct the file.") from None
    if not workload:
        raise TuneError(f"{path} states no workload", "Write one with `doctor --workload-out`.")
    return workload
