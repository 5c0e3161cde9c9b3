"""Shell text means what bash says: generated scripts, run against a stand-in `vllm`."""

import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import read_config, sourced, web_server, write

from vllm_tune.documents.traced import Unsplit
from vllm_tune.formats.launches.survey import survey
from vllm_tune.formats.scripts import render_env
from vllm_tune.formats.shell import quote
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.placeholders import UNKNOWN, is_deferred

STAND_IN = """#!/bin/sh
printf '[%s]' "$@" "${A-unset}" "${B-unset}" "${C-unset}" "${N-unset}" >>"$SEEN"; echo >>"$SEEN"
"""
VALUES = r"""
x ¦ 'a b' ¦ "c  d" ¦ a\ b ¦ "" ¦ ~/hf ¦ '~/no' ¦ a:~/b ¦ $A ¦ "$A" ¦ "$B/$C/d" ¦ $A/b/$C/d ¦ ${A}s
'$A' ¦ "\$A \"q\" \\ \x" ¦ $'t\tb\'' ¦ "it's" ¦ ${A:-0,1} ¦ "${B:-$A z}" ¦ ${C:+--on "$A"}
${NOPE:-0,1} ¦ "${OUTER:-d}" ¦ "${EMPTY-d}" ¦ "${EMPTY:-"d e"}" ¦ "$OUTER" ¦ "$(echo hi)"
"`echo tick`" ¦ "$(echo "$A" | tr a-z A-Z)" ¦ $((N * 2 + 1)) ¦ $(($N / 2)) ¦ ${A%/*} ¦ ${B##*/}
${A//a/b} ¦ ${#A} ¦ '{"k": [1, 2]}' ¦ "{\"k\":\"$A\"}" ¦ é“ü” ¦ a#b ¦ "${L[0]}" ¦ "${#L[@]}"
"${L[*]}" ¦ ${A^^} ¦ "${C:=set}" ¦ "${A:+y}" ¦ "${A-d}" ¦ "${B+y}"
"""
WORDS = r"""
"${L[@]}" ¦ ${L[@]} ¦ "$@" ¦ {"a":1,"b":2} ¦ v{1..3} ¦ </dev/null ¦ 2>&1 ¦ >log ¦ --k=$B ¦ `# why`
"""
TESTS = r"""
true ¦ false ¦ [ -n "$A" ] ¦ [ -z "$B" ] ¦ [ "$A" = x ] ¦ [[ $A == a* ]] ¦ [ "$N" -gt 2 ] ¦ ! true
[[ -n $C && $N -le 4 ]] ¦ (( N > 3 )) ¦ test "$C" != "" ¦ [ -f nothing ] ¦ [ ! -z "$A" ]
"""
WRAPPERS = ["", "", "exec ", "nohup ", "env C=w ", "env -u A ", "nice -n 1 env B=z ", "A=p B=$A "]


def choices(text):
    return [item.strip() for line in text.strip().split("\n") for item in line.split(" ¦ ")]


def statement(rng, depth=0):
    name, value, test = rng.choice("ABC"), rng.choice(choices(VALUES)), rng.choice(choices(TESTS))
    plain = [
        f"{name}={value}",
        f"export {name}={value}",
        f"export {name}",
        f"{name}+={value}",
        f"unset {name}; {name}=",
        f"L+=({value} --more)",
        f"export N={rng.randrange(9)}",
        f"export {name}={value} B=$A",
        "set -a",
        f"{name}=$(cat <<END\n$A \"q\" 'r' \\$B \\x ${{C:-d}}\nEND\n)",
        f"{name}=$(cat <<'END'\n$A \\$B\nEND\n)",
    ]
    if depth > 1 or rng.random() < 0.6:
        return rng.choice(plain)
    one, other = statement(rng, depth + 1), statement(rng, depth + 1)
    return rng.choice(
        [
            f"if {test}; then {one}; else {other}; fi",
            f"if false; then :\nelif {test}\nthen\n  {one} # it's this\nfi",
            f"{test} && {{ {one}; }} || {{ {other}; }}",
            f"( {one} )",
            f'case "$A" in x|y) {one};; *b*) ;; *) {other};; esac',
            f"for N in 1 {{2..3}}; do {one}; done",
            f'f{depth}() {{ local C="$1"; {one}; }}; f{depth} {value}',
        ]
    )


