"""The manual, the examples and the generated references say what the product does."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, write

from vllm_tune.cli.main import COMMANDS, build_parser

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def commands_in(text):
    lines = text.replace("\\\n", " ").splitlines()
    found = (re.search(r"(?:^ *|bin/)vllm-tune (.*)", line) for line in lines)
    return [shlex.split(match[1]) for match in found if match]


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_the_commands_on_a_page_work(cli, real_catalogue, page):
    shutil.copytree(ROOT / "examples/deployment-repo", ".", dirs_exist_ok=True)
    write("server.log", "Resolved architecture: Qwen3\nApplication startup complete.\n")
    text = page.read_text()
    # A page may show a file that its commands then use.
    for name, content in re.findall(
        r"`([\w.]+\.(?:yml|sh))`[^`]*(?:`[^`\n]+`[^`]*)?```(?:yaml|bash)\n(.*?)```", text, re.DOTALL
    ):
        if not Path(name).exists():
            write(name, content)
    for words in commands_in("".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))):
        if words[0] == "serve" or "--url" in words:  # these need a server
            assert build_parser(words[0]).parse_args(words)
        else:
            result = cli("", *words)
            assert result.status == 0, (words, result.err)


def test_the_readme_shows_what_its_commands_print(cli):
    shown = re.findall(r"```sh\n([^`]*)```\n\n```text\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    assert len(shown) == 2
    for command, output in shown:
        assert cli("", *commands_in(command)[0]).out == output


@each_page
def test_the_links_on_a_page_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example_that_parses(cli, command):
    examples = cli(f"{command} --help").out.rpartition("\nexample")[2]
    assert f"vllm-tune {command}" in examples
    for words in commands_in(examples):
        assert build_parser(command).parse_args(words)


def test_the_rule_reference_is_current():
    subprocess.run([sys.executable, ROOT / "scripts/update-rule-reference", "rules.md"], check=True)
    assert Path("rules.md").read_text() == (ROOT / "docs/rules.md").read_text()


def test_the_example_repository_is_current(cli):
    result = cli("convert --check --manifest", ROOT / "examples/deployment-repo/vllm-tune.yml")
    assert result.out == "Up to date.\n"
