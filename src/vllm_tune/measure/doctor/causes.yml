# Why vLLM fails to start. The first entry that matches any fatal line of the log wins, so a
# specific cause stands above the vaguer errors that follow from it.
#
#   code     that of the `check` rule, where there is one
#   signs    regular expressions, of which one must match; `change` may use their figures
#   raised_in  the same for a traceback's `file:function`. These explain an error with no known sign
#   change   the settings that mend it; null unsets a flag, and a name in capitals is a variable
#   is_last_resort  it counts only if no other error came before it
#   source   where the message is raised or explained: a file of that package, a library, or a report

# Memory

- code: context-exceeds-cache
  key: max-model-len
  signs:
    - serve at least one request with the model\S* max seq len
    - larger than the maximum number of tokens that can be stored in KV cache
  fix: Shorten the context, or give the cache more memory.
  change: {max-model-len: "{length}"}
  source: vllm/v1/core/kv_cache_planning.py
- code: no-memory-for-cache
  key: gpu-memory-utilization
  signs:
    - No available memory for the cache blocks
    - leaving none for the KV cache
    - Cannot auto-fit max_model_len
  fix: >-
    Raise or unset the fraction, add ranks, or take smaller steps. A shorter context barely helps.
  change: {max-num-seqs: "{fewer_seqs}", max-num-batched-tokens: "{fewer_tokens}"}
  source: vllm/v1/core/kv_cache_planning.py
- code: device-occupied
  key: gpu-memory-utilization
  signs:
    - Free memory on device.*less than
  fix: Free the GPU, or ask for less of it.
  change: {gpu-memory-utilization: "{fraction}"}
  source: vllm/v1/worker/utils.py
- code: node-overcommitted
  key: gpu-memory-utilization
  signs:
    - Available memory on node.*less than
  fix: Lower the cache size or the fraction, which apply to each rank.
  change: {gpu-memory-utilization: "{fraction}", kv-cache-memory-bytes: null, VLLM_CPU_KVCACHE_SPACE: null}
  source: vllm/v1/worker/cpu_worker.py
- code: too-few-mamba-blocks
  key: max-num-seqs
  signs:
    - exceeds available Mamba cache blocks
  fix: Each sequence needs a state block.
  change: {max-num-seqs: "{seqs}"}
  source: vllm/config/compilation.py
- code: memory-changed-while-profiling
  signs:
    - Error in memory profiling
  fix: >-
    Another process on this GPU freed memory meanwhile. Start servers that share a GPU one after the
    other.
  source: vllm/v1/worker/gpu_worker.py

# Settings that the model refuses

- code: tp-heads
  key: tensor-parallel-size
  signs:
    - attention heads \(\d+\) must be divisible
    - 'AssertionError: \d+ is not divisible by \d+'
    - (heads|experts)\b.* (must be|is not) divisible by (tp_size|tensor.parallel|TP)
  fix: >-
    Use a tensor-parallel-size that divides the heads, widths and vocabulary; PP and DP can use the
    other devices.
  change: {tensor-parallel-size: "{tp}"}
  source: vllm/config/model.py
- code: tp-quantization-blocks
  key: tensor-parallel-size
  signs:
    - not divisible by (weight quantization block|min_thread|group_size)
    - size is not aligned with the quantized weight shape
  fix: Use a smaller tensor-parallel-size or, for an MoE model, --set enable-expert-parallel=true.
  source: vllm/model_executor/layers/quantization/auto_awq.py
- code: no-pipeline
  key: pipeline-parallel-size
  signs:
    - Pipeline parallelism is not supported for this model
  fix: Use TP or DP instead.
  change: {pipeline-parallel-size: null}
  source: vllm/config/model.py
- code: unsupported-feature
  key: enable-expert-parallel
  signs:
    - Number of experts in the model must be greater than 0
  fix: The model has no experts.
  change: {enable-expert-parallel: null}
  source: vllm/config/model.py
- code: context-exceeds-model
  key: max-model-len
  signs:
    - greater than the derived max_model_len
  fix: Use the model's own limit.
  change: {max-model-len: null}
  source: vllm/config/model.py
- code: budget-below-context
  key: max-num-batched-tokens
  signs:
    - max_num_batched_tokens \(\d+\) (is smaller than max_model_len|must be greater than or equal to max_num_seqs)
  fix: Let vLLM choose the token budget.
  change: {max-num-batched-tokens: null}
  source: vllm/config/scheduler.py
- code: unsupported-dtype
  key: dtype
  signs:
    - Bfloat16 is only supported on GPUs
  fix: This GPU has no bfloat16.
  change: {dtype: float16}
  source: vllm/platforms/cuda.py