def script(rng):
    words = rng.choices(choices(VALUES) + choices(WORDS), k=rng.randrange(5))
    command = "".join(rng.choice([" ", " \\\n  "]) + word for word in words)
    lines = ["#!/bin/bash", "A=a/b B= C= N=4 L=(--x 'y z')"]
    lines += (statement(rng) for _ in range(rng.randrange(5)))
    launch = f"{rng.choice(WRAPPERS)}vllm serve m{command}"
    if rng.random() < 0.1:
        launch = "bash <<END\nB=in\nvllm serve m \"\\$B\" '$N' \\\n \\\\$N\nEND"
    return "\n".join([*lines, launch, ""])


def seen_by_vllm(shell, text):
    Path("seen").write_text("")
    env = {"PATH": f"{os.getcwd()}:/usr/bin:/bin", "SEEN": "seen", "HOME": "/home/me"}
    env |= {"OUTER": "o u", "EMPTY": "", "LC_ALL": "C.UTF-8"}
    subprocess.run([shell, write("run", text)], env=env, stderr=subprocess.DEVNULL)
    return Path("seen").read_text()


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is absent")
def test_generated_scripts_mean_what_bash_says():
    Path(write("vllm", STAND_IN)).chmod(0o755)
    rng, compared, total = random.Random(13), 0, int(os.getenv("SCRIPTS", "250"))
    for text in (script(rng) for _ in range(total)):
        (found,) = survey("run.sh", text).launches
        env = {name: str(variable.value) for name, variable in found.env.items()}
        is_open = any(map(UNKNOWN.search, [*found.words, *env.values()]))
        # Outside quotes, bash would split a value that we do not know.
        is_loose = any(
            isinstance(w, Unsplit) or (is_deferred(w) and re.search("OUTER|d e", w))
            for w in found.words
        )
        if not (is_open or is_loose):
            launch = Launch.of({}, env)
            words = " ".join(map(quote, found.words))
            ours = f'set -- {words}\n{render_env(launch, launch)}vllm serve "$@"'
            assert seen_by_vllm("sh", ours) == seen_by_vllm("bash", text), text
            compared += 1
    assert compared > 0.7 * total


