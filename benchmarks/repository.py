"""Time `check` on made-up repositories: of mixed files, and of one file full of ignore comments.

python benchmarks/repository.py
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import save

SAMPLES = sorted(Path(__file__).parent.parent.glob("tests/launches/samples/*"))
CONFIG = "model: org/model\nmax-model-len: 8192\ntensor-parallel-size: 2\n"
FOREIGN = {
    "main.py": "import os\n\n\ndef main():\n    return os.getcwd()\n" * 20,
    "README.md": "Start it with `vllm serve`.\n" * 40,
    "config.yml": "host: db\nport: 5432\nuser: app\npool:\n  size: 10\n",
    "web.yaml": "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - image: nginx\n" * 5,
    "build.sh": "#!/bin/sh\nset -e\nmake all\n" * 10,
    "Dockerfile": "FROM debian\nRUN apt-get update\n",
    "data.json": '{"rows": [1, 2, 3]}\n' * 50,
    "settings.toml": "[tool]\nname = 'x'\n",
    "values.yaml": "replicas: 2\nimage: {repository: redis, tag: '7'}\n",
}
RUNS = 3


def mixed(root: Path, files: int) -> None:
    """One file in ten has a launch: a config, or one of the formats that the tests have."""
    for number in range(files // 10):
        folder = root / f"service-{number}"
        (folder / "llm").mkdir(parents=True)
        for name, text in FOREIGN.items():
            (folder / name).write_text(text)
        sample = SAMPLES[number // 2 % len(SAMPLES)]
        name, text = (sample.name, sample.read_text()) if number % 2 else ("config.yml", CONFIG)
        (folder / "llm" / name).write_text(text.replace("org/model", f"org/model-{number}"))


def silenced(root: Path, comments: int) -> None:
    lines = (
        f"export VLLM_NO_{n}=1  # vllm-tune: ignore unknown-variable\n" for n in range(comments)
    )
    (root / "config.yml").write_text(CONFIG)
    (root / "env.sh").write_text("".join(lines))


def cpu_seconds(root: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "vllm_tune", "check", str(root)]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert "Checked" in output and "unreadable" not in output, output[-500:]
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


results = {}
for make, sizes in ((mixed, (5000, 20000)), (silenced, (400, 1600))):
    for size in sizes:
        with tempfile.TemporaryDirectory() as name:
            make(Path(name), size)
            results[f"{make.__name__} {size}"] = round(
                min(cpu_seconds(Path(name)) for _ in range(RUNS)), 2
            )
print(results)
save("repository", results)
