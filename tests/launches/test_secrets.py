"""No secret reaches a generated file or the terminal, and no harmless value is held back."""

import os
import subprocess
from pathlib import Path

import pytest
from support import read_config, sourced, write

from vllm_tune.settings.secrets import redact

SECRET = "hunter2swordfish"
SERVE = "vllm serve org/m"
LEAKS = [
    f"export KEY=@; {SERVE} --api-key $KEY",
    f"TOKEN=@; {SERVE} --otlp-traces-endpoint https://host/$TOKEN/traces",
    *(f"{name}=@ {SERVE}" for name in ("PGPASSWORD", "REDIS_PASS", "OPENAI_KEY", "ANYTHING")),
    *(f"{name}=@ {SERVE}" for name in ("VLLM_UPSTREAM", "NCCL_AUTH_THING", "HF_TOKEN_2")),
    f"STORE='Server=db;User=me;Password=@;' {SERVE}",
    f"HF_ENDPOINT=https://@\0host {SERVE}",
    f"HF_ENDPOINT='https://host/?api_key=@' {SERVE}",
    f"https_proxy=me:@\0proxy:3128 {SERVE}",
    f"OTEL_EXPORTER_OTLP_HEADERS=x-team=@ {SERVE}",
    f"""LMCACHE_EXTRA_CONFIG='{{"s3SecretKey": "@"}}' {SERVE}""",
    f"MINE=${{MINE:-@}} {SERVE}",
    f"HF_TOKEN=$(echo @) {SERVE}",
    f"P=@; export NCCL_X=$(curl -u me:$P host); {SERVE}",
    f"""{SERVE} --additional-config '{{"store": {{"accessKey": "@"}}}}'""",
    f"""{SERVE} --kv-transfer-config '{{"kv_connector_extra_config": {{"login": "@"}}}}'""",
    f"{SERVE} --otlp-traces-endpoint 'https://host/?code=@'",
    f"{SERVE} --api-key first @",
    f'{SERVE} --api-key "${{KEY:-@}}"',
    f"https_proxy=http://me:@/x\0proxy:3128 {SERVE}",
    f"OTEL_RESOURCE_ATTRIBUTES=team=a,licence=@ {SERVE}",
    f"""LMCACHE_EXTRA_CONFIG='{{"login": "@"}}' {SERVE}""",
    f"NCCL_LICENCE=X@ {SERVE}",
    f"S3_SK=aB/cD/@/eF/gH {SERVE}",
    f"VLLM_API_KEY=$(base64 -d <<< @) {SERVE}",
    f"VLLM_HOST_IP=$(curl -H 'X-Team: @' host) {SERVE}",
    f"""{SERVE} --media-io-kwargs '{{"image": {{"login": "X@"}}}}'""",
    f"sshpass -p @ ssh host {SERVE}",
    f"LOGIN=X@; {SERVE}",
]


def everything(result, folder="out"):
    return "".join([result.out, result.err, *(p.read_text() for p in Path(folder).glob("*"))])


@pytest.mark.parametrize("text", LEAKS)
def test_a_secret_in_a_users_script_goes_nowhere(cli, text):
    write("run.sh", text.replace("@", SECRET).replace("\0", "@"))
    result = cli("convert run.sh -o out --emit kubernetes --set port=1 --format json")
    assert result.status == 0, result.err
    assert SECRET not in everything(result)
    for command in ("check run.sh", "convert run.sh --in-place --check --set port=1 --format json"):
        assert SECRET not in everything(cli(command))


def test_harmless_values_are_written(cli):
    env = {
        "VLLM_LOGGING_LEVEL": "DEBUG",
        "VLLM_ATTENTION_BACKEND": "FLASH_ATTN",
        "VLLM_CPU_OMP_THREADS_BIND": "0-3",
        "VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE": "163840",
        "NCCL_SOCKET_IFNAME": "eth0",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "CUDA_VISIBLE_DEVICES": "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6",
        "HF_ENDPOINT": "https://mirror.example",
        "HF_TOKEN_PATH": "/run/secrets/hf",
        "WORKERS": "4",
        "VERBOSE": "true",
        "DATA": "/srv/data",
        "DTYPE": "bfloat16",
    }
    flags = """--dtype $DTYPE --hf-overrides '{"rope_scaling": {"rope_type": "yarn"}}'"""
    exports = "".join(f"export {name}='{value}'\n" for name, value in env.items())
    assert cli("convert", write("run.sh", f"{exports}{SERVE} {flags}")).status == 0
    assert env.items() <= sourced().items()
    assert read_config()["hf-overrides"] == {"rope_scaling": {"rope_type": "yarn"}}


