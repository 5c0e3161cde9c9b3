"""Evaluations made without the command line, and hardware that reaches its figures exactly."""

import shlex

from support import llama

from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speed.constants import Constants
from vllm_tune.engine.speed.device import Device
from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.hardware.gpu_speeds import Link
from vllm_tune.hardware.host import Host
from vllm_tune.models.reader import ModelFiles, read_shape
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.settings.argv import parse_argv
from vllm_tune.settings.flags import load_table
from vllm_tune.settings.launch import Launch
from vllm_tune.workload import Workload

# Every share, speed and slowdown is 1, and nothing takes a fixed time.
IDEAL = dict.fromkeys(Constants._fields, 1) | {
    name: 0 for name in Constants._fields if name.endswith(("_us", "_ms", "_ns", "_passes"))
}
IDEAL |= dict.fromkeys(("front_end_cores", "lockstep"), 0)
# Every step takes 10 ms, whatever it holds.
CLOCKWORK = IDEAL | {"step_us": 10_000, "bandwidth_share": 1e9, "matmul_share": 1e9}
CLOCKWORK |= {"link_latency_slowdown": 0, "link_transfer_slowdown": 0, "request_ms": 1e-9}
BYTES_PER_S, FLOPS, OWN_FLOPS, HALF_FLOPS, FP8_FLOPS = 2e12, 4e14, 3e14, 5e14, 9e14


def evaluation(words="", on="h100", model=None, env=None, release="0.36.0", **load):
    """`on` is a host, or GPUs as --gpu names them."""
    table = load_table(release)
    flags = parse_argv(shlex.split(words), table).flags
    host = on if isinstance(on, Host) else None
    gpus = host.accelerators if host else parse_gpu_option(on)
    scenario = Scenario(
        release=table,
        platform=gpus[0].platform if gpus else "cpu",
        host=host,
        gpus=gpus,
        model=read_shape(ModelFiles(model or llama())),
        workload=Workload(**load),
        has_target=True,
    )
    return Evaluation(
        Launch.of({"model": "m", "max-model-len": 8192, **flags}, env or {}), scenario
    )


def ideal_device(link=Link(0, 1e99), **constants):  # noqa: B008
    return Device(
        groups=("gpu",),
        constants=Constants(**IDEAL | constants),
        bytes_per_s=BYTES_PER_S,
        flops=FLOPS,
        own_kernel_flops=OWN_FLOPS,
        half_flops=HALF_FLOPS,
        narrow_flops={"fp8": FP8_FLOPS},
        link=link,
        expert_link=link,
        spare_cores=None,
        unvalidated=(),
    )
