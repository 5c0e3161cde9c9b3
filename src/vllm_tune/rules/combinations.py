"""Settings that are fine alone and that vLLM refuses together, on any hardware."""

from collections.abc import Iterator

from vllm_tune.engine.api_servers import (
    API_SERVER_COUNT,
    api_servers,
    is_balanced_externally,
    refusing_several,
)
from vllm_tune.engine.speculation import SHORTHANDS, speculative_keys
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Problem, RuleSet
from vllm_tune.settings.launch import Change
from vllm_tune.settings.placeholders import is_deferred
from vllm_tune.settings.ranks import BIND, DP, Layout, bound_cpus, local_ranks, uses_ray

RULES: RuleSet[Evaluation] = RuleSet("Combinations")
# The first setting may not exceed the second.
CEILINGS = (
    ("max-num-seqs", "max-num-batched-tokens"),
    ("max-num-active-seqs", "max-num-seqs"),
    ("long-prefill-token-threshold", "max-model-len"),
    ("data-parallel-size-local", "data-parallel-size"),
)


@RULES.rule("error")
def limit_exceeds_limit(evaluation: Evaluation) -> Iterator[Problem]:
    """One limit is above another that must bound it, such as `max-num-seqs` above
    `max-num-batched-tokens`."""
    launch = evaluation.launch
    for key, ceiling in CEILINGS:
        if launch.number(key) > launch.number(ceiling) > 0:
            message = f"{key} ({launch.number(key)}) exceeds {ceiling} ({launch.number(ceiling)})"
            yield Problem(key, message, f"Lower {key}, or raise {ceiling}.")


@RULES.rule("error")
def budget_below_context(evaluation: Evaluation) -> Iterator[Problem]:
    """Without chunked prefill a whole prompt must fit in one step, so
    `max-num-batched-tokens` must reach `max-model-len`."""
    launch = evaluation.launch
    tokens, length = launch.number("max-num-batched-tokens"), launch.number("max-model-len")
    is_chunked = launch.switch("enable-chunked-prefill", True)
    if evaluation.estimate:
        effective = evaluation.estimate.effective
        tokens, length = effective.max_num_batched_tokens, effective.max_model_len
        is_chunked = effective.chunked_prefill
    if 0 < tokens < length and not is_chunked:
        message = f"chunked prefill is off, and {tokens} batched tokens cannot hold {length}"
        yield Problem("max-num-batched-tokens", message, f"Raise it to {length}, or unset it.")


@RULES.rule("error")
def conflicting_flags(evaluation: Evaluation) -> Iterator[Problem]:
    """Two flags exclude each other: API servers on a headless node, two load-balancing
    modes, or an option given both alone and inside its JSON config."""
    launch = evaluation.launch
    if launch.switch("headless") and launch.number(API_SERVER_COUNT):
        yield Problem(API_SERVER_COUNT, "a headless node runs no API server", "Unset it.")
    if is_balanced_externally(launch) and launch.switch("data-parallel-hybrid-lb"):
        message = "data-parallel load balancing is both hybrid and external"
        yield Problem("data-parallel-hybrid-lb", message, "Keep one mode.")
    if "attention-backend" in launch.flags and launch.mapping("attention-config").get("backend"):
        message = "the attention backend is also set in attention-config"
        yield Problem("attention-backend", message, "Keep one of them.")
    for flag, key in SHORTHANDS.items():
        if flag in launch.flags and key in launch.mapping("speculative-config"):
            yield Problem(flag, f"{key} is also set in speculative-config", "Keep one of them.")


@RULES.rule("error")
def one_api_server(evaluation: Evaluation) -> Iterator[Problem]:
    """Adapters that are loaded at run time, and fault tolerance, need a single API server. With
    data parallelism, vLLM starts one for each replica unless it is told otherwise."""
    launch = evaluation.launch
    if (setting := refusing_several(launch)) and (count := api_servers(launch)) > 1:
        change = Change.of({API_SERVER_COUNT: 1}, f"{setting} needs a single API server")
        yield Problem(setting, f"{change.reason}, and there are {count}", "", change=change)


