"""Save a host's facts as JSON, and read them back."""

import dataclasses
import types
import typing
from typing import Any

from vllm_tune.documents.text import check_format_version, read_json
from vllm_tune.errors import TuneError
from vllm_tune.hardware.host import Host

FORMAT_VERSION = 1


def to_document(host: Host) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **dataclasses.asdict(host)}


def read_host_file(path: str) -> Host:
    document = read_json(path)
    check_format_version(document, FORMAT_VERSION, path)
    try:
        host: Host = _build(Host, document, "")
        if not host.allowed_cpus:
            raise ValueError("allowed_cpus is empty")
    except ValueError as error:
        raise TuneError(
            f"{path} is not a host file: {error}", "Make one with `vllm-tune detect -o FILE`."
        ) from None
    return host


def _build(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotated type `kind`."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _build(members[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_build(members[0], item, where) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        # A hand-written node that gives no occupancy is idle.
        value = {"available_bytes": value.get("memory_bytes", 0), **value}
        fields = dataclasses.fields(kind)
        for field in fields:
            if field.name not in value and field.default is dataclasses.MISSING:
                raise ValueError(f"it has no {field.name}")
        given = (field for field in fields if field.name in value)
        return kind(**{f.name: _build(f.type, value[f.name], f.name) for f in given})
    if kind in (int, float) and type(value) is not bool and isinstance(value, int | float):
        if 0 <= value < 1 << 63 and kind(value) == value:
            return kind(value)
    elif kind in (str, bool) and isinstance(value, kind):
        return value
    raise ValueError(f"{where} has a value of the wrong kind")
