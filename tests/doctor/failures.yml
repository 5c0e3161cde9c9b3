# By code: lines as vLLM, its libraries, shells and container runtimes print them, cut short.
context-exceeds-cache:
  - "ValueError: To serve at least one request with the model's max seq len (131072), (16.0 GiB KV cache is needed"
no-memory-for-cache: ["ValueError: No available memory for the cache blocks."]
device-occupied:
  - "ValueError: Free memory on device cuda:0 (20.5/79.18 GiB) on startup is less than desired"
node-overcommitted:
  - "ValueError: Available memory on node 0 (3.1/23.4 GiB) on kv cache allocation is less than requested"
too-few-mamba-blocks: ["ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (345)."]
memory-changed-while-profiling: ["AssertionError: Error in memory profiling. Initial free memory 9 GiB"]
tp-heads: ["AssertionError: 151936 is not divisible by 5"]
tp-quantization-blocks: ["ValueError: The input size is not aligned with the quantized weight shape."]
no-pipeline: ["NotImplementedError: Pipeline parallelism is not supported for this model."]
unsupported-feature:
  - "Value error, Number of experts in the model must be greater than 0 when expert parallelism is enabled."
  - "ValueError: BertModel does not support LoRA yet."
  - "Value error, `limit_mm_per_prompt` is only supported for multimodal models."
context-exceeds-model:
  - "Value error, User-specified max_model_len (9000) is greater than the derived max_model_len (8192)"
budget-below-context: ["Value error, max_num_batched_tokens (512) is smaller than max_model_len (8192)."]
unsupported-dtype:
  - "ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0."
  - "Value error, The model type 'gemma2' does not support float16. Reason: Numerical instability."
quantization-mismatch: ["Value error, Cannot find the config file for awq"]
no-kernel:
  - "RuntimeError: Unsupported CPU attention configuration: head_dim=72 isa=1 kv_cache_idx=0"
  - "AssertionError: CPU GDN attention requires BF16."
  - "ValueError: No common block size for 16 (CPU_ATTN: [MultipleOf(32)])."
  - "AttributeError: '_OpNamespace' '_C' object has no attribute 'cpu_gemm_wna16'"
  - "ValueError: FP8 KV cache is not supported by the Triton attention backend on NVIDIA T4"
  - "Value error, The quantization method mxfp4 is not supported for the current GPU."
attention-backend-refused:
  - "ValueError: Selected backend FLASH_ATTN is not valid for this configuration. Reason: ['head_size']"
missing-companion:
  - "TypeError: Error: --enable-auto-tool-choice requires --tool-call-parser"
  - "RuntimeError: LoRA is not enabled."
chat-template-missing:
  - "ValueError: The supplied chat template string (a.jinja) appears path-like, but doesn't exist!"
speculation-refused: ["Value error, num_speculative_tokens must be provided with speculative model"]
unknown-flag: ["vllm: error: unrecognized arguments: --swap-space 4"]
invalid-value:
  - "vllm serve: error: argument --dtype: invalid choice: 'bf16'"
  - "  Input should be less than or equal to 1 [type=less_than_equal, input_value=90.0]"
lora-rank-too-small: ["ValueError: LoRA rank 64 is greater than max_lora_rank 16."]
adapter-not-found: ["ValueError: Loading lora a failed: No adapter found for /adapters/a"]
adapter-unsupported: ["ValueError: vLLM only supports modules_to_save being None."]
budget-below-item:
  - "ValueError: Chunked MM input disabled but max_tokens_per_mm_item (2496) is larger than max_num_batched_tokens (2048)."
processor-mismatch: ["ValueError: Failed to apply Qwen2VLProcessor on data={'text': '<|image_pad|>'}"]
disk-full: ["OSError: [Errno 28] No space left on device: '/root/.cache/huggingface/hub'"]
model-not-found: ["OSError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/models/a'."]
hub-access-denied: ["OSError: You are trying to access a gated repo."]
hub-rate-limited: ["huggingface_hub.errors.HfHubHTTPError: 429 Client Error: Too Many Requests for url"]
certificate-refused: ["ssl.SSLCertVerificationError: [SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed"]
harmony-vocabulary-missing: ["openai_harmony.HarmonyError: error downloading or loading vocab file"]
needs-remote-code: ["Value error, The repository org/m contains custom code which must be executed"]
checkpoint-corrupt: ["safetensors_rust.SafetensorError: Error while deserializing header: HeaderTooLarge"]
weights-missing: ["RuntimeError: Cannot find any model weights with `/models/a`"]
checkpoint-mismatch: ["KeyError: 'layers.0.mlp.down_proj.weight_scale'"]
tokenizer-unreadable: ["Exception: data did not match any variant of untagged enum ModelWrapper at line 9"]
illegal-instruction:
  - "start.sh: line 4: 16 Illegal instruction (core dumped) vllm serve org/m"
  - "vllm-1 exited with code 132"
driver-too-old:
  - "RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain."
  - "docker: Error response from daemon: requirement error: unsatisfied condition: cuda>=13.0"
driver-mismatch: ["RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 803: system has"]
fabric-manager-down: ["RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"]
too-few-devices: ["AssertionError: DP adjusted local rank 1 is out of bounds."]
no-device: ["RuntimeError: Failed to infer device type, please set `VLLM_LOGGING_LEVEL=DEBUG`"]
gpu-not-in-build:
  - "torch.AcceleratorError: CUDA error: no kernel image is available for execution on the device"
  - "rocBLAS error: Cannot read TensileLibrary.dat: No such file or directory for GPU arch : gfx90c"
