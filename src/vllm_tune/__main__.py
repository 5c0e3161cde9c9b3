import sys

from vllm_tune.cli.main import run_program

sys.exit(run_program())
