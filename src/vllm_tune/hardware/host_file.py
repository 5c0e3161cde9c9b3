"""Save a host's facts as JSON, and read them back."""

import dataclasses
from typing import Any

from vllm_tune.documents.text import check_format_version, read_json
from vllm_tune.errors import TuneError
from vllm_tune.hardware.host import Host
from vllm_tune.units import parse_ids

FORMAT_VERSION = 1
# Each takes a list, or the kernel's spelling: "0-31,64-95".
ID_LISTS = ("allowed_cpus", "allowed_nodes", "efficiency_cpus", "smt_siblings", "cpus")
LARGEST_NUMBER = 1 << 63


def to_document(host: Host) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(host)}


def read_host_file(path: str) -> Host:
    import msgspec

    document = read_json(path)
    check_format_version(document, FORMAT_VERSION, path)
    try:
        host = msgspec.convert(_spelt_out(document, "the host"), Host)
        if not host.allowed_cpus:
            raise ValueError("allowed_cpus is empty")
    except (ValueError, msgspec.ValidationError) as error:
        raise TuneError(
            f"{path} is not a host file: {error}", "Make one with `vllm-tune detect -o FILE`."
        ) from None
    return host


def _spelt_out(value: Any, key: str) -> Any:
    """Expand the shorthand of a hand-written file."""
    if isinstance(value, dict):
        # A host or node that gives no occupancy is idle.
        idle = {"available_bytes": value.get("memory_bytes", 0)}
        return {name: _spelt_out(item, name) for name, item in (idle | value).items()}
    if isinstance(value, list):
        return [_spelt_out(item, key) for item in value]
    if isinstance(value, str) and key in ID_LISTS:
        try:
            return parse_ids(value)
        except ValueError:
            raise ValueError(f'{key} is not a list of ids like "0-31,64"') from None
    if isinstance(value, int | float) and not isinstance(value, bool):
        if not 0 <= value < LARGEST_NUMBER:
            raise ValueError(f"{key} is out of range")
        return int(value) if value == int(value) else float(value)
    return value
