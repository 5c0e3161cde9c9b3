"""Measure how fast this host's cores read memory, which is what paces decoding on a CPU."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from vllm_tune.errors import TuneError
from vllm_tune.hardware.host import Host
from vllm_tune.units import GIB, MIB, gib

# Together the buffers must dwarf any cache, and leave most of the memory alone.
LEAST_CORE_BYTES, LEAST_BYTES, MEMORY_SHARE = 64 * MIB, GIB, 0.25
ROUNDS, ROUND_S = 5, 0.4


def memory_read_gb_s(host: Host) -> float:
    """With a thread on each allowed core. The best round counts, since neighbours only slow it."""
    import numpy as np

    if host.is_throttled:
        raise TuneError(
            "a CPU quota would throttle the measurement", "Calibrate outside the container."
        )
    cores = sorted(host.allowed_cores)
    each = max(LEAST_CORE_BYTES, LEAST_BYTES // len(cores))
    room = MEMORY_SHARE * min(host.available_bytes, host.memory_limit_bytes or host.available_bytes)
    if each * len(cores) > room:
        raise TuneError(
            f"calibrating needs {gib(each * len(cores) / MEMORY_SHARE)} of available memory",
            "Free some, or leave out --calibrate.",
        )
    together = threading.Barrier(len(cores))

    def read_on(core: int) -> list[float]:
        with contextlib.suppress(AttributeError, OSError):  # only Linux can pin a thread
            os.sched_setaffinity(0, {core})
        # Written from the pinned thread, so that the pages come from its own node.
        buffer, rates = np.ones(each // 8, np.uint64), []
        for _ in range(ROUNDS):
            together.wait(timeout=60)
            start, passes = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < ROUND_S:
                buffer.max()  # vectorised, and outside the interpreter's lock
                passes += 1
            rates.append(passes * each / elapsed)
        return rates

    with ThreadPoolExecutor(len(cores)) as pool:
        rounds = zip(*pool.map(read_on, cores), strict=True)
    return round(max(map(sum, rounds)) / 1e9, 1)
