"""Show this host's CPUs, memory, limits and GPUs, or save them to plan from elsewhere.

examples:
  vllm-tune detect
  vllm-tune detect -o host.json"""

import argparse
import json
import re
from pathlib import Path

from vllm_tune.cli import console, options
from vllm_tune.documents.text import read_json
from vllm_tune.errors import TuneError
from vllm_tune.formats.writer import write_all
from vllm_tune.hardware.accelerators import hardware_ids
from vllm_tune.hardware.detect import detect_host
from vllm_tune.hardware.host import Host
from vllm_tune.hardware.host_file import to_document
from vllm_tune.units import format_ids, gib


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="save the facts for --host-file")
    parser.add_argument("--sysroot", metavar="DIR", default="/", help="read DIR/sys and DIR/proc")
    parser.add_argument("--force", action="store_true", help="overwrite a file that is not ours")
    options.add_format(parser)


def run(args: argparse.Namespace) -> int:
    host = detect_host(args.sysroot)
    document = to_document(host)
    if args.output:
        path = Path(args.output)
        if path.is_file() and path.stat().st_size and not args.force and not _is_host_file(path):
            raise TuneError(
                f"{path} exists, and is not a host file", "Use --force to overwrite it."
            )
        # Lists of ids stay on one line each.
        text = re.sub(
            r"\[[\d\s,]+\]", lambda m: json.dumps(json.loads(m[0])), json.dumps(document, indent=2)
        )
        write_all({path: text + "\n"})
        console.note(f"Saved {path}. Plan for this host with --host-file {path}")
    if args.format == "json":
        console.print_json(document)
    else:
        console.table(_rows(host), indent="")
    return 0


def _is_host_file(path: Path) -> bool:
    try:
        return "numa_nodes" in read_json(path)
    except TuneError:
        return False


def _rows(host: Host) -> list[tuple[str, str]]:
    limit = gib(host.memory_limit_bytes) if host.memory_limit_bytes else "none"
    sets = "unknown" if host.instruction_sets is None else ", ".join(host.instruction_sets)
    counts = f"{host.sockets} socket(s), {host.physical_cores} cores, {host.logical_cpus} threads"
    rows = [
        ("CPU", f"{host.cpu_model or host.architecture}: {counts}"),
        ("Instructions", sets or "none that vLLM uses"),
        ("Allowed CPUs", format_ids(host.allowed_cpus)),
        ("CPU quota", f"{host.cpu_quota:g}" if host.cpu_quota else "none"),
        (
            "Memory limit",
            limit + (", which vLLM cannot see" if host.memory_limit_is_nested else ""),
        ),
        ("/dev/shm", gib(host.shm_bytes) if host.shm_bytes is not None else "unknown"),
    ]
    for node in host.numa_nodes or host.memory_nodes:
        memory = f"{gib(node.available_bytes)} available of {gib(node.memory_bytes)}"
        use = (
            f"{len(host.cores_of(node))} usable cores"
            if node in host.usable_nodes
            else "not usable"
        )
        rows.append((f"Node {node.id}", f"{memory}, {use}"))
    for index, gpu in enumerate(host.accelerators):
        rows.append(
            (f"GPU {index}", f"{gpu.name}: {gib(gpu.memory_bytes)}, {gib(gpu.used_bytes)} in use")
        )
    ids = hardware_ids(host, host.accelerators)
    return [*rows, ("Hardware id", ids[bool(host.accelerators)])]
