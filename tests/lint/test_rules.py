"""For each rule: a case where it fires, and its nearest neighbour, where it stays silent."""

import shutil
from pathlib import Path

import pytest
from families import FAMILIES
from support import HYBRID, LLAMA_70B, MOE, host_file, llama, model_folder, pod, rendering, write

from vllm_tune.rules import combinations, command, cpu, files, fit, loading, spelling, stored

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELS = {
    "8b": llama(),
    "70b": LLAMA_70B,
    "hybrid": HYBRID,
    "moe": MOE,
    "moe640": llama(num_experts=16, moe_intermediate_size=640, quantization_config=BLOCK_FP8),
    "moe1536": llama(num_experts=16, moe_intermediate_size=1536, quantization_config=BLOCK_FP8),
    "fbgemm": llama(quantization_config={"quant_method": "fbgemm_fp8"}),
    "bert": FAMILIES["encoder"],
    "jamba": HYBRID | {"architectures": ["JambaForCausalLM"], "model_type": "jamba"},
    "remote": llama(model_type="internlm2", auto_map={"AutoConfig": "configuration.Config"}),
    "video": llama(use_bidirectional_attention="vision"),
}
HOSTS = {
    "two": {"nodes": 2},
    "pod": {"nodes": 2, "files": pod(64, 4)},
    "limit": {"nodes": 2, "files": pod(64)},
    "avx2": {"nodes": 1, "flags": "avx2"},
    "apart": {"cpuless": (0,), "files": {"proc/self/status": "Mems_allowed_list: 0"}},
    "avx": {"nodes": 1, "flags": "avx"},
    "six": {},
    "upper": {"nodes": 4, "files": {"proc/self/status": "Mems_allowed_list: 2-3"}},
    "holey": {"nodes": 2, "cpuless": (1,)},
    "docker": {"nodes": 1, "files": {"proc/mounts": "shm /dev/shm tmpfs rw,size=65536k 0 0"}},
}
BIND, FRACTION = "VLLM_CPU_OMP_THREADS_BIND", "gpu-memory-utilization"
TP, DP, OLD = "tensor-parallel-size", "data-parallel-size", "--vllm-version 0.26.0"
PP = "pipeline-parallel-size"
# A case is `config lines; separated | env.sh | options`. A `$` line is a launch script.
CASES = [
    ("not-a-mapping", "# nothing", "{}"),
    ("dropped-false", "enable-prefix-caching: false", "enforce-eager: false"),
    ("quoted-boolean", "enforce-eager: 'true'", "enforce_eager: true"),
    ("null-value", "port:", "revision:"),
    ("retyped-string", "served-model-name: 1.10", "served-model-name: 1.1"),
    ("list-mismatch", "lora-modules: [{name: a, path: b}]", "lora-modules: [a=b]"),
    ("list-mismatch", "allowed-origins: ['*']", "allowed-origins: '[\"*\"]'"),
    ("letter-case", "Port: 1", "port: 1"),
    ("duplicate-key", "max-num-seqs: 1; max_num_seqs: 2", "max-num-seqs: 1"),
    ("unexpanded-variable", "port: $PORT", "response-role: 5$"),
    ("secret-in-file", "api-key: hunter2", "hf-token: true"),
    (
        "secret-in-file",
        "port: 1 | export HF_TOKEN=hunter2",
        "port: 1 | export HF_TOKEN=$(cat token)",
    ),
    ("file-encoding", "port: 1 | export A=1\r\n#", "port: 1\r\n# | export A=1"),
    ("unknown-flag", "max-num-seq-z: 1", "max-model: 1"),
    ("unknown-flag", "swap-space: 4", f"disable-cascade-attn: true || {OLD}"),
    (
        "unknown-flag",
        "disable-log-requests: true || --vllm-version 0.19.0",
        "disable-log-requests: true",
    ),
    ("unknown-nested-key", "compilation-config: {level: 3}", "compilation-config: {mode: 3}"),
    ("invalid-value", f"{TP}: 0", f"{TP}: 1"),
    ("invalid-value", "dtype: bf16", "dtype: bfloat16"),
    ("invalid-value", "$ vllm serve m --enable-chunked-prefill False", "$ vllm serve m"),
    ("invalid-value", "lora_modules: a=/x b=/y", "lora_modules: [a=/x, b=/y]"),
    ("invalid-value", "$ vllm serve m ----port 1", "$ vllm serve m --port 1"),
    ("letter-case", "--port=1: true", "port=1: true"),
    ("unknown-variable", "port: 1 | export VLLM_USE_V1=1", "port: 1 | export VLLM_PORT=2"),
    ("limit-exceeds-limit", "max-num-seqs: 9; max-num-batched-tokens: 8", "max-num-seqs: 9"),
    (
        "budget-below-context",
        "no-enable-chunked-prefill: true; max-model-len: 9; max-num-batched-tokens: 8",
        "max-model-len: 9; max-num-batched-tokens: 8",
    ),
    ("conflicting-flags", "headless: true; api-server-count: 2", "headless: true"),
    (
        "one-api-server",
        f"{DP}: 2 | export VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
        f"{DP}: 2; api-server-count: 1 | export VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
    ),
    ("one-api-server", "enable-fault-tolerance: true; api-server-count: 2", "api-server-count: 2"),
    (
        "unsupported-replicas",
        f"model: 8b; {DP}: 2; data-parallel-rank: 0 || --gpu h100",
        f"model: moe; {DP}: 2; data-parallel-rank: 0 || --gpu h100",
    ),
    ("unsupported-replicas", f"mm-tensor-ipc: torch_shm; {TP}: 2", "mm-tensor-ipc: torch_shm"),
    ("missing-companion", "enable-auto-tool-choice: true", "tool-call-parser: hermes"),
    ("nodes-mismatch", f"nnodes: 3; {TP}: 8", f"nnodes: 2; {TP}: 8"),
    ("devices-hidden", f"{TP}: 2 | CUDA_VISIBLE_DEVICES=0", f"{TP}: 2 | CUDA_VISIBLE_DEVICES=0,1"),
    ("binding-mismatch", f"{TP}: 2 | {BIND}=0-3", f"{TP}: 1 | {BIND}=0-3"),
    (
        "two-openmp-runtimes",
        "port: 1 | LD_PRELOAD=libiomp5.so:libgomp.so",
        "port: 1 | LD_PRELOAD=libiomp5.so",
    ),
    ("tp-heads", f"model: 8b; {TP}: 3 || --gpu h100:4", f"model: 8b; {TP}: 4 || --gpu h100:4"),
    (
        "tp-quantization-blocks",
        f"model: moe640; {TP}: 8 || --gpu h100:8",
        f"model: moe1536; {TP}: 8 || --gpu h100:8",
    ),
    ("too-few-devices", f"model: 8b; {TP}: 2 || --gpu h100", "model: 8b || --gpu h100"),
    (
        "context-exceeds-model",
        "model: 8b; max-model-len: 200k || --gpu h100",
        "model: 8b; max-model-len: 128k || --gpu h100",
    ),
    (
        "context-below-workload",
        "max-model-len: 8 || --input-tokens 9",
        "max-model-len: 9 || --input-tokens 9",
    ),
    (
        "budget-below-item",
        "model: video; max-num-batched-tokens: 2048 || --gpu a100",
        "model: video || --gpu a100",
    ),
    ("unsupported-dtype", "dtype: bfloat16 || --gpu t4", "dtype: bfloat16 || --gpu l4"),
    ("no-memory-for-cache", "model: 70b || --gpu h100", f"model: 70b; {TP}: 4 || --gpu h100:4"),
    (
        "context-exceeds-cache",
        "model: 8b || --gpu l4",
        "model: 8b; max-model-len: auto || --gpu l4",
    ),
    (
        "too-few-mamba-blocks",
        "model: hybrid || --gpu h100",
        "model: hybrid; max-num-seqs: 64 || --gpu h100",
    ),
    (
        "device-occupied",
        f"model: 8b; {FRACTION}: 1 || --gpu h100 {OLD}",
        f"model: 8b; {FRACTION}: 1 || --gpu h100",
    ),
    (
        "warm-up-out-of-memory",
        f"model: 8b; {FRACTION}: 0.98 || --gpu h100 {OLD}",
        f"model: 8b || --gpu h100 {OLD}",
    ),
    (
        "tight-fit",
        "model: 8b; max-model-len: 24000 || --gpu l4",
        "model: 8b; max-model-len: 8192 || --gpu l4",
    ),
    (
        "fraction-shrinks-cache",
        f"{FRACTION}: 0.9 || --gpu h100",
        f"{FRACTION}: 0.9 || --gpu h100 {OLD}",
    ),
    (
        "front-end-starved",
        f"{TP}: 4 || --gpu h100:4 --host-file pod",
        f"{TP}: 4 || --gpu h100:4 --host-file two",
    ),
    (
        "node-overcommitted",
        "model: 8b | VLLM_CPU_KVCACHE_SPACE=120 | --host-file two",
        "model: 8b | VLLM_CPU_KVCACHE_SPACE=80 | --host-file two",
    ),
    (
        "memory-limit-exceeded",
        f"{TP}: 2; {FRACTION}: 0.8 || --host-file limit",
        f"{TP}: 2; {FRACTION}: 0.4 || --host-file limit",
    ),
    ("auto-binding-misplaces", f"{TP}: 4 || --host-file two", f"{TP}: 2 || --host-file two"),
    (
        "auto-binding-misplaces",
        f"{TP}: 2 || --host-file holey",
        f"{TP}: 2 | CPU_VISIBLE_MEMORY_NODES=0,2 | --host-file holey",
    ),
    (
        "binding-not-allowed",
        f"port: 1 | {BIND}=0-99 | --host-file two",
        f"port: 1 | {BIND}=0-7 | --host-file two",
    ),
    (
        "auto-binding-misplaces",
        f"{DP}: 2 || --host-file upper",
        f"{DP}: 2 | CPU_VISIBLE_MEMORY_NODES=2,3 | --host-file upper",
    ),
    (
        "memory-node-misplaced",
        f"{DP}: 2 | {BIND}=nobind | --host-file upper",
        f"{DP}: 2 | {BIND}=nobind CPU_VISIBLE_MEMORY_NODES=2,2 | --host-file upper",
    ),
    (
        "no-core-for-engine",
        f"port: 1 | {BIND}=0-15 | --host-file avx2",
        f"port: 1 | {BIND}=0-6 | --host-file avx2",
    ),
    ("no-pipeline", f"model: bert; {PP}: 2 || --gpu h100:2", f"model: 8b; {PP}: 2 || --gpu h100:2"),
    (
        "context-ranks",
        f"model: 8b; {TP}: 8; decode-context-parallel-size: 2 || --gpu h100:16",
        f"model: 8b; {TP}: 16; decode-context-parallel-size: 2 || --gpu h100:16",
    ),
    ("unsupported-architecture", "model: jamba || --gpu l4", f"model: jamba || --gpu l4 {OLD}"),
    (
        "needs-remote-code",
        "model: remote || --gpu h100",
        "model: remote; trust-remote-code: true || --gpu h100",
    ),
    ("no-kernel", "kv-cache-dtype: fp8 || --gpu t4", "kv-cache-dtype: fp8 || --gpu a100"),
    (
        "quantization-mismatch",
        "model: moe640; quantization: awq || --gpu h100",
        "model: moe640; quantization: fp8 || --gpu h100",
    ),
    (
        "unsupported-feature",
        "model: 8b; enable-expert-parallel: true || --gpu h100",
        "model: moe640; enable-expert-parallel: true || --gpu h100",
    ),
    (
        "deprecated-quantization",
        "model: fbgemm || --gpu h100",
        "model: fbgemm; allow-deprecated-quantization: true || --gpu h100",
    ),
    ("cpu-lacks-avx2", "port: 1 || --host-file avx", "port: 1 || --host-file avx2"),
    (
        "cpu-expert-layout",
        f"model: moe; {DP}: 2 || --host-file two",
        f"model: 8b; {DP}: 2 || --host-file two",
    ),
    (
        "cpu-expert-layout",
        f"{TP}: 2; enable-expert-parallel: true || --host-file two",
        f"model: moe; {TP}: 2 || --host-file two",
    ),
    (
        "cpu-eager-pipeline",
        f"{PP}: 2; enforce-eager: true || --host-file two --vllm-version 0.32.0",
        f"{PP}: 2; enforce-eager: true || --host-file two",
    ),
    ("cpu-group-size", f"{TP}: 6 || --host-file six", f"{TP}: 3 || --host-file six"),
    (
        "threads-exceed-quota",
        "port: 1 || --host-file pod",
        f"port: 1 | {BIND}=nobind OMP_NUM_THREADS=4 | --host-file pod",
    ),
    ("shm-too-small", "port: 1 || --host-file docker", "port: 1 || --host-file two"),
    (
        "openmp-not-preloaded",
        "speculative-config: {method: mtp} || --host-file two",
        "speculative-config: {method: mtp} | LD_PRELOAD=libiomp5.so | --host-file two",
    ),
    ("float16-on-cpu", "dtype: half || --host-file avx2", "dtype: float32 || --host-file avx2"),
    ("config-joined", "$ vllm serve --config=c.yml", "$ vllm serve --config c.yml"),
    (
        "model-position",
        "$ vllm serve --served-model-name a org/m",
        "$ vllm serve org/m --served-model-name a",
    ),
    ("broken-command", "$ vllm serve m n", "$ vllm serve m"),
    ("lost-setting", "$ NCCL_DEBUG=WARN; vllm serve m", "$ NCCL_DEBUG=WARN vllm serve m"),
    (
        "lost-setting",
        "$ vllm serve m --api-key $A --api-key $B",
        '$ vllm serve m --api-key $A "$B"',
    ),
    ("not-evaluated", "$ vllm serve m -tp $N", "$ vllm serve m --port $N"),
    (
        "resources-mismatch",
        "$ docker run -m 8g -e VLLM_CPU_KVCACHE_SPACE=8 vllm/vllm-openai-cpu org/m",
        "$ docker run -m 16g -e VLLM_CPU_KVCACHE_SPACE=8 vllm/vllm-openai-cpu org/m",
    ),
    ("model-conflict", "$ vllm serve other --config c.yml", "$ vllm serve org/m --config c.yml"),
    ("no-usable-node", "port: 1 || --host-file apart", "port: 1 || --host-file holey"),
]