- code: unsupported-dtype
  key: dtype
  signs:
    - does not support float16\. Reason
    - torch\.\w+ is not supported for quantization method
    - not implemented for '(Half|BFloat16)'
    - only supports? fp16 and bf16
  fix: The model or its quantization refuses this dtype.
  change: {dtype: null}
  source: vllm/config/model.py
- code: quantization-mismatch
  key: quantization
  signs:
    - does not match the quantization method specified
    - Cannot find the config file for \w+
  fix: vLLM reads the method from the checkpoint; the flag does not convert one.
  change: {quantization: null}
  source: vllm/config/model.py
- code: no-kernel
  key: kv-cache-dtype
  signs:
    - FP8 KV cache is not supported
    - --kv-cache-dtype \S+ is not supported
    - kv-cache is not supported with
    - type fp8e4nv not supported
    - No valid attention backend.*kv_cache_dtype=fp8
  fix: >-
    This hardware has no fp8 kernel for the model. If the weights are FP8 too, use another
    checkpoint.
  change: {kv-cache-dtype: null}
  source: vllm/v1/attention/backends/triton_attn.py
- code: attention-backend-refused
  key: attention-backend
  signs:
    - Selected .*backend .* is not valid for this configuration
  fix: Let vLLM choose the backend.
  change: {attention-backend: null}
  source: vllm/platforms/cuda.py
- code: no-kernel
  key: model
  signs:
    - No valid attention backend found
    - is not supported for the current GPU
    - Failed to find a kernel that can implement
    - MoE backend supports the deployment
    - Unsupported quantization config
    - Unknown quantization method
    - Sparse Attention is not supported
    - only supports Ampere GPUs or newer
    - does not support MXFP4
    - Unknown ModelOpt quant algo
    - No compressed-tensors compatible scheme
    - Unsupported CPU attention configuration|CPU GDN attention requires|Unsupported FP8 MoE backend
    - No common block size for
    - has no attribute 'cpu_gemm_wna16'
    - No compiled cutlass_\w+ for
    - (requires|only supported on) .{0,40}(compute capability|device capability|SM ?\d\d)
  raised_in:
    - /layers/quantization/|/kernels/linear/
  fix: >-
    This release has no kernel for the model's attention or quantization on this hardware. Use
    another checkpoint or a newer device; `vllm-tune check` names what it needs.
  source: vllm/platforms/cuda.py
- code: missing-companion
  key: tool-call-parser
  signs:
    - requires --tool-call-parser
    - invalid tool call parser
    - Reasoning parser .* not found
  fix: Name a parser that this release has; the message or `vllm serve --help` lists them.
  source: vllm/entrypoints/common/cli_args.py
- code: chat-template-missing
  key: chat-template
  signs:
    - supplied chat template .*(appears path-like|looks like a file path)
  fix: Mount the template into the container, or give its absolute path.
  source: vllm/renderers/chat_utils/chat_template.py
- code: speculation-refused
  key: speculative-config
  raised_in:
    - /config/speculative\.py|/spec_decode/
  signs:
    - num_speculative_tokens.* must be (provided|divisible)
    - Unsupported speculative method
    - should have the same vocabulary size
  fix: Give num_speculative_tokens, and a method and draft that were made for this model.
  source: vllm/config/speculative.py
- code: unknown-flag
  signs:
    - 'unrecognized arguments'
    - Unexpected keyword argument
  fix: Remove or rename it; `vllm-tune check` says which releases take it.
  source: vllm/utils/argparse_utils.py
- code: invalid-value
  signs:
    - 'error: argument '
    - Input should be
  fix: Correct it; `vllm-tune check` names the choices.
  source: argparse

# Adapters

- code: lora-rank-too-small
  key: max-lora-rank
  signs:
    - LoRA rank \d+ is greater than max_lora_rank
  fix: Every slot is allocated at this rank, so raise it no further than the adapter needs.
  change: {max-lora-rank: "{lora_rank}"}
  source: vllm/lora/peft_helper.py
- code: unsupported-feature
  key: enable-lora
  signs:
    - does not support LoRA yet
  fix: Merge the adapter into the weights.
  source: vllm/v1/worker/lora_model_runner_mixin.py
- code: missing-companion
  key: enable-lora
  signs:
    - LoRA is not enabled
  fix: Adapters were given to a server that takes none.
  change: {enable-lora: true}
  source: https://github.com/vllm-project/vllm/issues/13394
- code: adapter-not-found
  key: lora-modules
  signs:
    - No adapter found for
    - No such file.*adapter_config\.json
    - adapter\S* doesn't contain tensors
  fix: Give a folder that holds adapter_config.json, as the server's container sees it.
  source: vllm/exceptions.py
