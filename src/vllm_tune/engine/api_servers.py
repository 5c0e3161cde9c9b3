"""How many API server processes vLLM starts, and when there must be only one."""

from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import Layout

API_SERVER_COUNT = "api-server-count"
RUST_FRONT_END = "VLLM_USE_RUST_FRONTEND"
RUNTIME_ADAPTERS = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
# Each process would keep only the responses that it gave.
RESPONSE_STORE = "VLLM_ENABLE_RESPONSES_API_STORE"
FAULT_TOLERANCE = "enable-fault-tolerance"


def is_balanced_externally(launch: Launch) -> bool:
    return launch.switch("data-parallel-external-lb") or "data-parallel-rank" in launch.flags


def api_servers(launch: Launch) -> int:
    if launch.switch("headless"):
        return 0
    if ignores_the_count(launch):
        return 1
    default = Layout.of(launch).dp
    if is_balanced_externally(launch):
        default = 1
    elif launch.switch("data-parallel-hybrid-lb") or "data-parallel-start-rank" in launch.flags:
        default = launch.number("data-parallel-size-local", 1)
    return launch.number(API_SERVER_COUNT, default)


def ignores_the_count(launch: Launch) -> bool:
    return (
        launch.switch("grpc") or launch.switch("enable-elastic-ep") or launch.is_on(RUST_FRONT_END)
    )


def refusing_several(launch: Launch) -> str | None:
    """The setting with which vLLM refuses more than one."""
    if launch.switch(FAULT_TOLERANCE):
        return FAULT_TOLERANCE
    return RUNTIME_ADAPTERS if launch.is_on(RUNTIME_ADAPTERS) else None


def needing_one(launch: Launch) -> str | None:
    """The setting that works only with one."""
    return RESPONSE_STORE if launch.is_on(RESPONSE_STORE) else refusing_several(launch)
