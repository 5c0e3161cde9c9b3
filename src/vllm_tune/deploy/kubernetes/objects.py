"""The shapes that several kinds of object share."""

from typing import Any, NamedTuple

from vllm_tune.deploy.plan import Process

Object = dict[str, Any]
NAME_LABEL = "app.kubernetes.io/name"


class Role(NamedTuple):
    """The servers of one replica, the leader first."""

    name: str
    processes: list[Process]

    @property
    def spans_nodes(self) -> bool:
        return len(self.processes) > 1

    def service(self, index: int = 0) -> str:
        # A LeaderWorkerSet makes a headless Service under its own name.
        own_name = f"{self.name}-api" if self.spans_nodes else self.name
        return f"{own_name}-{index}" if index else own_name


def named(api: str, kind: str, name: str, **body: Any) -> Object:
    metadata = {"name": name, "labels": {NAME_LABEL: name}}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **body}


def selecting(name: str) -> Object:
    return {"matchLabels": {NAME_LABEL: name}}