- code: adapter-unsupported
  key: lora-modules
  signs:
    - expected target modules in
    - modules_to_save being None
    - does not yet support DoRA
    - is unsupported LoRA weight
    - embedding LoRA size
    - Loading lora .* failed$
  raised_in:
    - /vllm/lora/
  fix: >-
    The adapter is for another base model, or trains parts that vLLM cannot swap. Merge it into the
    weights, or train only the language model's linear layers.
  source: vllm/lora/peft_helper.py

# Multimodal profiling

- code: budget-below-item
  key: max-num-batched-tokens
  signs:
    - 'max_tokens_per_mm_item'
  fix: An image or video must be prefilled in one step.
  change: {max-num-batched-tokens: "{item}"}
  source: vllm/v1/core/encoder_cache_manager.py
- code: unsupported-feature
  key: limit-mm-per-prompt
  signs:
    - is only supported for multimodal models
  fix: This release reads the model as text only. If it does take media, upgrade vLLM.
  change: {limit-mm-per-prompt: null, mm-processor-kwargs: null}
  source: https://github.com/zai-org/GLM-V/issues/9
- code: processor-mismatch
  key: model
  signs:
    - Failed to apply \w+Processor
    - Failed to apply prompt replacement
    - Expected there to be \d+ prompt (updates|placeholders)
    - Attempted to assign .* multimodal tokens
    - Can't load (image processor|feature extractor|video processor)
    - Unrecognized (image processor|processing class|video processor)
    - Invalid type of HuggingFace processor
    - (have a file named|No such file).*processor_config\.json
  raised_in:
    - /multimodal/|processing_\w+\.py|/processor\.py
  fix: >-
    The processor's files are missing, or do not match this Transformers. Download the whole
    repository again and use the release's own Transformers, or serve text alone with --set
    language-model-only=true.
  source: vllm/multimodal/processing/processor.py

# The Hub and checkpoints

- code: disk-full
  signs:
    - No space left on device(?!.*(shm|psm_))
    - Disk quota exceeded
    - Not enough free disk space
  fix: Free the disk, or point HF_HOME and VLLM_CACHE_ROOT at a larger volume.
  source: huggingface_hub/file_download.py
- code: model-not-found
  key: model
  signs:
    - RepositoryNotFoundError
    - Repository Not Found
    - RevisionNotFoundError
    - is not a local folder and is not a valid model identifier
    - Repo id must (be in the form|use alphanumeric)
    - Invalid repository ID or local directory
    - Could not detect config format
    - does not appear to have a file named config\.json
  fix: >-
    Check the name and revision. A path must exist where the server runs and hold config.json; a
    private repository needs HF_TOKEN.
  source: vllm/transformers_utils/config.py
- code: hub-access-denied
  key: model
  signs:
    - GatedRepoError
    - gated repo
    - Access to model \S+ is restricted
    - Invalid (user token|credentials)
    - (40[13] (Client Error|Forbidden|Unauthorized)).*(huggingface|hf\.co)
  fix: >-
    The model is gated or private. Accept its licence on the Hub, and set HF_TOKEN to a token that
    may read it.
  source: huggingface_hub/errors.py
- code: hub-rate-limited
  signs:
    - 429 (Client Error|Too Many Requests)
  fix: Set HF_TOKEN, or download once to a shared volume and set HF_HUB_OFFLINE=1.
  source: huggingface_hub/utils/_http.py
- code: certificate-refused
  signs:
    - CERTIFICATE_VERIFY_FAILED
  fix: >-
    A proxy signs the connection. Point SSL_CERT_FILE and REQUESTS_CA_BUNDLE at your organisation's
    certificates.
  source: ssl
- code: harmony-vocabulary-missing
  signs:
    - HarmonyError.*(download|load).*vocab
  fix: >-
    gpt-oss fetches its vocabulary at start-up. Offline, save the .tiktoken files in a folder and
    set TIKTOKEN_ENCODINGS_BASE to it.
  source: openai_harmony
- code: needs-remote-code
  key: trust-remote-code
  signs:
    - contains custom code which must be executed
    - requires you to execute the configuration file
    - consider setting `trust_remote_code=True`
  fix: Review the code in the model's repository, then --set trust-remote-code=true.
  source: transformers/dynamic_module_utils.py
- code: checkpoint-corrupt
  key: model
  signs:
    - Error while deserializing header
    - HeaderTooLarge
    - MetadataIncompleteBuffer
    - PytorchStreamReader failed
    - invalid load key
    - Consistency check failed
    - is not a valid JSON file
    - 'Expecting value: line 1 column 1'
    - Unable to load weights from pytorch checkpoint
    - Incomplete checkpoint headers
  fix: >-
    A file is cut short, or is a Git LFS pointer. Download it again with `hf download`, or run `git
    lfs pull`.
  source: safetensors