ptxas-too-old: ["ptxas fatal   : Value 'sm_110a' is not defined for option 'gpu-name'"]
device-busy: ["RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"]
device-fault: ["RuntimeError: CUDA error: uncorrectable ECC error encountered"]
forked-after-cuda: ["RuntimeError: Cannot re-initialize CUDA in forked subprocess."]
unguarded-main: ["        An attempt has been made to start a new process before the"]
auto-binding-misplaces: ["AssertionError: Not enough allowed NUMA nodes to bind threads of 4 local CPUWorkers."]
memory-node-misplaced: ["ValueError: None of the NUMA nodes [0] assigned to this CPU worker is available"]
binding-mismatch:
  - "AssertionError: Given number of CPU id list ['0-3'] doesn't match local world size 2."
  - "libnuma: Warning: cpu argument 64-95 is out of range"
numa-not-permitted: ["RuntimeError: numa_migrate_pages failed. errno: 1"]
cpu-group-size: ["RuntimeError: Invalid world size: 6"]
port-variable-is-a-uri: ["ValueError: VLLM_PORT 'tcp://192.0.2.1:8000' appears to be a URI."]
port-in-use: ["OSError: [Errno 98] Address already in use"]
shm-too-small: ["RuntimeError: Insufficient space in /dev/shm for shared-memory allocation", "Bus error"]
user-has-no-name: ["KeyError: 'getpwuid(): uid not found: 1000'"]
cache-not-writable: ["PermissionError: [Errno 13] Permission denied: '/.cache'"]
process-limit: ["zmq.error.ZMQError: Too many open files"]
command-missing: ["serve.sh: 9: exec: vllm: not found", 'exec: "vllm": executable file not found in $PATH']
package-shadowed: ["ImportError: cannot import name 'envs' from 'vllm' (unknown location)"]
wrong-image-architecture: ["exec /usr/local/bin/vllm: exec format error"]
model-too-new: ["Value error, model type `novel` but Transformers does not recognize this architecture."]
unsupported-architecture: ["Value error, Model architectures ['Novel'] are not supported for now."]
cuda-library-missing: ["ImportError: libcudart.so.13: cannot open shared object file: No such file or directory"]
binary-mismatch: ["ImportError: vllm/_C.abi3.so: undefined symbol: _ZN3c106ivalue14ConstantString"]
compiler-missing:
  - "RuntimeError: Failed to find C compiler. Please specify via CC environment variable."
  - "/tmp/a/main.c:5:10: fatal error: Python.h: No such file or directory"
library-mismatch: ["ValueError: 'aimv2' is already used by a Transformers config, pick another name."]
weights-out-of-memory: ["torch.OutOfMemoryError: HIP out of memory. Tried to allocate 1 GiB."]
host-out-of-memory:
  - "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."
  - "terminate called after throwing an instance of 'std::bad_alloc'"
peer-access-fails: ["Failed: Cuda error /workspace/csrc/custom_all_reduce.cuh:453 'invalid argument'"]
wrong-interface: ["RuntimeError: Gloo connectFullMesh failed with no error"]
rdma-memory-locked: ["ncclSystemError: System call failed. Call to ibv_reg_mr failed"]
ray-lacks-devices: ["ValueError: Cannot provide a placement group of 16 GPUs within 1800 seconds."]
peers-missing: ["torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 clients joined."]
collective-timeout: ["TimeoutError: RPC call to execute_model timed out."]
nccl-failure: ["RuntimeError: NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)"]
hub-unreachable:
  - "OSError: We couldn't connect to 'https://huggingface.co' to load the files"
  - "huggingface_hub.errors.OfflineModeIsEnabled: Cannot reach the Hub: offline mode is enabled."
package-missing: ["ModuleNotFoundError: No module named 'librosa'"]
model-import-fails: ["Value error, Model architectures ['LlamaForCausalLM'] failed to be inspected."]
kernel-too-large: ["triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 81920"]
compilation-fails: ["torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:"]
kernel-fault:
  - "RuntimeError: CUDA error: an illegal memory access was encountered"
  - "Memory access fault by GPU node-2 on address 0x7f00. Reason: Unknown."
start-timed-out: ["TimeoutError: Timed out waiting for engine core processes to start."]
segmentation-fault: ["!!!!!!! Segfault encountered !!!!!!!"]
stopped-while-starting:
  - "KeyboardInterrupt: terminated"
  - "[1]+  Terminated              vllm serve org/m"
  - "slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2027-01-01T00:00:00 DUE TO TIME LIMIT ***"
  - "Normal  Killing  kubelet  Container vllm failed startup probe, will be restarted"
worker-killed:
  - "Killed"
  - "start.sh: line 2: 71 Killed      CUDA_VISIBLE_DEVICES=0 nohup serve"
  - "zsh: killed     vllm serve org/m"
  - "slurmstepd: error: Detected 1 oom_kill event. Some of the step tasks have been OOM Killed."
  - "start.sh: line 2: 71 Killed      /opt/venv/bin/vllm serve org/m"
  - "vllm-1 exited with code 137"
  - "vllm.service: Main process exited, code=killed, status=9/KILL"
  - "ERROR Worker proc VllmWorker-0 died unexpectedly, shutting down executor."
  - "ERROR Worker VllmWorkerProcess pid 71 died, exit code: -9"
setting-refused: ["NotImplementedError: VLLM_A_FEATURE=1 is not supported on this device."]
cause-not-logged:
  - "RuntimeError: Engine core initialization failed. See root cause above."
