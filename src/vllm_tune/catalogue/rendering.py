"""Turn one of the catalogue's renderings into the processes that it describes."""

import itertools
from collections.abc import Iterator, Sequence

from vllm_tune.catalogue.command import helper_arguments, marked, read_command
from vllm_tune.catalogue.recipe import Document, Helper, JsonFile, Recipe, Server
from vllm_tune.errors import CannotRunError
from vllm_tune.formats.shell import check_variables
from vllm_tune.settings.argv import serve_position
from vllm_tune.settings.placeholders import map_text, mark, placeholder


def read_rendering(rendering: Document, label: str) -> Recipe:
    readers = {
        "single_node": _single_node,
        "multi_node": _multi_node,
        "pd_cluster": _prefill_decode,
        "kv_store_lb": _kv_store,
    }
    kind = rendering.text("deploy_type") or "single_node"
    if kind not in readers:
        raise CannotRunError(
            f"{rendering.name} has deploy_type {kind}, which we do not know",
            f"Choose a strategy of type {', '.join(readers)}, or upgrade vllm-tune.",
            "unknown-deploy-type",
        )
    blank = Recipe(
        label,
        (),
        hardware=rendering.text("hardware").lower(),
        image=rendering.text("docker_image"),
        min_versions=tuple(map(rendering.text, ("min_vllm_version", "kv_min_vllm_version"))),
        model_config=rendering.section("model_config").values or None,
        checkpoint_bytes=rendering.number("checkpoint_bytes", 1 << 50) or None,
    )
    return readers[kind](rendering, blank)


def _env(document: Document) -> dict[str, str]:
    values = document.section("env").values
    env = {str(name): mark(document.scalar("env", value)) for name, value in values.items()}
    check_variables(env, document.name)
    return env


def _arguments(document: Document, key: str, words: object) -> tuple[str, ...]:
    command = Document({key: words}, document.name).words(key)
    if not (position := serve_position(command)):
        raise document.wrong(key, "a list that starts with vllm, serve")
    return marked(command[position[1] :])


def _server(document: Document, prefix: str = "") -> Server:
    if f"{prefix}argv" not in document.values and (command := document.text(f"{prefix}command")):
        server = read_command(command, document.name)
        return server._replace(env={**_env(document), **server.env})
    key = f"{prefix}argv"
    return Server(argv=_arguments(document, key, document.values.get(key)), env=_env(document))


def _helper(rendering: Document, name: str, machine: str) -> Helper | None:
    if not (section := rendering.section(name)):
        return None
    argv = helper_arguments(section.text("command"), rendering.name)
    return Helper(name, argv, machine, section.text("install"))


def _single_node(rendering: Document, recipe: Recipe) -> Recipe:
    return recipe._replace(servers=(_server(rendering),))


def _workers(rendering: Document, prefix: str, head: Server) -> Iterator[tuple[int, Server]]:
    key = f"{prefix}worker_argv"
    listed = rendering.items(f"{key}s") or list(filter(None, [rendering.items(key)]))
    for rank in range(1, max(len(listed) + 1, rendering.number("node_count")) if listed else 0):
        if rank <= len(listed):
            yield rank, head._replace(argv=_arguments(rendering, key, listed[rank - 1]))
        else:
            yield rank, _follower(head, rank, rendering)


def _multi_node(rendering: Document, recipe: Recipe) -> Recipe:
    head = _server(rendering, "head_")._replace(name="head", group="head", machine="node 1")
    workers = (
        worker._replace(name=f"worker-{rank}", machine=f"node {rank + 1}")
        for rank, worker in _workers(rendering, "", head)
    )
    return recipe._replace(servers=(head, *workers))


def _value_after(argv: Sequence[str], flag: str) -> str:
    return next((value for word, value in itertools.pairwise(argv) if word == flag), "")


def _follower(first: Server, rank: int, document: Document) -> Server:
    """The server on a role's later node. vLLM takes the last of a repeated flag."""
    local_ranks = _value_after(first.argv, "--data-parallel-size-local")
    if _value_after(first.argv, "--nnodes"):
        extra = ["--node-rank", str(rank), "--headless"]
    elif local_ranks.isdecimal():
        extra = ["--data-parallel-start-rank", str(rank * int(local_ranks))]
        # Hybrid load balancing serves on every node; internal balancing only on the first.
        extra += [] if "--data-parallel-hybrid-lb" in first.argv else ["--headless"]
    else:
        raise document.wrong("argv", "given --nnodes or --data-parallel-size-local to span nodes")
    return first._replace(argv=(*first.argv, *extra))


def _prefill_decode(rendering: Document, recipe: Recipe) -> Recipe:
    servers = []
    for role in ("prefill", "decode"):
        section = rendering.section(role)
        first = _server(section)
        # `nodes: 0` puts both roles on one machine, each on half of its GPUs.
        nodes = section.number("nodes")
        machine = f"{role} node 1" if nodes else "one shared node, on half of its GPUs"
        env = {**_env(rendering), **first.env}
        first = first._replace(name=role, group=role, role=role, env=env, machine=machine)
        servers.append(first)
        for rank in range(1, nodes):
            follower = _follower(first, rank, section)
            if "--headless" not in follower.argv:  # it opens a side channel on its own address
                head, own = (placeholder(f"{role.upper()}_NODE_{n}") for n in (1, rank + 1))
                follower = follower._replace(env={k: v.replace(head, own) for k, v in env.items()})
            name, machine = f"{role}-worker-{rank}", f"{role} node {rank + 1}"
            servers.append(follower._replace(name=name, machine=machine))
    router = _helper(rendering, "router", "any machine that reaches both roles")
    return recipe._replace(servers=tuple(servers), router=router)


def _kv_store(rendering: Document, recipe: Recipe) -> Recipe:
    first = _server(rendering, "vllm_")
    workers = list(_workers(rendering, "vllm_", first))
    servers = []
    for number in range(1, max(rendering.number("instances", 64), 1) + 1):
        name = f"instance-{number}"
        # The rendering shows the first instance; each other one gathers at its own address.
        shown, own = (placeholder(f"VLLM_INSTANCE_{n}") for n in (1, number))
        for rank, server in [(0, first), *workers]:
            servers.append(
                server._replace(
                    argv=tuple(word.replace(shown, own) for word in server.argv),
                    name=f"{name}-worker-{rank}" if rank else name,
                    group=name,
                    machine=f"instance {number}, node {rank + 1}",
                )
            )
    configs = {
        "MOONCAKE_CONFIG_PATH": (rendering.section("mooncake_config"), [s.name for s in servers]),
        "MOONCAKE_STORE_CONFIG_PATH": (rendering.section("store").section("config"), ["store"]),
    }
    stores = (
        _helper(rendering, "master", "any machine that every instance reaches"),
        _helper(rendering, "store", "each machine that lends its memory"),
    )
    return recipe._replace(
        servers=tuple(servers),
        stores=tuple(filter(None, stores)),
        router=_helper(rendering, "router", "any machine that reaches every instance"),
        json_files=tuple(
            JsonFile("mooncake.json", variable, map_text(mark, config.values), tuple(processes))
            for variable, (config, processes) in configs.items()
            if config
        ),
        install=rendering.text("vllm_install"),
    )
