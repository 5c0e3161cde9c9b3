"""A pod's volumes: the cache, and whatever its config names."""

import contextlib
import posixpath
import re
from dataclasses import dataclass, field

from vllm_tune.deploy.deployment import CACHE, Deployment
from vllm_tune.deploy.kubernetes.objects import Object, named
from vllm_tune.deploy.paths import Kind, NamedPath
from vllm_tune.documents.text import read_text
from vllm_tune.errors import TuneError
from vllm_tune.settings.ranks import Layout
from vllm_tune.settings.secrets import secrets_in
from vllm_tune.units import GIB, ceil_div, round_up

# A ConfigMap holds 1 MiB in all, and `kubectl apply` copies it into a 256 KiB annotation.
LARGEST_EMBEDDED_BYTES = 100_000
EMBEDDED_SUFFIXES = (".jinja", ".jinja2", ".j2", ".py", ".txt", ".json", ".yaml", ".yml")
COMPILE_CACHE_GIB, CLAIM_STEP_GIB, UNKNOWN_WEIGHTS_GIB = 10, 10, 100


def cache_claim(deployment: Deployment) -> Object:
    """One claim for every pod, so that the model is downloaded once."""
    is_shared = deployment.replicas * len(deployment.plan.processes) > 1
    ranks, gpu = Layout.of(deployment.plan.processes[0].launch).ranks, deployment.gpu
    most_bytes = gpu.memory_bytes * ranks if gpu else UNKNOWN_WEIGHTS_GIB * GIB
    # Room for the next revision beside this one.
    weights_bytes = 2 * deployment.weights_bytes if deployment.weights_bytes else most_bytes
    size = round_up(ceil_div(weights_bytes, GIB) + COMPILE_CACHE_GIB, CLAIM_STEP_GIB)
    spec = {
        "accessModes": ["ReadWriteMany" if is_shared else "ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{size}Gi"}},
    }
    # A claim's access mode cannot be changed, so each mode has a name of its own.
    name = f"{deployment.name}-shared-cache" if is_shared else f"{deployment.name}-cache"
    return named("v1", "PersistentVolumeClaim", name, spec=spec)


@dataclass
class Storage:
    """Each path is mounted where the config names it, so the config stays as it is."""

    deployment: Deployment
    config_map: str
    volumes: dict[str, Object] = field(default_factory=dict)
    mounts: list[Object] = field(default_factory=list)
    # Files to add to the ConfigMap, by key.
    embedded: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        claim = cache_claim(self.deployment)["metadata"]["name"]
        self.volumes["cache"] = {"persistentVolumeClaim": {"claimName": claim}}
        self.mounts.append({"name": "cache", "mountPath": CACHE})

    def provide(self, path: NamedPath) -> None:
        name = self.deployment.name
        place = re.sub(r"^(/|\.\./)+", "", posixpath.normpath(path.written))
        key = re.sub(r"[^\w.-]", "-", place, flags=re.ASCII)
        if path.kind is Kind.CACHE:
            self.mounts.append({"name": "cache", "mountPath": path.inside, "subPath": path.key})
        elif path.kind is Kind.FOLDER:
            claim = {"persistentVolumeClaim": {"claimName": f"{name}-models"}}
            self._mount("models", claim, path, place)
            self.notes.append(
                f"{path}. Pods need a volume claim {name}-models that holds it as {place}."
            )
        elif path.kind is Kind.SECRET:
            self._mount("keys", {"secret": {"secretName": f"{name}-keys", "items": []}}, path, key)
            self.volumes["keys"]["secret"]["items"].append({"key": key, "path": key})
            self.notes.append(f"{path}. Pods need a Secret {name}-keys that holds it as {key}.")
        elif path.kind is Kind.FILE and (text := _embeddable(path)):
            self.embedded[f"file-{key}"] = text
            self._mount("embedded", {"configMap": {"name": self.config_map}}, path, f"file-{key}")
        elif path.kind is Kind.FILE:
            self._mount("files", {"configMap": {"name": f"{name}-files", "items": []}}, path, key)
            self.volumes["files"]["configMap"]["items"].append({"key": key, "path": key})
            self.notes.append(
                f"{path}, which is missing here or cannot be embedded. "
                f"Pods need a ConfigMap {name}-files that holds it as {key}."
            )
        elif path.kind is Kind.OTHER:
            self.notes.append(f"{path}, which is not mounted. If it must be, add it in an overlay.")

    def _mount(self, volume: str, source: Object, path: NamedPath, sub_path: str) -> None:
        self.volumes.setdefault(volume, source)
        self.mounts.append(
            {"name": volume, "mountPath": path.inside, "subPath": sub_path, "readOnly": True}
        )


def _embeddable(path: NamedPath) -> str | None:
    """The file's text, if it is small and holds no secret."""
    if path.found and path.found.suffix.lower() in EMBEDDED_SUFFIXES:
        with contextlib.suppress(TuneError, OSError):
            if path.found.stat().st_size <= LARGEST_EMBEDDED_BYTES:
                text = read_text(path.found)
                return None if secrets_in(text) else text
    return None
