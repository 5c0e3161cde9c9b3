"""Pick the lines that matter out of a vLLM log of any size, in constant memory."""

import io
import json
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from vllm_tune.errors import TuneError

CHUNK_CHARACTERS = 1 << 21
LONGEST_LINE = 4096
# Only the latest few of each kind are kept: they describe the last starts.
KEPT = 16
COLOURS = re.compile(r"(?:\x1b|\\u001b|#033)\[[0-9;]*[A-Za-z]")
GIB = r"(-?[\d.]+) ?GiB"

# For each kind of line: text that finds it quickly, and a pattern for its figures.
FIGURES = {
    "version": ("Initializing a V", r"LLM engine \(v([\w.+]+)\)"),
    "arguments": ("non-default args: ", r"non-default args: (.*)"),
    "architecture": ("Resolved architecture: ", r"architecture: (\w+)"),
    "max_model_len": ("Using max model len ", r"model len (\d+)"),
    "max_num_batched_tokens": ("Chunked prefill is enabled", r"batched_tokens=(\d+)"),
    "weights_gib": ("Model loading took ", r"took ([\d.]+) ?Gi?B"),
    "kv_cache_gib": ("Available KV cache memory: ", f"memory: {GIB}"),
    "cpu_kv_cache_gib": (") GiB for KV cache on node", r"set \(([\d.]+)/"),
    "kv_cache_tokens": (" KV cache size: ", r"size: ([\d,]+) tokens"),
    "concurrency": ("Maximum concurrency for ", r"for ([\d,]+) tokens per request: ([\d.]+)x"),
    "ready": ("Application startup complete", ""),
    "load": (
        "Avg prompt throughput: ",
        r"Running: (\d+) reqs, Waiting: (\d+) reqs.*?KV cache usage: ([\d.]+)%",
    ),
    "numa_denied": ("numa_migrate_pages failed", ""),
    "policy_denied": ("_mempolicy: Operation not permitted", ""),
    "exception": ("Error: ", r"(?<![\w.])([\w.]{1,80}Error: .*)"),
    # pydantic puts the cause on a line of its own, under a ValidationError.
    "invalid": ("Value error, ", r"Value error, (.*?)(?: \[type=.*)?$"),
    "usage_error": (": error: ", r"(?:vllm|api_server)[\w. ]*: error: (.*)"),
    "engine_failed": ("EngineCore failed to start", ""),
    "stopping": ("[shutdown] ", r"shutdown triggered|trigger received"),
    "died": (" died unexpectedly", r"(\S+ died unexpectedly.*)"),
    "killed": (
        "Killed",
        r"(OOMKilled|\bKilled(?:$| +(?:vllm|python| process \d+ \((?:vllm|VLLM))))",
    ),
    "bus_error": ("Bus error", r"(Bus error)"),
}
PATTERNS = {kind: (anchor, re.compile(pattern)) for kind, (anchor, pattern) in FIGURES.items()}
BEGINNINGS = ("arguments", "architecture", "usage_error")
DEATHS = ("died", "killed", "bus_error")
ENDINGS = ("ready", "engine_failed", "usage_error", *DEATHS)


class Event(NamedTuple):
    position: int
    kind: str
    figures: tuple[str, ...]
    line: str


class Start(NamedTuple):
    """What the log says about one attempt to start."""

    events: list[Event]

    def all(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]

    def numbers(self, kind: str, index: int = 0) -> list[float]:
        texts = (event.figures[index].replace(",", "").rstrip(".") for event in self.all(kind))
        return [float(text) for text in texts if re.fullmatch(r"-?\d{1,15}(\.\d+)?", text)]

    def argument(self, name: str) -> int | None:
        """A whole number among the flags that the server was given."""
        found = (re.search(rf"'{name}': (\d+)", event.line) for event in self.all("arguments"))
        return next((int(match[1]) for match in found if match), None)


def read_log(path: str) -> list[Start]:
    """The last attempts to start, oldest first."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding, errors="replace", newline="") as text:
                events = _events(text)
    except OSError as error:
        raise TuneError(f"cannot read {path}: {error.strerror}", "Check the path.") from None
    starts = [Start([])]
    has_ended = False
    for event in events:
        if has_ended and event.kind in BEGINNINGS:
            starts.append(Start([]))
            has_ended = False
        starts[-1].events.append(event)
        has_ended |= event.kind in ENDINGS or (event.kind == "exception" and is_fatal(event))
    return starts


def is_fatal(exception: Event) -> bool:
    return "WARNING" not in exception.line and "DEBUG" not in exception.line


def _events(text: io.TextIOWrapper) -> list[Event]:
    kept: dict[str, list[Event]] = {kind: [] for kind in PATTERNS}
    offset = 0
    while chunk := text.read(CHUNK_CHARACTERS):
        chunk = (chunk + text.readline(LONGEST_LINE)).replace("\xa0", " ")
        for kind, events in kept.items():
            events += reversed(list(_latest(kind, chunk, offset)))
            del events[:-KEPT]
        offset += len(chunk)
    return sorted(event for events in kept.values() for event in events)


def _latest(kind: str, chunk: str, offset: int) -> Iterator[Event]:
    """Searching from the end bounds the work, however often a line repeats."""
    anchor, pattern = PATTERNS[kind]
    end = len(chunk)
    seen: set[object] = set()
    # Ranks repeat the same exception, and must not crowd out the one that came first.
    for _ in range(KEPT * 8):
        if len(seen) == KEPT or (end := chunk.rfind(anchor, 0, end)) < 0:
            return
        before = chunk[max(end - 300, 0) : end].rpartition("\n")[2].rpartition("\r")[2]
        after = chunk[end : end + LONGEST_LINE].partition("\n")[0].rstrip()
        line = COLOURS.sub("", before + after)
        if match := pattern.search(line):
            identity = match[0] if kind == "exception" else end
            if identity not in seen:
                seen.add(identity)
                yield Event(offset + end, kind, match.groups(), line)
