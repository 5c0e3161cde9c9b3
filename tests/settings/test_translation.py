"""Each expectation here is also what vLLM's parser does: see tests/real/test_parser.py."""

import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import read_config, rendering, sourced, write

from vllm_tune.settings.placeholders import WRITTEN
from vllm_tune.settings.secrets import secrets_in

SHELLS = [shell for shell in ("bash", "dash", "zsh") if shutil.which(shell)] or ["sh"]
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1) | st.lists(
    st.sampled_from([*"'\"\\`$#:;&|*!~-{}[] \n\t\r", "$(touch x)", "1.10", "no", "\u2028", "\x85"]),
    min_size=1,
).map("".join)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-tp 2 --tensor_parallel_size=4", {"tensor-parallel-size": 4}),
        ("--max-model 8K -O3", {"max-model-len": 8192, "optimization-level": "3"}),
        ("--max-model-len=-1", {"max-model-len": "auto"}),
        ("--enable-prefix-caching --disable-prefix-caching", {"no-enable-prefix-caching": True}),
        ("--served-model-name 1.10 b", {"served-model-name": ["1.10", "b"]}),
        ("--revision 1234e56", {"revision": "1234e56"}),
        ("--allowed-origins '[\"*\"]'", {"allowed-origins": '["*"]'}),
        ("--middleware a --middleware b", {"middleware=a": True, "middleware=b": True}),
        ("--response-role=-x.y", {"response-role=-x.y": True}),
        (
            '-cc.mode 3 -cc.custom_ops+ a,b -cc.custom_ops+=c -cc \'{"backend": "eager"}\'',
            {"compilation-config": {"mode": 3, "custom_ops": ["a", "b", "c"]}},
        ),
        ("'--max-model-len auto'", {"max-model-len": "auto"}),
        ("-served-model-name a", {"served-model-name": "a"}),
        ("--enforce-eager False", {"no-enforce-eager": True}),
        ("--tool-call-parser-plugin /p.py", {"tool-parser-plugin": "/p.py"}),
        ("-ac.use_fp4_indexer_cache=True", {"attention-config": {"indexer_kv_dtype": "mxfp4"}}),
        ("--disable-cascade-attn --mamba-cache-mode align", {}),
        (
            "--limit-mm-per-prompt image=0,video=1",
            {"limit-mm-per-prompt": {"image": 0, "video": 1}},
        ),
    ],
)
def test_flags_become_the_keys_that_vllm_reads(cli, words, expected):
    assert cli("convert", write("r.json", rendering(words))).status == 0
    assert read_config() == {"model": "org/Model", **expected}


def test_a_repair_is_made_only_for_releases_that_need_it_and_is_explained(cli):
    recipe = write("r.json", rendering("--disable-cascade-attn"))
    cli("convert --vllm-version 0.34.0", recipe)
    assert read_config()["disable-cascade-attn"] is True
    cli("convert --vllm-version 0.35.0", recipe)
    assert "# repair: disable-cascade-attn is left out" in Path("config.yml").read_text()


def test_an_uncertain_flag_is_refused_with_its_releases_and_a_way_on(cli):
    recipe = write("r.json", rendering("--mamba-cache-mode all"))
    refused = cli("convert", recipe)
    assert refused.status == 3
    assert "0.34.0 take it" in refused.err
    assert "--unset mamba-cache-mode" in refused.err
    assert cli("convert --unset mamba-cache-mode", recipe).status == 0


def test_a_newer_release_keeps_flags_that_we_do_not_know(cli):
    result = cli("convert --vllm-version 0.99.0", write("r.json", rendering("--novel 3 --shiny")))
    assert "unverified" in result.err
    assert read_config() == {"model": "org/Model", "novel": "3", "shiny": True}


def test_user_changes_merge_into_the_recipe(cli):
    recipe = rendering("-tp 2 -cc.mode 3 -cc.backend eager --enforce-eager", env={"A": 1, "B": 2})
    cli(
        "convert --set tp=4 --set compilation-config.mode=0 --unset compilation-config.backend"
        " --set enforce-eager=false --unset A --env C=3 --max-model-len 2k",
        write("r.json", recipe),
    )
    assert read_config() == {
        "model": "org/Model",
        "tensor-parallel-size": 4,
        "compilation-config": {"mode": 0},
        "no-enforce-eager": True,
        "max-model-len": 2000,
    }
    assert {key: sourced().get(key) for key in "ABC"} == {"A": None, "B": "2", "C": "3"}


@settings(max_examples=120)
@given(TEXT.filter(lambda text: not WRITTEN.search(text) and not secrets_in(text)))
@example(text="wait...")
@example(text="...\n")
@example(text="a\n...\n\n")
def test_any_text_survives_yaml_and_real_shells(cli, text):
    recipe = rendering(env={"VALUE": text}, docker_image=text)
    recipe["argv"] += [f"--chat-template={text}", "--port=1"]
    assert cli("convert --force", write("r.json", recipe), "--env", f"OTHER={text}").status == 0
    config = read_config()
    assert config.get("chat-template") == text or config[f"chat-template={text}"] is True
    assert len(config) == 3
    for shell in SHELLS:
        env = sourced(shell=shell)
        assert env["VALUE"] == env["OTHER"] == text
    assert not Path("x").exists()


@pytest.mark.parametrize("name", ["A;touch x", "1A", "", "RANDOM", "PROMPT_COMMAND"])
def test_a_variable_name_that_could_run_code_is_refused(cli, name):
    assert cli("convert", write("r.json", rendering(env={name: "1"}))).status == 1


@pytest.mark.parametrize(
    ("words", "env", "options"),
    [
        ("--api-key hunter2", {}, []),
        ("--hf-token=hunter2", {}, []),
        ("", {"HF_TOKEN": "hunter2", "AWS_SECRET_ACCESS_KEY": "hunter2"}, []),
        ("", {"HTTPS_PROXY": "http://me:hunter2@proxy"}, []),
        ('--additional-config \'{"store": {"password": "hunter2"}}\'', {}, []),
        ("", {}, ["--set", "api-key=hunter2", "--env", "HF_TOKEN=hunter2"]),
        ("", {}, ["--set", "additional-config.db.password=hunter2"]),
        ("--api-key $MINE", {}, ["--var", "MINE=hunter2"]),
    ],
)
def test_secrets_reach_no_file_and_no_output(cli, words, env, options):
    result = cli(
        "convert -o out --emit kubernetes", write("r.json", rendering(words, env=env)), *options
    )
    assert result.status == 0
    texts = [path.read_text() for path in Path("out").iterdir()]
    assert "hunter2" not in "".join([result.out, result.err, *texts])


def test_a_withheld_api_key_is_required_so_that_the_server_is_never_open(cli):
    cli("convert", write("r.json", rendering("--api-key hunter2")))
    assert sourced(VLLM_API_KEY="mine")["VLLM_API_KEY"] == "mine"
    for env in ({}, {"VLLM_API_KEY": ""}):
        with pytest.raises(subprocess.CalledProcessError):
            sourced(**env)
