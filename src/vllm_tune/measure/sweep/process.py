"""Run a vLLM command so that nothing it starts can outlive us."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

# The watcher blocks on a pipe that only we hold. However we die, even by SIGKILL,
# the pipe closes and the watcher kills the whole process group.
LAUNCHER = """
exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -s KILL 0) &
exec 3<&-
. "$1" || exit
shift
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME={loopback}
export OPENAI_API_KEY="${{VLLM_API_KEY-}}"
exec "$@"
""".format(loopback="lo" if psutil.LINUX else "lo0")
GRACE_SECONDS = 10


@contextlib.contextmanager
def guarded(
    command: Sequence[str], log: Path, env_file: Path = Path(os.devnull)
) -> Iterator["subprocess.Popen[bytes]"]:
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["sh", "-c", LAUNCHER, "sh", env_file.absolute(), *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    with process:
        try:
            yield process
        finally:
            _stop(process)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    descendants: list[psutil.Process] = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.terminate()  # lets vLLM free its shared memory
            process.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:  # some may have left the group
        with contextlib.suppress(psutil.Error):
            descendant.kill()