def test_an_expression_in_a_variable_stays_one(cli):
    lines = "HF_HOME=~/hf CUDA_VISIBLE_DEVICES=${X:-0,1} OMP_NUM_THREADS=$(echo 3) vllm serve m"
    assert cli("convert", write("run.sh", lines)).status == 0
    names = ("HF_HOME", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
    assert [sourced(HOME="/h")[name] for name in names] == ["/h/hf", "0,1", "3"]
    assert sourced(HOME="/h", X="5")["CUDA_VISIBLE_DEVICES"] == "5"


@pytest.mark.parametrize(
    "text",
    ["A=$(touch x) vllm serve m", '{"command": "A=`touch x` vllm serve m"}'],
)
def test_a_remote_source_brings_no_expression(cli, text):
    with web_server(lambda _: (200, {}, text)) as url:
        result = cli("convert", f"{url}/source")
    assert (result.status, "touch x" in result.err, os.listdir()) == (1, True, [])


def test_a_recipe_cannot_forge_an_expression(cli):
    recipe = {"argv": ["vllm", "serve", "m"], "env": {"A": "\ufdd2$(touch x)\ufdd1"}}
    cli("convert", write("r.json", recipe))
    assert "$(touch x)" in sourced()["A"]


@pytest.mark.parametrize(
    ("text", "line", "word", "options", "port"),
    [
        ("vllm serve m \\\n --port ${PORT:-8000}", 2, "${PORT:-8000}", "--var PORT=9", 9),
        ("P=$(nproc)\nvllm serve m --port $P", 2, "$(nproc)", "--var P=9", 9),
        ("vllm serve m --port $(nproc)", 1, "$(nproc)", "--set port=9", 9),
        ("vllm serve m --port $1", 1, "$1", "--var 1=9", 9),
        ("vllm serve m --served-model-name a $MORE", 1, "MORE", "--var MORE=--port=9", 9),
        ("P=1\n[ -f x ] && P=2\nvllm serve m --port $P", 3, "$P", "--var P=9", 9),
        ("if [ -f x ]; then\n export A=1\nfi\nvllm serve m", 2, "$A", "--unset A", None),
        ("vllm serve m \\\n -tp 2\n --port 1", 3, "--port", None, None),
        ("#!/bin/sh\nvllm serve m \\\n # why\n --port 1", 4, "--port", None, None),
        ("vllm serve m \\\n --port 1 stray", 2, "stray", None, None),
        (". ./gone.sh\nvllm serve m", 1, "gone.sh", None, None),
        ("export $(cat vars)\nvllm serve m", 1, "cat vars", None, None),
    ],
)
def test_what_cannot_be_carried_over_is_refused_with_its_line_and_word(
    cli, text, line, word, options, port
):
    result = cli("convert", write("run.sh", text))
    assert (result.status, os.listdir()) == (1, ["run.sh"])
    assert f"line {line}:" in result.err and word in result.err
    if options:
        assert cli(f"convert run.sh {options}").status == 0
        assert read_config().get("port") == port


@pytest.mark.parametrize(
    ("text", "env"),
    [
        ("export A=1\nsudo -E B=2 vllm serve m", {"A": "1", "B": "2"}),
        ("export A=1\nsudo B=2 vllm serve m", {"B": "2"}),
        ("numactl -C 0-3 env A=1 vllm serve m", {"A": "1"}),
        ("srun --export=ALL,A=1 vllm serve m", {"A": "1"}),
        ("(venv) me@box:~/x$ A=1 vllm serve m", {"A": "1"}),
        ("# it's so\nA=\u201c1\u201d vllm serve m", {"A": "1"}),
        ("A=1\nvllm serve m", {}),
        ("cd /srv && export A=1\nvllm serve m", {"A": "1"}),
        (". ./vars.sh\nvllm serve m", {"A": "7"}),
        ("C='vllm serve m'\neval A=1 $C", {"A": "1"}),
        ("start() { A=1 vllm serve m; }", {"A": "1"}),
        ("id=$(docker run -d -e A=1 vllm/vllm-openai m --port 1)", {"A": "1"}),
        ("apptainer run --env A=1 vllm.sif m --port 1", {"A": "1"}),
        ('A=1 "${VLLM_BIN:-vllm}" serve m', {"A": "1"}),
        ("ssh box 'A=1 vllm serve m'", {"A": "1"}),
        ('echo "vllm serve x"; pkill -f "vllm serve"; A=1 vllm serve m', {"A": "1"}),
    ],
)
def test_the_variables_that_reach_vllm(cli, text, env):
    write("vars.sh", "export A=7")
    (process,) = cli("convert --format json", write("run.sh", text)).json["processes"]
    assert (process["config"]["model"], process["env"]) == ("m", env)


def test_var_or_launch_picks_one_of_several_launches(cli):
    write("run.sh", 'if [ "$MODE" = a ]; then\n vllm serve a\nelse\n vllm serve b\nfi')
    assert "1 (line 2), 2 (line 4)" in cli("convert run.sh").err
    for options, model in (("--var MODE=a", "a"), ("--launch 2", "b")):
        cli(f"convert run.sh {options}")
        assert read_config() == {"model": model}


def test_a_recipes_literal_block_is_one_command(cli):
    cli("convert", write("r.yml", "command: |\n  vllm serve m\n    --port 1\n    -tp 2\n"))
    assert read_config() == {"model": "m", "port": 1, "tensor-parallel-size": 2}


def test_check_goes_on_past_a_stray_word_and_a_value_known_at_run_time(cli):
    write("run.sh", "vllm serve m stray \\\n -tp ${TP:-2} \\\n --max-modle-len 1")
    found = [(f["line"], f["code"]) for f in cli("check run.sh --format json").json["findings"]]
    assert found == [(1, "broken-command"), (2, "not-evaluated"), (3, "unknown-flag")]
