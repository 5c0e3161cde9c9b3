"""Pick the lines that matter out of a vLLM log of any size, in constant memory."""

import io
import json
import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from vllm_tune.errors import TuneError

CHUNK_CHARACTERS = 1 << 21
LONGEST_LINE = 4096
# What ends a start is near the end of its log, so its many rare forms are sought only there.
TAIL_CHARACTERS = 1 << 22
# Only the latest few of each kind are kept: they describe the last starts.
KEPT = 16
STANDARD_INPUT = 0
TRACEBACK, LONGEST_TRACEBACK = "Traceback (most recent call last)", 1 << 13
FRAME = re.compile(r'File [\\"]+([^"\\\n]+)[\\"]+, line \d+, in ([\w<>]+)')
COLOURS = re.compile(r"(?:\x1b|\\u001b|#033)\[[0-9;]*[A-Za-z]")
SCALAR_ARGUMENT = re.compile(r"'(\w+)': ([1-9]\d{0,15}|[01]\.\d+|True|False)[,}]")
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
    "extended_cache_gib": ("Extended KV cache to ", rf"blocks \({GIB}\)"),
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
    "exception": ("Error: ", r"(?<![\w.])([\w.]{0,80}Error: .*)"),
    # pydantic puts the cause on a line of its own, under a ValidationError.
    "invalid": ("Value error, ", r"Value error, (.*?)(?: \[type=.*)?$"),
    "usage_error": (": error: ", r"(?:vllm|api_server)[\w. ]*: error: (.*)"),
    "engine_failed": ("EngineCore failed to start", ""),
    "stopping": ("[shutdown] ", r"(\[shutdown\] .*(?:shutdown triggered|trigger received).*)"),
    "died": (" died", r"(\S+ died(?: unexpectedly|, exit code).*)"),
}
LAST_WORDS = {
    "encoder_profile": ("Encoder cache will be initialized", ""),
    "platform": ("Automatically detected platform", ""),
    "no_platform": ("No platform detected", r"(No platform detected.*)"),
    # These show that the tail of a log is vLLM's.
    "frame": ("/vllm/", r"File \S+/vllm/"),
    "process": (" pid=", r"\((?:APIServer|EngineCore|Worker|VllmWorker)"),
    "traceback": (TRACEBACK, f"({re.escape(TRACEBACK)})"),
    "request": ('"POST /v1/', r'HTTP/1.1\\?" 200'),
    "nccl": ("vLLM is using nccl", ""),
    "nccl_warning": ("NCCL WARN ", r"(NCCL WARN .*)"),
    "bare_exception": ("Error", r"(?<!raise )(?<![\w.])([\w.]{1,80}Error):?$"),
    "other_exception": ("Exception: ", r"(?<![\w.])([\w.]{0,80}Exception: .*)"),
    "library_exception": (".exc", r"(?<![\w./])(\w+\.[\w.]{0,40}exc\w*\.[A-Z]\w+: .*)"),
    "hub_exception": ("huggingface_hub.", r"(huggingface_hub\.[\w.]+: .*)"),
    "resources": ("OutOfResources: ", r"(OutOfResources: .*)"),
    "nvml": ("NVMLError_", r"(NVMLError_\w+: .*)"),
    "refused": (" [type=", r"((?:Unexpected keyword|Input should|Assertion failed,) .*?) \[type="),
    # What compilers, NCCL, CUDA's kernels and the container runtime print themselves.
    "tool_error": (
        " error",
        r"((?:fatal error: |Cuda error |rocBLAS error|exec format error).*)",
    ),
    "native": ("terminate called", r"(terminate called after throwing .*)"),
    "native_message": ("what(): ", r"what\(\): +(.*)"),
    "gpu_fault": ("Memory access fault by GPU", r"(Memory access fault by GPU.*)"),
    "libnuma": ("libnuma: Warning", r"(libnuma: Warning: .*(?:out of range|invalid).*)"),
    "command": ("not found", r'(vllm"?: (?:command |executable file )?not found.*)'),
    "denied": ("vllm: Permission denied", r"(vllm: Permission denied)"),
    "bootstrap": ("An attempt has been made to", r"(An attempt has been made to start .*)"),
    "assembler": ("ptxas fatal", r"(ptxas fatal.*)"),
    "runtime": ("Error response from daemon", r"(Error response from daemon.*)"),
}
# Signals, as shells, container runtimes, Kubernetes and systemd report them.
CRASHES = {
    "Killed": r"OOM ?Killed|\bKilled(?:$|\\n|  | .*(?:vllm|VLLM|python))",
    "zsh: ": r"zsh: (?:killed|illegal hardware instruction|segmentation fault|bus error)",
    "Bus error": r"Bus error",
    "Illegal instruction": r"Illegal instruction",
    "Segmentation fault": r"Segmentation fault",
    "Segfault": r"Segfault encountered",
    "SIG": r"(?:signal|by|with) \(?SIG(?:KILL|SEGV|ILL|BUS)",
    "status=": r"status=(?:9/KILL|4/ILL|7/BUS|11/SEGV)",
    "oom-kill": r"oom-kill",
    "exited with code 13": r"exited with code 13[2579]\b",
    "Exit Code: ": r"Exit Code: +13[2579]\b",
    "xit code 13": r"[Ee]xit code 13[2579]\b",
}
STOPS = {
    "KeyboardInterrupt": r"KeyboardInterrupt(?:: .*)?$",
    "probe": r"failed (?:liveness|startup) probe|Liveness probe failed",
    # To `kubectl describe`, any container that has ended is in the state Terminated.
    "Terminated": r"(?<!State: )(?<!  )\bTerminated(?:$|  | .*(?:vllm|python))|\]\+ +Terminated",
    "CANCELLED AT": r"CANCELLED AT .*",
    "exited with code 143": r"exited with code 143",
    "Exit Code: ": r"Exit Code: +143",
    "start operation timed out": r"start operation timed out",
}
# These say only that the process is gone.
EXITS = {
    "exited with code ": r"exited with code [1-9]\d*",
    "Exit Code: ": r"Exit Code: +[1-9]\d*",
    "code=": r"code=(?:exited|dumped), status=[1-9]\S*",
    "Aborted": r"Aborted +\(core dumped\)",
}
SEARCHES = [(kind, anchor, re.compile(pattern)) for kind, (anchor, pattern) in FIGURES.items()]
TAIL_SEARCHES = [
    *((kind, anchor, re.compile(pattern)) for kind, (anchor, pattern) in LAST_WORDS.items()),
    *(
        (kind, anchor, re.compile(f"({pattern})"))
        for kind, forms in (("crashed", CRASHES), ("stopped", STOPS), ("exited", EXITS))
        for anchor, pattern in forms.items()
    ),
]
BEGINNINGS = ("arguments", "architecture", "usage_error")
EXCEPTIONS = (
    "exception",
    "bare_exception",
    "other_exception",
    "library_exception",
    "hub_exception",
)
ERRORS = (
    *EXCEPTIONS,
    *("traceback", "resources", "nvml", "invalid", "refused", "usage_error", "tool_error"),
    *("gpu_fault", "libnuma", "command", "denied", "bootstrap", "assembler", "runtime"),
    *("native", "native_message"),
)
DEATHS = ("died", "crashed")
ENDINGS = ("ready", "engine_failed", "usage_error", "stopped", "exited", *DEATHS)
# A log level stands before the message. The same words inside one, as in NCCL_DEBUG, are not one.
MILD_LEVEL = re.compile(r"(?<![\w=])(?:WARNING|DEBUG)(?![\w=])|INFO \d\d-\d\d |\wWarning: ")
# vLLM logs these as errors, and carries on.
SURVIVED = re.compile(r"(?i:retrying)|\] Failed to import|\] Error retrieving")


