"""A cache of slow answers. Losing it, or being unable to write it, costs only time."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any


def _path(kind: str, key: str) -> Path:
    import platformdirs

    digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()
    return platformdirs.user_cache_path("vllm-tune") / f"{kind}-1" / f"{digest}.json"


def recall(kind: str, key: str, expected: type = dict) -> Any:
    """A damaged copy counts as none."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        value = json.loads(_path(kind, key).read_bytes())
        return value if isinstance(value, expected) else None
    return None


def remember(kind: str, key: str, value: object) -> None:
    path = _path(kind, key)
    draft = path.with_suffix(f".{os.getpid()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_text(json.dumps(value))
        draft.replace(path)