@pytest.fixture
def check(cli):
    def run(case):
        config, env, options = (part.strip() for part in f"{case}||".split("|")[:3])
        for name in MODELS.keys() & set(config.replace(";", " ").split()):
            model_folder(MODELS[name], name)
        for name in HOSTS.keys() & set(options.split()):
            host_file(name, **HOSTS[name])
        write("c.yml", "model: org/m"), write("env.sh", env)
        path = (
            write("run.sh", config)
            if config[0] == "$"
            else write("config.yml", config.replace("; ", "\n"))
        )
        return cli(f"check {path} --format json {options}")

    return run


@pytest.mark.parametrize(("code", "bad", "good"), CASES, ids=[case[0] for case in CASES])
def test_rule(check, code, bad, good):
    assert code in check(bad).codes
    assert code not in check(good).codes


def test_mismatched_pair(cli):
    cli("convert smollm2-cpu"), cli("convert qwen3-8b-h100 -o other")
    assert cli("check . --format json").codes == set()
    shutil.copy("other/env.sh", "env.sh")
    assert cli("check . --format json").codes == {"mismatched-pair"}


def test_a_recipes_unread_variable_is_reported_once_and_again_when_a_release_drops_one(cli):
    env = {"VLLM_ATTENTION_BACKEND": "X", "VLLM_USE_V2_MODEL_RUNNER": "1"}
    result = cli("convert -o out --vllm-version 0.33.0", write("r.json", rendering(env=env)))
    assert "attention-backend" in result.err
    assert cli("check out --format json").codes == set()
    (finding,) = cli("check out --vllm-version 0.36.0 --format json").json["findings"]
    assert finding["key"] == "VLLM_USE_V2_MODEL_RUNNER"
    assert cli("convert r.json --env VLLM_USE_V2_MODEL_RUNNER=0").status == 3