class Event(NamedTuple):
    position: int
    kind: str
    figures: tuple[str, ...]
    line: str
    # Of an error, the traceback above it as `file:function`, innermost first.
    frames: tuple[str, ...] = ()


class Start(NamedTuple):
    """What the log says about one attempt to start."""

    events: list[Event]

    def all(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]

    @property
    def ready(self) -> Event | None:
        """Where the server is first seen to serve. A tail shows that only by its traffic."""
        return min(self.all("ready")[-1:] or self.all("load") + self.all("request"), default=None)

    def numbers(self, kind: str, index: int = 0) -> list[float]:
        texts = (event.figures[index].replace(",", "").rstrip(".") for event in self.all(kind))
        return [float(text) for text in texts if re.fullmatch(r"-?\d{1,15}(\.\d+)?", text)]

    def argument(self, name: str) -> int | None:
        """A whole number among the flags that the server was given."""
        found = (re.search(rf"'{name}': (\d+)", event.line) for event in self.all("arguments"))
        return next((int(match[1]) for match in found if match), None)

    def flags(self) -> dict[str, int | float | bool]:
        """The numbers and switches that the server was given, by flag."""
        lines = (re.sub(r"\{[^{}]*\}(?=.*\})", "", event.line) for event in self.all("arguments"))
        pairs = (pair for line in lines for pair in SCALAR_ARGUMENT.findall(line))
        return {name.replace("_", "-"): json.loads(text.lower()) for name, text in pairs}


