"""Kubernetes objects for a plan, in a folder that is also a Kustomize base."""

from vllm_tune.deploy.kubernetes.workloads import render_kubernetes

__all__ = ["render_kubernetes"]
