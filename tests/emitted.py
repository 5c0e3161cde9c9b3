"""Read the Kubernetes files that a test wrote."""

from pathlib import Path

import yaml


def objects(path="kubernetes.yml"):
    return {
        (o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(Path(path).read_text())
    }


def templates(workload):
    """The pod templates of any object."""
    spec = workload.get("spec", {})
    group = spec.get("leaderWorkerTemplate", spec)
    return [group[key] for key in ("template", "leaderTemplate", "workerTemplate") if key in group]


def pod_spec(name="a", path="kubernetes.yml"):
    return objects(path)["Deployment", name]["spec"]["template"]["spec"]


def container(name="a", path="kubernetes.yml"):
    (only,) = pod_spec(name, path)["containers"]
    return only