- code: weights-missing
  key: model
  signs:
    - Cannot find any (safetensors )?model weights
    - Weight files referenced in index but missing
    - Could not find checkpoint files
    - No such file or directory.*\.safetensors
  fix: >-
    The folder has the config but not all the weights. Download them, or set the load-format that
    they are in.
  source: vllm/model_executor/model_loader/default_loader.py
- code: checkpoint-mismatch
  key: model
  signs:
    - weights were not initialized from
    - There is no module or parameter named
    - 'KeyError: ''[\w.]*(layers\.\d+\.|\.(weight|bias)\w*'')'
    - Attempted to load weight .* into parameter
    - start \(\d+\) \+ length \(\d+\) exceeds dimension size
  raised_in:
    - :_?(load_weights|weight_loader|\w+_weight_loader|load_\w+_weight)\w*$
  fix: >-
    The tensors are not those that config.json describes, as after a fine-tune's export or a
    quantizer newer than vLLM. Upgrade vLLM, or export the checkpoint again.
  source: vllm/model_executor/model_loader/default_loader.py
- code: tokenizer-unreadable
  key: tokenizer
  signs:
    - Can't load tokenizer
    - Couldn't instantiate the backend tokenizer
    - did not match any variant of untagged enum
    - Tokenizer class \w+ does not exist
    - Failed to load the tokenizer
  raised_in:
    - tokenization_\w+\.py|/tokenizers?(/|\.py)|/sentencepiece/
  fix: >-
    The tokenizer's files are missing, or newer than this Transformers. Set tokenizer to the base
    model, or upgrade vLLM.
  source: transformers/tokenization_utils_tokenizers.py

# Drivers and devices

