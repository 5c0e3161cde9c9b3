import contextlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import read_config, sourced, write

from vllm_tune.catalogue.sources import read_source
from vllm_tune.commands.inputs import Target
from vllm_tune.commands.options import DeploymentOptions
from vllm_tune.commands.planning import build_plan
from vllm_tune.deploy.files import render_files
from vllm_tune.errors import TuneError
from vllm_tune.settings.flags import load_table

PIECES = (
    "vllm serve|docker run|m|-tp|2|-e|A=b|export|--|-|-O|--port|-cc.|--hf-overrides|--api-key|="
    "|--middleware|--max-model-len|--lora-modules|--enforce-eager|vllm/vllm-openai|bash "
    "-c|.|+|1e999"
    "|'|\"|\\|\n|#|$|$A|${|$(|)|`|;|&&|>|<|{|}|[|]|null|nan|\u201c|\xa0"
)
PASTES = st.lists(st.tuples(st.sampled_from(PIECES.split("|")), st.sampled_from(["", " ", " "])))


@pytest.mark.parametrize(
    "text",
    [
        "$ A=1 vllm serve org/m \\  \n  # the layout\n  -tp 2 # two GPUs\n",
        "```bash\npip install vllm\nexport A=1\nM=org/m\nnohup vllm serve $M -tp 2 > log "
        "2>&1 &\n```",
        "A=1 python3 -m vllm.entrypoints.openai.api_server --model org/m --tensor-parallel-size=2",
        "sudo docker run --rm -it --gpus all -v ~/c:/c -e A=1 vllm/vllm-openai:v1 --model "
        "org/m -tp 2",
        "docker run --env=A=1 --entrypoint bash my/image -c 'vllm serve org/m -tp 2'",
        "A=\u201c1\u201d vllm\xa0serve org/m \u2013tensor-parallel-size 2 | tee log",
    ],
)
def test_commands_as_people_paste_them(cli, text):
    assert cli("convert", write("paste", text)).status == 0
    assert read_config() == {"model": "org/m", "tensor-parallel-size": 2}
    assert sourced()["A"] == "1"


def test_a_hand_written_config_is_converted_to_what_its_author_meant(cli):
    write("old/config.yml", "model: m\nenable_prefix_caching: false\nserved-model-name: 1.10\n")
    write("old/env.sh", "export A='/b/c'\nif false; then\n export B=1\nfi\nulimit -n 9")
    result = cli("convert old/config.yml")
    assert read_config() == {
        "model": "m",
        "no-enable-prefix-caching": True,
        "served-model-name": "1.10",
    }
    assert (sourced()["A"], "B" in sourced()) == ("/b/c", False)
    assert "not carried over" in result.err


def test_our_own_files_convert_to_the_same_settings(cli):
    write("paste", "A=$B HF_TOKEN=x vllm serve m --middleware a --middleware b -cc.mode=3")
    cli("convert paste -o first")
    assert cli("convert first/config.yml -o second").err == ""
    assert read_config("first/config.yml") == read_config("second/config.yml")
    assert 'export A="${B}"' in Path("second/env.sh").read_text()


@settings(max_examples=600)
@given(st.sampled_from(["", "vllm serve m ", "docker run "]), PASTES)
def test_no_paste_crashes_the_reader(start, pieces):
    with contextlib.suppress(TuneError):
        recipe = read_source(write("paste", start + "".join(map("".join, pieces))), (), print)
        plan = build_plan(recipe, Target(load_table("0.36.0")), DeploymentOptions())
        assert "config.yml" in render_files(plan, "")
