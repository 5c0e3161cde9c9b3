"""What each Helm chart and operator makes of its keys. `scripts/compare-with-charts` checks it."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from vllm_tune.documents.yaml_nodes import Node
from vllm_tune.formats.launches.quantities import count

Get = Callable[[str], Node]
Flags = Iterator[tuple[str, object]]


class Chart(NamedTuple):
    """Paths start at a server. One that starts with `/` starts at the mapping that has `servers`,
    and each leading `^` goes up one step towards it."""

    project: str
    servers: str
    # A path, and the pattern that its value must match.
    only_if: tuple[str, str] = ("", ".*")
    # A switch that leaves the server out when it is false.
    switch: str = ""
    # The path of each flag's value. Of two paths for one flag, the later wins.
    flags: Mapping[str, str] = {}
    # The flags that the chart works out, which win over those.
    derived: Callable[[Get], Flags] = lambda _: iter(())
    # The path of each secret, and the variable that gets it.
    secrets: Mapping[str, str] = {}
    # Words that follow the flags, and a mapping whose keys are vLLM's own arguments.
    args: str = "args"
    keywords: str = ""
    # Variables by name, besides a container's `env`.
    variables: str = ""
    image: tuple[str, ...] = ("image",)
    # What an edit must put in a section that it adds, to keep what held without that section.
    new_sections: Mapping[str, Mapping[str, object]] = {}
    gpus: str = ""
    # What multiplies `gpus`.
    gpu_factor: Callable[[Get], int] = lambda _: 1
    cpus: str = ""
    memory: str = ""
    # Options in `args` that the front end takes itself, and the flag that each becomes, if any.
    own_options: Mapping[str, str] = {}


def _stack_flags(get: Get) -> Flags:
    has_ray = get("raySpec.enabled").word == "true"
    if has_ray:
        yield "distributed-executor-backend", "ray"
        if stages := get("vllmConfig.pipelineParallelSize").word:
            yield "pipeline-parallel-size", stages
    if not get("vllmConfig"):
        yield "enable-prefix-caching", True
    elif not (has_ray or get("vllmConfig.enablePrefixCaching")):
        yield "enable-prefix-caching", False
    if template := get("chatTemplate").word:
        yield "chat-template", template if has_ray else f"/templates/{template}"
    if get("lmcacheConfig.enabled").word == "true":
        role = get("lmcacheConfig.kvRole").word or "kv_both"
        config: dict[str, object] = {"kv_connector": "LMCacheConnectorV1", "kv_role": role}
        if get("lmcacheConfig.enablePD"):
            port = get("lmcacheConfig.nixlRole").word
            extra = {"discard_partial_chunks": False, "lmcache_rpc_port": port}
            config["kv_connector_extra_config"] = extra
        yield "kv-transfer-config", config


def _llm_d_flags(get: Get) -> Flags:
    uri, name = get("/modelArtifacts.uri").word, get("/modelArtifacts.name").word
    scheme, _, path = uri.partition("://")
    if not uri or re.fullmatch(r'"?\{\{ *\.Values\.modelArtifacts\.name *\}\}"?', path):
        yield "model", name
    elif scheme == "pvc":
        mount = get("/modelArtifacts.mountPath").word or "/model-cache"
        yield "model", posixpath.join(mount, path.partition("/")[2])
    elif scheme == "pvc+hf":
        yield "model", "/".join(path.split("/")[-2:])
    local, workers = _llm_d_replicas(get), count(get("^^parallelism.workers").word) or 1
    if not get("^^parallelism.data") and get("^^parallelism.dataLocal") and local * workers > 1:
        yield "data-parallel-size", local * workers
    if not get("^^parallelism.dataLocal") and local > 1:
        yield "data-parallel-size-local", local


def _llm_d_replicas(get: Get) -> int:
    """In one pod."""
    data, local, workers = (
        count(get(f"^^parallelism.{key}").word) for key in ("data", "dataLocal", "workers")
    )
    return local or (data or 1) // (workers or 1) or 1


def _kserve_flags(get: Get) -> Flags:
    """A model from the Hub keeps its id, so that its fit can be checked."""
    if (uri := get("storageUri") or get("/spec.model.uri")) and not uri.word.startswith("hf://"):
        yield "model", "/mnt/models"
    if name := get("/spec.model.name").word or get("/metadata.name").word:
        yield "served-model-name", name


def _ray_flags(get: Get) -> Flags:
    if get("model_loading_config.model_source"):
        yield "served-model-name", get("model_loading_config.model_id").word


_STACK_CONFIG = (
    "enableChunkedPrefill enablePrefixCaching maxModelLen dtype tensorParallelSize maxNumSeqs "
    "gpuMemoryUtilization maxLoras runner convert"
)
_KSERVE_OPTIONS = (
    "model_dir backend task disable_lower_case disable_special_tokens tensor_input_names "
    "return_token_type_ids return_offsets_mapping return_probabilities return_raw_logits "
    "disable_log_requests http_port grpc_port workers max_threads max_asyncio_workers enable_grpc "
    "enable_docs_url enable_latency_logging configure_logging log_config_file access_log_format "
    "event-loop timeout-keep-alive protocol predictor_host predictor_protocol predictor_use_ssl "
    "predictor_request_timeout_seconds predictor_request_retries enable_predictor_health_check "
    "grpc_max_send_message_length grpc_max_receive_message_length"
)
_LLM_D = {
    "/modelArtifacts.uri": "model",
    "/modelArtifacts.name": "served-model-name",
    "^^parallelism.tensor": "tensor-parallel-size",
    "^^parallelism.data": "data-parallel-size",
    "^^parallelism.dataLocal": "data-parallel-size-local",
}
_LLM_SERVICE = {
    "/spec.model.uri": "model",
    "^^^parallelism.tensor": "tensor-parallel-size",
    "^^^parallelism.data": "data-parallel-size",
    "^^^parallelism.dataLocal": "data-parallel-size-local",
    "^^^parallelism.expert": "enable-expert-parallel",
}
_RAY = {
    "model_loading_config.model_id": "model",
    "model_loading_config.model_source.bucket_uri": "model",
    "model_loading_config.model_source": "model",
}
CHARTS = (
    # vllm-project/production-stack: helm/templates/deployment-vllm-multi.yaml
    Chart(
        "production-stack",
        "servingEngineSpec.modelSpec.*",
        switch="enabled",
        flags={
            "modelURL": "model",
            "modelRevision": "revision",
            "enableLoRA": "enable-lora",
            "enableTool": "enable-auto-tool-choice",
            "toolCallParser": "tool-call-parser",
            **{
                f"vllmConfig.{key}": re.sub("[A-Z]", r"-\g<0>", key).lower()
                for key in _STACK_CONFIG.split()
            },
        },
        derived=_stack_flags,
        secrets={"hf_token": "HF_TOKEN", "^^vllmApiKey": "VLLM_API_KEY"},
        args="vllmConfig.extraArgs",
        image=("repository", "tag"),
        new_sections={"vllmConfig": {"enablePrefixCaching": True}},
        gpus="requestGPU",
        cpus="limitCPU",
        memory="limitMemory",
    ),
    # llm-d-incubation/llm-d-modelservice: charts/llm-d-modelservice/templates/_helpers.tpl
    *(
        Chart(
            "llm-d",
            f"{role}.containers.*",
            only_if=("modelCommand", "vllmServe|imageDefault"),
            switch="^^create",
            flags=_LLM_D,
            derived=_llm_d_flags,
            secrets={"/modelArtifacts.authSecretName": "HF_TOKEN"},
            gpus="^^parallelism.tensor",
            gpu_factor=lambda get: (
                0 if get("/accelerator.type").word == "cpu" else _llm_d_replicas(get)
            ),
        )
        for role in ("prefill", "decode")
    ),
    # kserve/kserve: python/huggingfaceserver/huggingfaceserver/__main__.py, config/runtimes/
    Chart(
        "InferenceService",
        "spec.predictor.model",
        only_if=("modelFormat.name", "(?i)huggingface|vllm"),
        flags={"storageUri": "model"},
        derived=_kserve_flags,
        own_options={
            **{f"--{option}": "" for option in _KSERVE_OPTIONS.split()},
            "--model_id": "--model",
            "--model_name": "--served-model-name",
            "--model_revision": "--revision",
            "--max_length": "--max-model-len",
        },
    ),
    # kserve/kserve: config/llmisvcconfig/config-llm-template.yaml
    *(
        Chart(
            "LLMInferenceService",
            f"{role}.template.containers.*",
            only_if=("/kind", "LLMInferenceService"),
            flags=_LLM_SERVICE,
            derived=_kserve_flags,
        )
        for role in ("spec", "spec.prefill")
    ),
    # ray-project/ray: LLMConfig, in python/ray/llm/_internal/serve/
    *(
        Chart(
            "ray",
            key,
            flags=_RAY,
            derived=_ray_flags,
            args="",
            keywords="engine_kwargs",
            variables="runtime_env.env_vars",
            image=(),
        )
        for key in ("llm_configs.*", "prefill_config", "decode_config")
    ),
)
