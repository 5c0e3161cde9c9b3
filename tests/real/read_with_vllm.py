"""Run in vLLM's Python: print the settings that its CLI reads from each JSON list on stdin."""

import contextlib
import json
import re
import sys

with contextlib.redirect_stdout(sys.stderr):
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms.current_platform = CpuPlatform()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # Through the top-level parser, as `vllm` does: the sub-parser alone would keep `key: false`.
    cli = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(cli.add_subparsers())


def comparable(value):
    text = json.dumps(value, default=repr, sort_keys=True)
    return re.sub(r"[0-9a-f-]{36}| at 0x\w+", "", text)  # fresh ids and addresses


def read(words):
    with contextlib.redirect_stdout(sys.stderr), contextlib.suppress(SystemExit, Exception):
        values = vars(cli.parse_args(["serve", *words]))
        values["model"] = values.pop("model_tag") or values["model"]
        del values["config"]
        return {key: comparable(value) for key, value in values.items()}
    return None


print(json.dumps([read(words) for words in json.load(sys.stdin)]))