- code: illegal-instruction
  signs:
    - (Illegal|illegal hardware) instruction
    - SIGILL
    - status=4/ILL
    - (?:[Ee]xit ?[Cc]ode:?|with code|':) +(-4|132)\b
  fix: >-
    This build uses instructions that the CPU lacks, usually AVX-512. Use a build for AVX2; in a
    virtual machine, pass the host's CPU type through.
  source: https://github.com/vllm-project/vllm/issues/18660
- code: driver-too-old
  signs:
    - driver on your system is too old
    - PTX was compiled with an unsupported toolchain
    - CUDA driver version is insufficient
    - 'unsatisfied condition: cuda>='
    - forward compatibility was attempted
  fix: >-
    Upgrade the NVIDIA driver, or use a build for an older CUDA. On a data-centre GPU, the official
    image also takes VLLM_ENABLE_CUDA_COMPATIBILITY=1.
  source: vllm/docs/usage/troubleshooting.md
- code: driver-mismatch
  signs:
    - Error 803
    - unsupported display driver / cuda driver combination
    - Driver/library version mismatch
    - LibRmVersionMismatch
  fix: >-
    The driver's libraries and kernel module differ. Reboot after a driver update, and keep the
    image's /usr/local/cuda/compat off the library path.
  source: CUDA runtime
- code: fabric-manager-down
  signs:
    - Error 802
    - system not yet initialized
  fix: On a host with NVSwitch, start nvidia-fabricmanager, at the driver's own version.
  source: CUDA runtime
- code: too-few-devices
  key: tensor-parallel-size
  signs:
    - adjusted local rank \d+ is out of
    - is larger than the number of available
    - required GPUs exceeds the total number
    - invalid device ordinal
    - Duplicate GPU detected
    - must be less than or equal to the number of visible devices
    - exceeds the number of visible \w+ devices
    - Error computing (device indices|assigned_physical_gpu_ids)
    - NVMLError_InvalidArgument
  fix: >-
    TP x PP x DP is more than the GPUs that the process can see. Request more GPUs, widen
    CUDA_VISIBLE_DEVICES, or use fewer ranks.
  source: vllm/v1/worker/gpu_worker.py
- code: no-device
  signs:
    - Failed to infer device type
    - Device string must not be empty
    - No (CUDA|HIP) GPUs are available
    - Found no NVIDIA driver
    - no (CUDA|ROCm)-capable device
    - No platform detected
    - 'libcuda\.so(\.1)?: (cannot open|file too short)'
    - Torch not compiled with CUDA
    - NVMLError_(DriverNotLoaded|Unknown)
    - unknown or invalid runtime name
    - could not select device driver
    - NVML Shared Library Not Found
    - CUDA unknown error
  fix: >-
    No GPU or driver is visible. Run the container with --gpus all or a GPU request, and try
    nvidia-smi inside it. Without a GPU, install the CPU build.
  source: vllm/config/device.py
- code: gpu-not-in-build
  signs:
    - no kernel image is available
    - invalid device function
    - Unsupported gpu architecture
    - hipErrorNoBinaryForGpu
    - No supported CUDA architectures found
    - TensileLibrary.* for GPU arch
  fix: >-
    This build has no code for the GPU's generation. Use a wheel or image that has; a new GPU needs
    a build for a newer CUDA.
  source: CUDA runtime
- code: ptxas-too-old
  signs:
    - is not defined for option .gpu-name.
  fix: Triton's assembler does not know this GPU. Set TRITON_PTXAS_PATH to the CUDA toolkit's ptxas.
  source: vllm/docs/usage/troubleshooting.md
- code: device-busy
  signs:
    - busy or unavailable
  fix: >-
    The GPU is in exclusive mode, and another process holds it. Stop that process, or run nvidia-smi
    -c DEFAULT.
  source: CUDA runtime
- code: device-fault
  signs:
    - uncorrectable (ECC|NVLink) error
    - GPU is lost
    - fallen off the bus
  fix: The hardware failed. Look for Xid lines in dmesg, and move the server to another GPU.
  source: CUDA runtime
- code: forked-after-cuda
  signs:
    - Cannot re-initialize CUDA in forked subprocess
  fix: Something used CUDA before vLLM forked its workers.
  change: {VLLM_WORKER_MULTIPROC_METHOD: spawn}
  source: vllm/docs/usage/troubleshooting.md
- code: unguarded-main
  signs:
    - An attempt has been made to start a new process
    - finished its bootstrapping phase
  fix: Put the script's use of vLLM under `if __name__ == "__main__":`.
  source: vllm/docs/usage/troubleshooting.md

# CPU binding

- code: auto-binding-misplaces
  key: tensor-parallel-size
  signs:
    - Not enough allowed NUMA nodes
  fix: Use fewer ranks; `vllm-tune convert --detect-hardware` fits them.
  source: vllm/utils/ompmultiprocessing.py
- code: memory-node-misplaced
  key: CPU_VISIBLE_MEMORY_NODES
  signs:
    - None of the NUMA nodes .* assigned to this CPU
  fix: >-
    List each rank's node in CPU_VISIBLE_MEMORY_NODES; `vllm-tune convert --detect-hardware` writes
    it.
  source: vllm/utils/cpu_resource_utils.py
- code: binding-mismatch
  key: VLLM_CPU_OMP_THREADS_BIND
  signs:
    - number of CPU id list .* doesn't match
    - sched_setaffinity failed
    - 'libnuma: Warning: (cpu|node) argument'
    - Failed to parse CPU string
  raised_in:
    - ompmultiprocessing\.py|cpu_resource_utils\.py
  fix: Give one list of allowed CPUs for each rank, or bind automatically.
  change: {VLLM_CPU_OMP_THREADS_BIND: null}
  source: vllm/utils/ompmultiprocessing.py
- code: numa-not-permitted
  signs:
    - 'Error: numa_migrate_pages failed'
  fix: >-
    Add the SYS_NICE capability, and allow migrate_pages in the seccomp profile. Newer releases only
    warn.
  source: https://github.com/vllm-project/vllm/issues/10556
- code: cpu-group-size
  key: tensor-parallel-size
  signs:
    - 'Invalid world size: \d+'
  fix: The CPU all-reduce takes 2, 3, 4 or 8 ranks.
  change: {tensor-parallel-size: "{tp}"}
  source: vllm/csrc/cpu/shm.cpp
- code: cpu-expert-layout
  raised_in:
    - base_device_communicator\.py:all_gatherv
  fix: >-
    On a CPU, a mixture of experts cannot run with data parallelism. Remove data-parallel-size, and
    start independent servers; `convert` writes them.
  source: https://github.com/vllm-project/vllm/issues/57837
- code: cpu-eager-pipeline
  raised_in:
    - gpu_model_runner\.py:sync_and_gather_intermediate_tensors
  fix: On a CPU, this release prepares a pipeline only while it compiles. Remove enforce-eager.
  source: vllm/v1/worker/cpu_model_runner.py

# Containers

- code: port-variable-is-a-uri
  key: VLLM_PORT
  signs:
    - VLLM_PORT .* appears to be a URI
    - invalid literal for int.*'tcp://
  fix: >-
    Kubernetes sets VLLM_PORT from a Service named vllm. Rename the Service, or set
    enableServiceLinks: false on the pod.
  source: vllm/envs.py
- code: port-in-use
  key: port
  signs:
    - '[Aa]ddress already in use'
    - EADDRINUSE
  fix: Another process, often an earlier server, holds the port. Stop it, or choose another port.
  source: socket
- code: shm-too-small
  signs:
    - /dev/shm
    - shm in SHMManager failed
    - No space left on device.*psm_
    - '[Bb]us error'
    - SIGBUS
    - (?:[Ee]xit ?[Cc]ode:?|with code|':) +(-7|135)\b
  fix: >-
    Give /dev/shm more: --shm-size 4g, or an emptyDir with medium: Memory.
  source: vllm/distributed/device_communicators/shm_broadcast.py
- code: user-has-no-name
  signs:
    - 'getpwuid\(\): uid not found'
    - No username set in the environment
  fix: >-
    The container runs as an id with no passwd entry. Set USER to any name, and HOME to a writable
    folder.
  source: https://github.com/HabanaAI/vllm-fork/issues/929
- code: cache-not-writable
  signs:
    - 'Permission denied: '''
    - PermissionError
    - Read-only file system
  fix: >-
    Point HOME, HF_HOME and VLLM_CACHE_ROOT at a writable volume, and let the server's user read the
    model.
  source: os
- code: process-limit
  signs:
    - Too many open files
    - can't start new thread
    - pthread_create failed
    - Thread creation failed
  fix: Raise the limits on open files and processes, with --ulimit nofile and --pids-limit.
  source: os
- code: command-missing
  signs:
    - 'vllm"?: ((command |executable file )?not found|Permission denied)'
  fix: Put the bin folder of vLLM's environment on PATH, and let the server's user run it and its Python.
  source: container runtime
- code: wrong-image-architecture
  signs:
    - exec format error
  fix: The image is for another CPU architecture. Pull the one for this node.
  source: container runtime

# Versions

- code: model-too-new
  key: model
  signs:
    - Transformers does not recognize this architecture
    - '`?rope_scaling`? must be a dictionary'
    - Unknown RoPE scaling type
  fix: The model is newer than this installation. Upgrade vLLM, which brings a newer Transformers.
  source: transformers/models/auto/configuration_auto.py
- code: unsupported-architecture
  key: model
  signs:
    - are not supported for now
    - is not supported (in-tree )?anymore
    - has no vLLM implementation
    - is not compatible with vLLM
    - No model architectures are specified
  fix: >-
    This release has no class for the model. Upgrade vLLM, or use the release or plug-in that the
    message names.
  source: vllm/model_executor/models/registry.py
- code: package-shadowed
  signs:
    - from 'vllm' \(unknown location\)
    - partially initialized module 'vllm'
  fix: A folder or file named vllm hides the package. Start from another folder, or rename it.
  source: https://github.com/vllm-project/vllm/issues/4554
- code: cuda-library-missing
  signs:
    - 'lib(cudart|cublas\w*|cudnn|nccl|cusparse\w*|nvrtc|nvJitLink|torch_cuda)\.so[.\d]*: cannot open shared object'
  fix: >-
    vLLM and PyTorch were built for different CUDA versions. Install both again in a fresh
    environment, for the same one.
  source: https://github.com/vllm-project/vllm/issues/52300
- code: binary-mismatch
  signs:
    - undefined symbol
    - operator torchvision::\w+ does not exist
    - '''_OpNamespace'' ''\w+'' object has no attribute'
    - No module named 'vllm\.
    - numpy\.dtype size changed
    - Numba needs NumPy
    - version .(GLIBC|GLIBCXX|CXXABI)_[\d.]+. not found
    - version \(\S+\) does not match flashinfer
  fix: >-
    Compiled packages were built against other versions of one another. Install vLLM in a fresh
    environment, and let it choose PyTorch and the rest.
  source: https://github.com/vllm-project/vllm/issues/21226
- code: compiler-missing
  signs:
    - Failed to find C compiler
    - No working C\+\+ compiler
    - 'Python\.h: No such file'
    - Could not find nvcc
    - Cannot find ptxas
    - 'nvcc: (command )?not found'
    - 'No such file or directory: ''(ninja|nvcc|gcc|g\+\+)'''
    - Command .*(gcc|/cc)'.*(cuda_utils|main\.c).*non-zero
    - cannot find -lcuda
    - Ninja build failed
  raised_in:
    - /flashinfer/jit/|/cpp_extension\.py|/triton/runtime/build\.py
  fix: >-
    Kernels are compiled at start-up. Install gcc, g++, ninja and Python's headers, and for
    FlashInfer the CUDA toolkit; the official image has them.
  source: https://github.com/vllm-project/vllm/issues/2997
- code: library-mismatch
  signs:
    - is already used by a Transformers config
    - cannot import name
    - module '[\w.]+' has no attribute
    - got an unexpected keyword argument
    - '[Pp]lease (use|install|upgrade) .*>='
    - (Tokenizer\w*|TokenizersBackend|Config'?( object)?) has no attribute
  raised_in:
    - -packages/(?!.*(/entrypoints/|__main__)).*:<module>$
  fix: >-
    A library is not at the version that this vLLM or model needs. Install vLLM in a fresh
    environment, or upgrade it.
  source: transformers/models/auto/configuration_auto.py

# Running out of memory. What to change depends on how far the start had come.

- code: out-of-memory
  signs:
    - (CUDA|HIP|XPU|Cuda|error)\b.{0,40}[Oo]ut of memory
    - OutOfMemoryError
    - CUBLAS_STATUS_ALLOC_FAILED
  fix: ''
  source: vllm/docs/usage/troubleshooting.md
- code: host-out-of-memory
  signs:
    - can't allocate memory
    - Cannot allocate memory
    - std::bad_alloc
    - \bMemoryError
    - running low on memory
  fix: >-
    The host's memory ran out, not a GPU's. Raise the container's limit, or lower the CPU cache and
    offloading.
  source: torch

# Communication

- code: peer-access-fails
  signs:
    - peer access is not supported
    - custom_all_reduce\.cuh
  fix: These GPUs cannot reach each other's memory. Check the IOMMU and ACS settings, or do without.
  change: {disable-custom-all-reduce: true, NCCL_P2P_DISABLE: 1}
  source: vllm/docs/usage/troubleshooting.md
- code: wrong-interface
  signs:
    - connectFullMesh failed
    - Unable to find (address|interface) for
    - no socket interface found
    - Cannot assign requested address
    - socket\w*Connect.*(failed|returned)
    - Every node should have a unique IP
  fix: >-
    The ranks advertise an address that the others cannot reach. Set VLLM_HOST_IP,
    GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME on every node.
  source: vllm/docs/usage/troubleshooting.md
- code: rdma-memory-locked
  signs:
    - ibv_(reg_mr|create_(cq|qp))\w* failed
  fix: RDMA must lock memory. Add the IPC_LOCK capability, and --ulimit memlock=-1.
  source: vllm/docs/usage/troubleshooting.md
- code: ray-lacks-devices
  signs:
    - Cannot provide a placement group
    - has no GPU available
    - Not enough resources to allocate
    - GetTimeoutError
  fix: >-
    The Ray cluster has fewer free GPUs than ranks. Join every node first; `ray status` counts them.
  source: vllm/v1/executor/ray_utils.py
- code: peers-missing
  signs:
    - \d+/\d+ clients joined
    - client socket has timed out
    - DistStoreError
    - DistNetworkError
    - Did not receive response from front-end
  raised_in:
    - :(init_process_group|init_distributed_environment|new_group)$
  fix: >-
    Not every rank joined. Start every node with the same master-addr and nnodes and its own
    node-rank, and open the ports between them. On one node, set VLLM_HOST_IP=127.0.0.1.
  source: vllm/v1/engine/core.py
- code: collective-timeout
  signs:
    - collective operation timeout
    - RPC call to \w+ timed out
  fix: A rank hung or died; read the other ranks' logs. If none did, try NCCL_P2P_DISABLE=1.
  source: vllm/v1/executor/multiproc_executor.py
- code: nccl-failure
  signs:
    - NCCL error
    - nccl(System|Internal|UnhandledCuda|Remote)Error
    - ncclInvalidUsage
  fix: >-
    Give the container a large /dev/shm and IPC_LOCK, and set NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO
    logs the cause.
  source: vllm/distributed/device_communicators/pynccl_wrapper.py

# What many causes end in

- code: hub-unreachable
  key: model
  signs:
    - couldn't connect to 'https?://
    - LocalEntryNotFoundError
    - OfflineModeIsEnabled
    - outgoing traffic has been disabled
    - (huggingface\.co|hf\.co).*(Max retries|timed out)
    - 5\d\d Server Error.*(huggingface|hf)\.co
    - CAS service error
    - Temporary failure in name resolution
  fix: >-
    The model is not in the cache, and the Hub is out of reach. Check the proxy and HF_HUB_OFFLINE,
    or download it first and mount it.
  source: huggingface_hub/file_download.py
- code: package-missing
  signs:
    - No module named '
    - Please install vllm\[
    - NIXL is not available
    - requires the \w+ library
    - requires the following packages
    - requires (Triton|installation of)
    - Please install .* `?pip install
    - cannot open shared object file
  fix: Install it where vLLM runs. The official image leaves optional packages out.
  source: vllm/utils/import_utils.py
- code: model-import-fails
  key: model
  signs:
    - failed to be inspected
  fix: >-
    The model's module cannot be imported, usually for a missing or mismatched package. The
    traceback above names it.
  source: vllm/model_executor/models/registry.py
- code: kernel-too-large
  signs:
    - 'out of resource: shared memory'
  fix: >-
    A Triton kernel needs more shared memory than this GPU has. Try another attention-backend, or a
    16-bit dtype.
  source: triton/runtime/errors.py
- code: compilation-fails
  signs:
    - BackendCompilerFailed
    - InductorError
    - torch\._dynamo\.exc\.
    - operation (not permitted when stream is capturing|failed due to a previous error during capture)
  raised_in:
    - /torch/_(inductor|dynamo)/(?!eval_frame)|/triton/compiler/|/vllm/compilation/(backends|compiler_interface)
  fix: >-
    Delete ~/.cache/vllm/torch_compile_cache. If it fails again, run without compilation and CUDA
    graphs, which is slower.
  change: {enforce-eager: true}
  source: vllm/docs/usage/troubleshooting.md
- code: kernel-fault
  signs:
    - illegal memory access
    - device-side assert
    - unspecified launch failure
    - CUBLAS_STATUS_\w+
    - Memory access fault by GPU
    - '(CUDA|HIP)( driver)? error: '
  fix: >-
    A kernel failed. Run without CUDA graphs, and with CUDA_LAUNCH_BLOCKING=1, to see which; then
    try another backend or release.
  change: {enforce-eager: true}
  source: vllm/docs/usage/troubleshooting.md
- code: start-timed-out
  key: VLLM_ENGINE_READY_TIMEOUT_S
  signs:
    - Timed out waiting for engines? (core processes )?to
  fix: Loading took longer than the API server waits.
  change: {VLLM_ENGINE_READY_TIMEOUT_S: 3600}
  source: vllm/v1/engine/core_client.py
- code: segmentation-fault
  signs:
    - '[Ss]egmentation fault'
    - Segfault encountered
    - SIGSEGV
    - (?:[Ee]xit ?[Cc]ode:?|with code|':) +(-11|139)\b
  fix: >-
    Native code crashed, most often from mismatched packages or drivers. Try the official image;
    PYTHONFAULTHANDLER=1 shows where.
  source: signal
- code: stopped-while-starting
  is_last_resort: true
  signs:
    - KeyboardInterrupt
    - probe failed
    - failed (liveness|startup) probe
    - SIGTERM
    - Terminated
    - CANCELLED AT
    - shutdown triggered
    - trigger received
    - start operation timed out
    - (?:[Ee]xit ?[Cc]ode:?|with code) +143\b
  fix: >-
    Something stopped the server before it was ready, usually a Kubernetes probe or systemd's
    timeout. Give it a startupProbe, or a TimeoutStartSec, long enough to download, load and
    compile.
  source: vllm/entrypoints/launchers/api_server/entry.py
- code: worker-killed
  key: gpu-memory-utilization
  signs:
    - (?:[Ee]xit ?[Cc]ode:?|with code|exit status|':) +(-9|137)\b
    - 'Killed|zsh: killed'
    - SIGKILL
    - status=9/KILL
    - oom[-_]kill
  fix: >-
    The kernel probably ran out of memory. A CPU rank's weights and cache must fit its own NUMA
    node, and all ranks the container's limit; `vllm-tune check --detect-hardware` tests both.
  source: signal
- code: worker-killed
  key: gpu-memory-utilization
  is_last_resort: true
  signs:
    - died unexpectedly(?! \(exit)
  fix: >-
    It left no error, so the kernel probably killed it for want of memory. Look for that in dmesg,
    and raise the memory limit.
  source: vllm/v1/executor/multiproc_executor.py
- code: setting-refused
  is_last_resort: true
  signs:
    - (Value error,|ValueError:|NotImplementedError:) .*(--[a-z]\w+-\w+|VLLM_\w+)
  raised_in:
    - /vllm/config(/|\.py)|/arg_utils\.py:create_|:check_and_update_config$
  fix: vLLM refuses a setting for this model or platform. Change or remove those that it names.
  source: vllm/config/vllm.py
- code: cause-not-logged
  is_last_resort: true
  signs:
    - See root cause above|See stack trace for the root cause
    - '(exited with code|Exit Code: +|status=) ?[1-9]|Aborted'
  fix: >-
    This says only that the server failed. Give the log from its start, with stderr (`kubectl logs
    --previous --tail=-1`). If this is all of it, the engine was killed or crashed: see dmesg.
  source: vllm/v1/engine/utils.py
