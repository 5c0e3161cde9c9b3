"""The record of a sweep's trials: a header line, then one JSON line for each."""

import dataclasses
import fcntl
import json
import os
from pathlib import Path
from typing import Any

from vllm_tune.documents.text import check_format_version
from vllm_tune.errors import TuneError
from vllm_tune.measure.sweep.load import Measurement
from vllm_tune.measure.sweep.trial import Step, Trial

FORMAT_VERSION = 1
START_AFRESH = "Move it away to start afresh, or choose another folder with -o."


class Journal:
    """Use it as a context manager: it holds a lock, so that two sweeps cannot interleave."""

    def __init__(self, path: Path, inputs: dict[str, Any]) -> None:
        self.path = path
        self.inputs = json.loads(json.dumps(inputs, default=str))
        self.trials: list[Trial] = []

    def __enter__(self) -> "Journal":
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.file = self.path.open("a+b", buffering=0)
        try:
            self._load()
        except BaseException:
            self.file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def _load(self) -> None:
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TuneError(f"another sweep is using {self.path}", "Wait for it to end.") from None
        # A crash or a full disk can leave half a line, which is dropped.
        whole, newline, _ = self.path.read_bytes().rpartition(b"\n")
        try:
            header, *records = [
                json.loads(line) for line in whole.splitlines() if line.strip()
            ] or [{}]
            check_format_version(header, FORMAT_VERSION, self.path)
            self.trials = [_trial(record) for record in records]
            stored = header["inputs"] if records else self.inputs
        except (ValueError, TypeError, KeyError, AttributeError):
            raise TuneError(f"{self.path} is not a sweep journal", START_AFRESH) from None
        if differing := [key for key in self.inputs if stored.get(key) != self.inputs[key]]:
            raise TuneError(
                f"{self.path} is for other inputs: the {', '.join(differing)} changed", START_AFRESH
            )
        self.file.truncate(len(whole + newline) if records else 0)
        if not records:
            self._append({"format_version": FORMAT_VERSION, "inputs": self.inputs})

    def record(self, trial: Trial) -> None:
        self._append(dataclasses.asdict(trial))
        self.trials.append(trial)

    def _append(self, record: dict[str, Any]) -> None:
        line = json.dumps(record).encode() + b"\n"
        while line:
            line = line[self.file.write(line) :]
        os.fsync(self.file.fileno())


def _trial(record: dict[str, Any]) -> Trial:
    runs = tuple(Measurement(**run) for run in record["runs"])
    return Trial(**{**record, "step": Step(**record["step"]), "runs": runs})
