"""The share of a seeded sample of cosmic-ray's mutants that the tests catch.

Needs `pip install cosmic-ray coverage`. FOLDER gets a copy of the tree, the lines that each
test runs and the verdicts; a run that is started again goes on from those.
"""

import argparse
import functools
import gc
import json
import os
import random
import resource
import shutil
import sys
import time
from collections import defaultdict
from importlib.util import cache_from_source
from pathlib import Path

import coverage
import hypothesis  # noqa: F401 (loaded once, for every fork)
import pytest
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.operators.provider import OperatorProvider

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("src/vllm_tune")
# What is mutated, and the tests that are tried on it first.
TARGETS = {
    "engine/*.py": "tests/engine",
    "engine/speed/*.py": "tests/speed",
    "search/*.py": "tests/search",
    "formats/writer.py": "tests/deploy",
    "formats/sets.py": "tests/deploy",
}
# The other folders are left out for time, which can only lower the share.
SUITE = (*dict.fromkeys(TARGETS.values()), "tests/lint")
# A mutant meets the quickest tests that run its line, up to this much of their traced time.
TESTS_CPU_S, MOST_CPU_S, MOST_BYTES = 20, 30, 4 << 30
CORE = OperatorProvider()
OPERATORS = {name: CORE[name]() for name in CORE if not CORE[name].arguments()}


def mutants(path):
    """The line, operator and occurrence of each, but for those in type annotations."""
    nodes = [n for n in ast_nodes(get_ast(path.read_text())) if n.type not in ("name", "trailer")]
    for name, operator in OPERATORS.items():
        places = ((n, start) for n in nodes for start, _ in operator.mutation_positions(n))
        for occurrence, (node, (line, _)) in enumerate(places):
            if not is_annotation(node):
                yield line, name, occurrence


def is_annotation(node):
    while node.parent:
        before = node.get_previous_sibling()
        if before == "->" or (before == ":" and node.parent.type in ("tfpdef", "annassign")):
            return True
        node = node.parent
    return False


def forked(work, *args):
    """Only children import the package, so each reads the source as it then stands."""
    if not (child := os.fork()):
        os.dup2(os.open("pytest.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        os._exit(work(*args))
    return os.waitpid(child, 0)[1]


class SharedCache:
    """Spares each fork asking transformers for its class defaults again."""

    @pytest.fixture(scope="session", autouse=True)
    @classmethod
    def cache_folder(cls, request, tmp_path_factory):
        (kept := request.config.rootpath.with_name("cache")).mkdir(exist_ok=True)
        (tmp_path_factory.getbasetemp() / "cache").symlink_to(kept)


def trace():
    tracer, seconds = coverage.Coverage(None, include=[f"{PACKAGE}/{t}" for t in TARGETS]), {}

    class Plugin(SharedCache):
        def pytest_runtest_logstart(self, nodeid):
            tracer.switch_context(nodeid)
            self.start = time.process_time()

        def pytest_runtest_logreport(self, report):
            if report.when == "call" and report.passed:
                seconds[report.nodeid] = time.process_time() - self.start

    with tracer.collect():
        pytest.main(["-q", "--tb=short", *SUITE], [Plugin()])
    data = tracer.get_data()
    lines = {os.path.relpath(file): data.contexts_by_lineno(file) for file in data.measured_files()}
    Path("trace.json").write_text(json.dumps({"seconds": seconds, "lines": lines}))
    return 0


def tests_of(path, line, home, traced):
    """A line that only runs on import meets the tests that run any line of its file."""
    lines, seconds = traced["lines"].get(str(path), {}), traced["seconds"]
    tests = set(lines.get(str(line), ())) & seconds.keys()
    tests = tests or set().union(*lines.values()) & seconds.keys()
    tests = tests or {test for test in seconds if test.startswith(home)}
    # Every test function gets a turn before any gets a second.
    turns, order = defaultdict(int), {}
    for test in sorted(tests, key=lambda test: (seconds[test], test)):
        turns[function := test.partition("[")[0]] += 1
        order[test] = seconds[test] * turns[function] ** 0.5 * (1 if test.startswith(home) else 10)
    spent = 0
    return [t for t in sorted(order, key=order.get) if (spent := spent + seconds[t]) < TESTS_CPU_S]


def run(tests):
    last_test = Path("last-test").resolve()  # each test changes the working folder

    class Plugin(SharedCache):
        def pytest_collection_modifyitems(self, items):
            by_id = {item.nodeid: item for item in items}
            items[:] = [by_id[test] for test in tests]

        def pytest_runtest_logstart(self, nodeid):
            last_test.write_text(nodeid)

    resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_S, MOST_CPU_S))
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    files = sorted({test.partition("::")[0] for test in tests})
    return pytest.main(["-qx", "--tb=no", *files], [Plugin()])


@functools.cache
def passes_unmutated(test):
    return forked(run, [test]) == 0


def catcher(path, code, tests):
    """The test that fails or never ends; `import` if none could start."""

    def put(text):
        path.write_text(text)
        Path(cache_from_source(path)).unlink(missing_ok=True)

    original = path.read_text()
    (last_test := Path("last-test")).write_text("import")
    put(code)
    try:
        status = forked(run, tests)
    finally:
        put(original)
    test = last_test.read_text() if status else None
    if test in tests and not passes_unmutated(test):
        return catcher(path, code, [other for other in tests if other != test])
    return test


def judge(seed, size):
    traced = json.loads(Path("trace.json").read_text())
    homes = {path: home for glob, home in TARGETS.items() for path in sorted(PACKAGE.glob(glob))}
    population = [(path, *mutant) for path in homes for mutant in mutants(path)]
    random.Random(seed).shuffle(population)
    gc.freeze()  # or each fork would walk the whole trace
    journal = Path(f"verdicts-{seed}.json")
    verdicts = json.loads(journal.read_text()) if journal.exists() else []
    for path, line, name, occurrence in population[len(verdicts) : size]:
        code = mutate_code(path.read_text(), OPERATORS[name], occurrence)
        caught = catcher(path, code, tests_of(path, line, homes[path], traced))
        place = f"{path.relative_to(PACKAGE)}:{line}"
        verdicts.append({"at": place, "operator": name, "occurrence": occurrence, "caught": caught})
        journal.write_text(json.dumps(verdicts))
        print(place, name, caught or f"SURVIVED {code.splitlines()[line - 1].strip()}")
    survivors = [f"{v['at']} {v['operator']}" for v in verdicts if not v["caught"]]
    counts = {"mutants": len(population), "sample": len(verdicts)}
    return {**counts, "caught": len(verdicts) - len(survivors), "survivors": sorted(survivors)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--size", type=int, default=150)
    options = parser.parse_args()
    if not (tree := options.folder.resolve() / "tree").exists():
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".git", ".v*", ".*_cache"))
        tree.with_name("shared").symlink_to(ROOT.with_name("shared"))
    os.chdir(tree)
    os.environ.update(PYTHONPATH=str(tree / "src"), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    sys.path.insert(0, str(tree / "src"))
    if not Path("trace.json").exists():
        forked(trace)
    print(json.dumps(judge(options.seed, options.size), indent=1))