def read_log(path: str) -> list[Start]:
    """The last attempts to start, oldest first."""
    try:
        with open(STANDARD_INPUT if path == "-" else path, "rb", closefd=path != "-") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding, errors="replace", newline="") as text:
                events = _events(text)
    except OSError as error:
        name = "standard input" if path == "-" else path
        raise TuneError(f"cannot read {name}: {error.strerror}", "Name a log file.") from None
    starts = [Start([])]
    has_ended = False
    for event in events:
        if has_ended and event.kind in BEGINNINGS:
            starts.append(Start([]))
            has_ended = False
        starts[-1].events.append(event)
        has_ended |= event.kind in ENDINGS or (event.kind in EXCEPTIONS and is_fatal(event))
    return starts


def is_fatal(event: Event) -> bool:
    lead = event.line.partition(event.figures[0])[0]
    return not MILD_LEVEL.search(lead) and not SURVIVED.search(event.line)


def _events(text: io.TextIOWrapper) -> list[Event]:
    kept: list[list[Event]] = [[] for _ in SEARCHES]
    tail: deque[str] = deque()
    offset = tail_start = 0
    while chunk := text.read(CHUNK_CHARACTERS):
        chunk = (chunk + text.readline(LONGEST_LINE)).replace("\xa0", " ")
        for search, events in zip(SEARCHES, kept, strict=True):
            events += reversed(list(_latest(*search, chunk, offset)))
            del events[:-KEPT]
        offset += len(chunk)
        tail.append(chunk)
        while offset - tail_start - len(tail[0]) > TAIL_CHARACTERS:
            tail_start += len(tail.popleft())
    ending = "".join(tail)
    kept += (list(_latest(*search, ending, tail_start)) for search in TAIL_SEARCHES)
    return sorted(event for events in kept for event in events)


def _latest(
    kind: str, anchor: str, pattern: re.Pattern[str], chunk: str, offset: int
) -> Iterator[Event]:
    """Searching from the end bounds the work, however often a line repeats."""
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
            identity = match[0] if kind in EXCEPTIONS else end
            if identity not in seen:
                seen.add(identity)
                frames = _frames(chunk, end) if kind in ERRORS else ()
                yield Event(offset + end, kind, match.groups(), line, frames)


def _frames(chunk: str, end: int) -> tuple[str, ...]:
    above = chunk[max(end - LONGEST_TRACEBACK, 0) : end].rpartition(TRACEBACK)[2]
    return tuple(":".join(frame) for frame in reversed(FRAME.findall(above)))
