"""Results as plain JSON data, whose keys are the records' fields."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any


def as_json(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name.lower() if isinstance(value, int) else value.value
    if dataclasses.is_dataclass(value):
        return {
            f.name: as_json(getattr(value, f.name)) for f in dataclasses.fields(value) if f.repr
        }
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        items = value if isinstance(value, Mapping) else value._asdict()
        return {key: as_json(item) for key, item in items.items()}
    return list(map(as_json, value)) if isinstance(value, list | tuple) else value
