"""Counts and sizes as schedulers write them. One that we cannot read is None, which is unknown."""

import re


def count(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,6}", text) else None


def cpus(text: str) -> float | None:
    """Cores, Kubernetes' thousandths or systemd's per cent."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([m%]?)", text)
    return float(match[1]) / {"": 1, "m": 1000, "%": 100}[match[2]] if match else None


def memory_bytes(text: str, base: int = 1024) -> int | None:
    """`base` is what a bare `G` counts in: 1000 in Kubernetes. `Gi` always counts in 1024."""
    if not (match := re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?)([kmgt]?)(i?)b?", text.lower())):
        return None
    power = "_kmgt".index(match[2] or "_")
    return int(float(match[1]) * (1024 if match[3] else base) ** power) or None