def test_any_other_is_required_and_the_note_says_how_to_write_it(cli):
    assert "--env TEAM=" in cli("convert", write("run.sh", f"TEAM=search {SERVE}")).err
    with pytest.raises(subprocess.CalledProcessError):
        sourced()
    cli("convert run.sh --env TEAM=search")
    cli("convert config.yml -o again")
    assert sourced()["TEAM"] == sourced("again/env.sh")["TEAM"] == "search"


@pytest.mark.parametrize("option", ["--env TOKEN_PROD=", "--env SECRET_KEY_BASE=", "--api-key "])
def test_a_secret_in_our_own_options_goes_nowhere(cli, option):
    assert SECRET not in everything(cli(f"convert qwen3-8b-h100 -o out {option}{SECRET}"))


@pytest.mark.parametrize(
    "start",
    ["Authorization: Token ", "Server=x;Pwd=", "PASSWORD=a&", "OTLP_HEADERS=a=b,c=", "TOKEN_PROD="],
)
def test_the_whole_of_a_secret_is_masked(start):
    masked = redact(f"{start}{SECRET}; next")
    assert SECRET not in masked and masked.endswith("next")


def test_a_var_that_fills_a_secret_stays_out_of_the_header(cli):
    write("run.sh", f"K=$(cat file)\n{SERVE} --api-key $K")
    assert SECRET not in everything(cli(f"convert run.sh -o out --var K={SECRET}"))


def test_every_api_key_reaches_vllm(cli):
    result = cli("convert", write("run.sh", f"{SERVE} --api-key one two"))
    Path(write("vllm", '#!/bin/sh\necho "$@"')).chmod(0o755)
    env = {"PATH": f"{os.getcwd()}:/usr/bin:/bin", "VLLM_API_KEY": "a"}
    assert subprocess.run(["sh", "serve.sh"], env=env, capture_output=True).returncode == 1
    words = subprocess.check_output(["sh", "serve.sh"], env={**env, "VLLM_API_KEY_2": "b"})
    assert (words.endswith(b"--api-key a b\n"), "API key" in result.err) == (True, True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yml", "model: m\napi-key:\n- one\n- @\n"),
        ("config.yml", "model: m\nadditional-config: {login: '@'}\n"),
        ("config.yml", "model: [\napi_key:\n  - '@'\n"),
        ("env.sh", "export MINE=@\n"),
    ],
)
def test_a_diff_shows_no_secret_of_the_file_that_is_there(cli, name, text):
    write(name, text.replace("@", SECRET))
    for options in ("--check", "--check --format json", ""):
        result = cli(f"convert smollm2-cpu {options}")
        assert (result.status, SECRET in result.out + result.err) == (1, False)


@pytest.mark.parametrize(
    "line",
    [
        "non-default args: {'model': 'm', 'api_key': ['one', '@'], 'port': 1}",
        "vllm: error: unrecognized arguments: --api-key one @ --x",
        "Namespace(hf_token='@', port=1)",
        'args: ["--api-key", "@"]',
        "- name: DB_PASS\n  value: @",
        "OSError: 401 for https://@\0host/m",
        "ConnectionError: redis://:@\0host",
        "GET /v1?apiKey=@&x=1",
        '{\\"clientSecret\\": \\"@\\"}',
        "Authorization: Bearer @",
    ],
)
def test_printed_text_is_redacted(cli, line):
    line = line.replace("@", SECRET).replace("\0", "@")
    assert SECRET not in redact(line)
    log = f"INFO vLLM API server version 0.36.0\nINFO {line}\nValueError: bad {line}\n"
    result = cli("doctor --format json --log", write("server.log", log))
    assert SECRET not in result.out + result.err


@pytest.mark.parametrize(
    "text",
    [
        "it must be a mapping of keys to values",
        "p99 time to the first token: 50 ms",
        "max_tokens=5, eos_token='</s>', api_key=None, hf_token: true",
        "--set 'api-key=$VLLM_API_KEY' --env HF_TOKEN=VALUE",
        "vllm/vllm-openai:v0.36.0@sha256:0123 on https://host:8000/v1",
    ],
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text