def test_every_rule_has_a_case():
    modules = (files, stored, spelling, combinations, loading, fit, cpu, command)
    codes = {rule.code for module in modules for rule in module.RULES.rules}
    assert codes == {case[0] for case in CASES} | {"mismatched-pair"}


def test_findings_have_places_and_suggestions_and_can_be_silenced(cli):
    write("d/config.yml", "model: m\nmax-num-seq-s: 1\nfoo: 1  # vllm-tune: ignore unknown-flag\n")
    write(
        "d/env.sh",
        "\nexport VLLM_LOGING_LEVEL=INFO\n# vllm-tune: ignore unknown-variable\nVLLM_X=1",
    )
    write("d/values.yml", "replicas: 1\nport: 2\nimage: x")
    result = cli("check d --format json")
    assert result.status == 1
    found = [(f["path"], f["line"], f["fix"].split("?")[0]) for f in result.json["findings"]]
    assert found == [
        ("d/config.yml", 2, "Did you mean max-num-seqs"),
        ("d/env.sh", 2, "Did you mean VLLM_LOGGING_LEVEL"),
    ]
    assert cli("check d --format github").out.startswith(
        "::error file=d/config.yml,line=2,title=unknown-flag::"
    )


def test_an_unreadable_file_does_not_hide_the_others(cli):
    write("a/config.yml", "model: [m"), write("b/config.yml", "model: m\nport:")
    assert cli("check . --format json").codes == {"unreadable", "null-value"}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_fix_repairs_what_is_certain_and_keeps_comments(cli, newline):
    before = [
        "# mine",
        "enable-prefix-caching: false  # slow",
        "revision: 1.10",
        "lora-modules:",
        "  - name: a  # first",
        "    path: b",
        "",
        "disable-cascade-attn: true",
        "swap-space: 4",
    ]
    after = [
        "# mine",
        "no-enable-prefix-caching: true  # slow",
        "revision: '1.10'",
        "# first",
        """lora-modules: '{"name": "a", "path": "b"}'""",
        "",
        "swap-space: 4",
    ]
    Path("config.yml").write_bytes(newline.join(before).encode())
    assert [f["key"] for f in cli("check . --fix --format json").json["findings"]] == ["swap-space"]
    assert Path("config.yml").read_bytes().decode() == newline.join(after)


def test_a_renamed_pair_is_found_through_its_header(cli):
    cli("convert smollm2-cpu"), cli("convert qwen3-8b-h100 --config-out b.yml --env-out b-vars.sh")
    assert cli("check b.yml config.yml").status == 0
