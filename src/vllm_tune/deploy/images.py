"""Which container image a deployment runs."""

import re
from typing import NamedTuple

from vllm_tune.deploy.deployment import Deployment, drain_notes
from vllm_tune.settings.release import Version, require_version

REPOSITORIES = {
    "cuda": "vllm/vllm-openai",
    "rocm": "vllm/vllm-openai-rocm",
    "xpu": "vllm/vllm-openai-xpu",
    "cpu": "vllm/vllm-openai-cpu",
}
LATEST_TAGS = ("", "latest", "latest-x86_64", "latest-arm64")
# The folder that holds `examples/`. The ROCm image starts one above it.
EXAMPLES_FOLDER, ROCM_EXAMPLES_FOLDER = "/vllm-workspace", "/app/vllm"


class Image(NamedTuple):
    name: str
    # The one in an official image's tag, and else the target.
    release: Version
    notes: tuple[str, ...]


def choose_image(deployment: Deployment) -> Image:
    """The user's, else the source's. vLLM's own `latest` is pinned to the target release."""
    chosen, plan = deployment.chosen_image, deployment.plan
    name, note = (chosen, None) if chosen else _source_image(deployment)
    release = _release_of(name) or plan.table.version
    notes = filter(None, [note, *drain_notes(plan.processes[0].launch, release)])
    return Image(name, release, tuple(notes))


def _source_image(deployment: Deployment) -> tuple[str, str | None]:
    """With a note, if the user might expect another."""
    plan, release = deployment.plan, _release_image(deployment)
    # Some recipes give the whole `docker pull` command.
    *_, named = ["", *(plan.processes[0].launch.image or plan.recipe.image).split()]
    repository, _, tag = named.removeprefix("docker.io/").partition(":")
    is_official = repository in REPOSITORIES.values()
    if not named or named == release:
        return release, None
    if is_official and repository != REPOSITORIES[deployment.platform]:
        return release, f"{named} is for other hardware, so the image is {release}."
    if is_official and tag in LATEST_TAGS:
        return release, f"{named} moves, so the image is pinned to {release}."
    if _release_of(named) == plan.table.version:
        return named, None
    return named, (
        f"The image is the source's own, {named}, and the config was checked for vLLM "
        f"{plan.table.label}. If they differ, add --vllm-version, or --image {release}."
    )


def _release_of(image: str) -> Version | None:
    """Under any registry, since clusters pull through mirrors."""
    tag = re.search(r"(?:^|/)vllm-openai[\w-]*:v(\d+\.\d+\.\d+)", image)
    return require_version(tag[1]) if tag else None


def _release_image(deployment: Deployment) -> str:
    image = f"{REPOSITORIES[deployment.platform]}:v{deployment.plan.table.label}"
    if deployment.platform != "cpu":
        return image
    is_arm = deployment.cpu_host and deployment.cpu_host.architecture == "aarch64"
    return f"{image}-arm64" if is_arm else f"{image}-x86_64"


def working_folder(deployment: Deployment) -> str:
    """Where a container starts if its config has relative paths."""
    return ROCM_EXAMPLES_FOLDER if deployment.platform == "rocm" else EXAMPLES_FOLDER
