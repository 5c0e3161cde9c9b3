"""Damaged copies of the samples give a result or one of our errors, and an edit rereads."""

import contextlib
import os
import random
from pathlib import Path

import pytest

from vllm_tune import check, convert
from vllm_tune.errors import TuneError

SAMPLES = sorted(Path(__file__).with_name("samples").iterdir())
SPLINTERS = [
    *"'\"`\\$#&|;:,-=*!<>(){}[] \t\n\r\0\xa0\u2028\ufdd0\ufdd1\ufdd2é²",
    *("${", "$(", "$((", "<<E\n", "&a ", "*a", "<<: ", "!!x ", "? ", "---\n", "{{ .x }}", "null"),
    *("--config ", "--", "if ", "fi", "case ", "for ", "f() ", "eval ", ". ", "local ", "9" * 30),
]
ROUNDS = int(os.getenv("FUZZ_ROUNDS", "30"))


def damaged(text, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text))
        end, other = start + rng.choice([0, 0, 1, 5, 30]), rng.randrange(len(text))
        text = text[:start] + rng.choice([*SPLINTERS, "", text[other : other + 25]]) + text[end:]
    return text


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_no_damage_gives_a_traceback(sample):
    rng, path, edited = random.Random(sample.name), Path(sample.name), 0
    for _ in range(ROUNDS):
        path.write_bytes(damaged(sample.read_text(), rng).encode())
        with contextlib.suppress(TuneError):
            convert(source=path, output="out", check=True)
        before = check(paths=[path], fix=True, vllm_version="0.28.0").launches
        with contextlib.suppress(TuneError):
            convert(source=path, in_place=True, set={"seed": 7}, env={"OMP_NUM_THREADS": 2})
            edited += 1
            assert check(paths=[path]).launches == before
    assert edited