@RULES.rule("error")
def unsupported_replicas(evaluation: Evaluation) -> Iterator[Problem]:
    """Only a mixture of experts can be balanced externally across data-parallel ranks, and only a
    single rank can share media tensors through `torch_shm`."""
    launch, model = evaluation.launch, evaluation.scenario.model
    layout = Layout.of(launch)
    if model and not model.experts and layout.dp > 1 and is_balanced_externally(launch):
        message = "a model with no experts cannot be balanced externally"
        yield Problem(DP, message, "Start independent servers, with no data-parallel flags.")
    has_media = not model or model.encoders
    if has_media and launch.text("mm-tensor-ipc") == "torch_shm" and layout.ranks > 1:
        yield Problem("mm-tensor-ipc", f"torch_shm does not work with {layout}", "Unset it.")


@RULES.rule("error")
def missing_companion(evaluation: Evaluation) -> Iterator[Problem]:
    """A flag needs another that is absent, such as `enable-auto-tool-choice` without
    `tool-call-parser`."""
    launch = evaluation.launch
    if launch.switch("enable-auto-tool-choice") and "tool-call-parser" not in launch.flags:
        message = "enable-auto-tool-choice needs tool-call-parser"
        yield Problem("enable-auto-tool-choice", message, "Set the parser for this model.")
    speculation = speculative_keys(launch)
    tokens = speculation.get("num_speculative_tokens")
    if (tokens is None and speculation.get("method") == "ngram") or tokens == 0:
        message = "speculative decoding needs num_speculative_tokens of at least 1"
        yield Problem("speculative-config", message, "Add it; 3 is a common choice.")


@RULES.rule("error")
def nodes_mismatch(evaluation: Evaluation) -> Iterator[Problem]:
    """The ranks do not divide among `nnodes`, or `node-rank` is not one of the nodes."""
    launch = evaluation.launch
    nodes = launch.number("nnodes", 1)
    ranks = Layout.of(launch).ranks * launch.number("prefill-context-parallel-size", 1)
    if any(
        is_deferred(value) for key, value in launch.flags.items() if key.endswith(("size", "nodes"))
    ):
        return
    if ranks % nodes:
        message = f"{ranks} ranks do not divide among {nodes} nodes"
        yield Problem("nnodes", message, "Change nnodes or the parallel sizes.")
    if launch.number("node-rank") >= nodes > 1:
        message = f"node-rank {launch.number('node-rank')} is not among {nodes} nodes"
        yield Problem("node-rank", message, f"Use 0 to {nodes - 1}.")


@RULES.rule("error")
def devices_hidden(evaluation: Evaluation) -> Iterator[Problem]:
    """`CUDA_VISIBLE_DEVICES` shows fewer GPUs than there are local ranks."""
    launch = evaluation.launch
    listed = launch.env.get("CUDA_VISIBLE_DEVICES", "")
    visible, needed = listed.count(",") + 1, local_ranks(launch)
    if listed and not is_deferred(listed) and visible < needed and not uses_ray(launch):
        message = f"{Layout.of(launch)} needs {needed} GPUs, and CUDA_VISIBLE_DEVICES has {visible}"
        fix = "Lower the parallel sizes with --set, or give it a whole machine: "
        yield Problem("CUDA_VISIBLE_DEVICES", message, f"{fix}--unset CUDA_VISIBLE_DEVICES")


@RULES.rule("error")
def binding_mismatch(evaluation: Evaluation) -> Iterator[Problem]:
    """A manual `VLLM_CPU_OMP_THREADS_BIND` needs one `|`-separated CPU list for each
    local rank."""
    launch = evaluation.launch
    binding = launch.env.get(BIND, "auto")
    if binding in ("auto", "nobind") or is_deferred(binding):
        return
    try:
        groups = sum(map(bool, bound_cpus(launch) or ()))
    except ValueError:
        yield Problem(BIND, f"{binding!r} is not a CPU list", "Use auto, or lists like 0-31|32-63.")
        return
    if groups != (local := local_ranks(launch)):
        message = f"the binding has {groups} CPU lists for {local} local ranks"
        # vLLM ignores spare lists, and their cores stay idle.
        yield Problem(
            BIND,
            message,
            "Give one list a rank, or use auto.",
            "warning" if groups > local else None,
        )


@RULES.rule("error")
def two_openmp_runtimes(evaluation: Evaluation) -> Iterator[Problem]:
    """`LD_PRELOAD` names both Intel's OpenMP and GNU's, which the CPU back end refuses."""
    preload = evaluation.launch.env.get("LD_PRELOAD", "")
    if "libgomp" in preload and ("libiomp" in preload or "libomp" in preload):
        yield Problem("LD_PRELOAD", "it preloads both libiomp and libgomp", "Keep only libiomp5.")
