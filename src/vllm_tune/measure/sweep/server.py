"""Start a real `vllm serve` on loopback and wait until it answers."""

import contextlib
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import requests

from vllm_tune.errors import TuneError
from vllm_tune.measure.sweep.process import guarded

POLL_SECONDS = 0.2


class TrialError(TuneError):
    """A server or its load failed. That costs one trial, not the sweep."""


@dataclass(frozen=True)
class Server:
    url: str
    log: Path

    def get(self, path: str) -> str | None:
        """A page of the server, or None while it does not answer."""
        with requests.Session() as session, contextlib.suppress(requests.RequestException):
            session.trust_env = False  # a proxy cannot reach our loopback
            response = session.get(self.url + path, timeout=5)
            return response.text if response.ok else None
        return None


def free_port(wanted: int | None = None) -> int:
    """Another server on the wanted port would be measured in place of ours."""
    try:
        with socket.create_server(("127.0.0.1", wanted or 0)) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        raise TuneError(f"cannot use port {wanted}: {error.strerror}", "Choose another.") from None


@contextlib.contextmanager
def serving(vllm: str, folder: Path, timeout_s: float, port: int | None = None) -> Iterator[Server]:
    """Serve the `config.yml` and `env.sh` in `folder`, and log to `server.log` there."""
    port = free_port(port)
    server = Server(f"http://127.0.0.1:{port}", folder / "server.log")
    launch = str(folder.absolute() / "config.yml")
    command = [vllm, "serve", "--config", launch, "--host", "127.0.0.1", "--port", str(port)]
    deadline = time.monotonic() + timeout_s
    with guarded(command, server.log, folder / "env.sh") as process:
        while server.get("/health") is None:
            if process.poll() is not None:
                raise TrialError(f"the server exited with status {process.returncode}")
            if time.monotonic() > deadline:
                raise TrialError(f"the server did not answer within {timeout_s:.0f} s")
            time.sleep(POLL_SECONDS)
        yield server
