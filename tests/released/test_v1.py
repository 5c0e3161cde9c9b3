"""What 0.1.0 stored still opens. Never regenerate the files under v1/."""

import json
import shutil
from pathlib import Path

import pytest
from support import read_config, sourced, stand_in_vllm


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(Path(__file__).with_name("v1"), tmp_path, dirs_exist_ok=True)


def test_generated_files_pass_the_linter(cli):
    assert cli("check chat batch small multi swept --format json").json["findings"] == []


@pytest.mark.parametrize("folder", ["batch", "small"])
def test_a_generated_pair_is_a_source_and_means_the_same(cli, folder):
    assert cli(f"convert {folder}/config.yml -o again").status == 0
    assert read_config("again/config.yml") == read_config(f"{folder}/config.yml")
    assert sourced("again/env.sh") == sourced(f"{folder}/env.sh")


def test_a_manifest_and_its_host_file_replace_their_old_output_without_force(cli):
    assert cli("convert --manifest vllm-tune.yml").status == 0
    assert read_config("chat/config.yml")["served-model-name"] == "chat"
    assert cli("convert --manifest vllm-tune.yml --check").status == 0


def test_a_validation_result_is_replaced_by_an_equal_one(cli):
    before = Path("validation.json").read_text()
    assert cli("convert multi.json -o multi --validation-result-out validation.json").status == 0
    assert Path("validation.json").read_text() == before


def test_a_journal_resumes_to_the_results_that_it_gave(cli, monkeypatch):
    monkeypatch.setenv("PIDS", "pids")
    before = json.loads(Path("swept/sweep/results.json").read_text())
    options = "--gpu h100 --concurrency 8 --input-tokens 16 --stage scheduler --format json"
    after = cli(f"sweep swept/config.yml {options} --vllm", stand_in_vllm()).json
    for key in ("winner", "speedup", "options"):
        assert after[key] == before[key]
    for old, new in zip(before["trials"], after["trials"], strict=False):
        for old_run, new_run in zip(old.pop("runs"), new["runs"], strict=True):
            assert old_run.items() <= new_run.items()
        assert old.items() <= new.items()
