import itertools
import json
import os
from pathlib import Path

import pytest
from support import catalogue, catalogue_pages, host_file, read_config, snapshot, web_server, write

from vllm_tune.catalogue import bundled, http

CONVERT = "convert --api-base catalogue --model org/Model"


@pytest.fixture(autouse=True)
def folder_and_fresh_cache(monkeypatch, tmp_path):
    catalogue()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_ids_match_in_any_case(cli):
    result = cli("convert --api-base catalogue --model ORG/model --hardware H100")
    assert read_config()["tensor-parallel-size"] == 8
    assert "trust-remote-code" in result.err


@pytest.mark.parametrize(
    ("options", "listed"),
    [
        ("--model mode --hardware h100", "org/Model, org/Model-FP8"),
        ("--model org/Modle --hardware h100", "org/Model"),
        ("--model org/Model", "h100, xeon6"),
        ("--model org/Model --hardware b200", "h100, xeon6"),
        ("--model org/Model --hardware h100 --strategy x", "single_node_tp, multi_node_tp"),
        ("--model org/Model --hardware h100 --feature x", "spec_decoding"),
    ],
)
def test_an_open_choice_lists_the_choices_and_picks_none(cli, options, listed):
    result = cli(f"convert --api-base catalogue {options}")
    assert (result.status, listed in result.err) == (1, True)
    assert not Path("config.yml").exists()


def test_a_terminal_gets_menus(cli, monkeypatch):
    controller, terminal = os.openpty()
    os.write(controller, b"1\n2\n")
    with open(terminal) as keyboard, open(controller), monkeypatch.context() as patch:
        patch.setattr("sys.stdin", keyboard)
        patch.setattr("sys.stderr.isatty", lambda: True)
        patch.setattr("vllm_tune.cli.console.wrap", lambda text, *_: text)
        assert cli("convert --api-base catalogue --model mod --strategy single_node_tp").status == 0
    assert "--model org/Model --hardware xeon6" in Path("config.yml").read_text()


def test_the_host_chooses_the_hardware(cli):
    cli(CONVERT, "--host-file", host_file())
    assert "on xeon6" in Path("config.yml").read_text()


def test_a_feature_takes_the_first_mode_that_the_hardware_supports(cli):
    cli(f"{CONVERT} --hardware h100 --feature spec_decoding")
    assert read_config()["speculative-config"]["method"] == "ngram"
    assert cli(f"{CONVERT} --hardware h100 --feature spec_decoding:mtp").status == 3


def test_a_recipe_for_a_later_release_is_a_skip(cli):
    result = cli(f"{CONVERT} --hardware h100 --vllm-version 0.26.0 --validation-result-out v.json")
    assert result.status == 3
    recorded = json.loads(Path("v.json").read_text())
    assert (recorded["status"], recorded["reason_code"]) == ("SKIP", "VLLM_TOO_OLD")


@pytest.mark.parametrize("link", ["/../secret.json", "http://127.0.0.1:1/x.json", "/link.json"])
def test_links_cannot_leave_the_catalogue(cli, link):
    Path("catalogue/link.json").symlink_to(Path(write("secret.json", {})).absolute())
    write("catalogue/models.json", [{"hf_id": "org/Model", "json": link}])
    for command in (CONVERT, "recipes mirror org/Model -o copy --api-base catalogue"):
        assert "the catalogue" in cli(command).err
    assert not Path("copy").exists()


def test_http_is_revalidated_and_the_cache_stands_in_when_it_is_down(cli):
    pages, statuses = catalogue_pages(), []

    def answer(request):
        statuses.append(304 if request.headers["If-None-Match"] == "v1" else 200)
        return statuses[-1], {"ETag": "v1"}, json.dumps(pages[request.path]) * (statuses[-1] == 200)

    with web_server(answer) as url:
        url = url.replace("//", "//me:hunter2@")
        command = f"convert --model org/Model --hardware xeon6 --api-base {url}"
        assert cli(command).status == cli(command).status == 0
    assert statuses == [200] * 3 + [304] * 3
    offline = cli(command)
    assert (offline.status, "using the cached copy" in offline.err) == (0, True)
    assert "hunter2" not in f"{offline} {snapshot()}"


def test_an_unreachable_catalogue_falls_back_to_a_bundled_recipe_or_fails(cli):
    with web_server(lambda _: (503, {}, "")) as url:
        found = cli(f"convert --model qwen/qwen3-8b --hardware h100 --api-base {url}")
        missing = cli(f"convert --model org/Model --hardware h100 --api-base {url}")
    assert (found.status, "bundled recipe qwen3-8b-h100" in found.err) == (0, True)
    assert (missing.status, "--no-recipe" in missing.err) == (1, True)


@pytest.mark.parametrize(
    ("status", "chunk", "cause"),
    [
        (200, "x" * 65536, "larger than"),
        (200, " ", "cannot reach"),
        (302, "x" * 65536, "Redirects"),
    ],
    ids=["flood", "trickle", "redirect"],
)
def test_an_endless_reply_is_cut_off(cli, monkeypatch, status, chunk, cause):
    monkeypatch.setattr(http, "DEADLINE_S", 0.3 if chunk == " " else 30)
    with web_server(lambda _: (status, {"Location": "/"}, itertools.repeat(chunk))) as url:
        assert cause in cli("convert", f"{url}/r.json").err


def test_search_and_show(cli):
    found = cli("recipes search the model --api-base catalogue --format json").json
    assert found["models"] == [{"id": "org/Model", "title": "The Model"}]
    shown = cli("recipes show org/model --hardware h100 --api-base catalogue --format json").json
    assert shown["strategies"] == ["single_node_tp", "multi_node_tp"]
    assert "spec_decoding:ngram" in cli("recipes show org/model --api-base catalogue").out


def test_a_mirror_works_as_a_catalogue_and_grows(cli):
    for model in ("org/Model", "org/Model-FP8"):
        assert cli(f"recipes mirror {model} -o copy --api-base catalogue").status == 0
    assert len(json.loads(Path("copy/models.json").read_text())) == 2
    command = "convert --api-base copy --model org/Model --hardware h100 --strategy multi_node_tp"
    assert cli(command).status == 0


@pytest.mark.parametrize("name", bundled.paths())
def test_each_bundled_recipe_is_sized_with_no_network(cli, name):
    target = ["--gpu", "h100"] if name.endswith("h100") else ["--host-file", host_file(nodes=2)]
    result = cli(f"convert {name} --format json", *target)
    assert result.json["processes"][0]["predicted"]["max_concurrency"] > 1
