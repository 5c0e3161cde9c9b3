"""Which container image a deployment runs."""

import re
from typing import NamedTuple

from vllm_tune.deploy.deployment import Deployment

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
    notes: tuple[str, ...] = ()


def choose_image(deployment: Deployment) -> Image:
    """The user's, else the source's. vLLM's own `latest` is pinned to the target release."""
    if deployment.chosen_image:
        return Image(deployment.chosen_image)
    plan, release = deployment.plan, _release_image(deployment)
    # Some recipes give the whole `docker pull` command.
    *_, named = ["", *(plan.processes[0].launch.image or plan.recipe.image).split()]
    repository, _, tag = named.removeprefix("docker.io/").partition(":")
    is_official = repository in REPOSITORIES.values()
    if not named or named == release:
        return Image(release)
    if is_official and repository != REPOSITORIES[deployment.platform]:
        return Image(release, (f"{named} is for other hardware, so the image is {release}.",))
    if is_official and tag in LATEST_TAGS:
        return Image(release, (f"{named} moves, so the image is pinned to {release}.",))
    version = re.match(r"v(\d+\.\d+\.\d+)", tag) if is_official else None
    if version and version[1] == plan.table.label:
        return Image(named)
    note = (
        f"The image is the source's own, {named}, and the config was checked for vLLM "
        f"{plan.table.label}. If they differ, add --vllm-version, or --image {release}."
    )
    return Image(named, (note,))


def _release_image(deployment: Deployment) -> str:
    image = f"{REPOSITORIES[deployment.platform]}:v{deployment.plan.table.label}"
    if deployment.platform != "cpu":
        return image
    is_arm = deployment.cpu_host and deployment.cpu_host.architecture == "aarch64"
    return f"{image}-arm64" if is_arm else f"{image}-x86_64"


def working_folder(deployment: Deployment) -> str:
    """Where a container starts if its config has relative paths."""
    return ROCM_EXAMPLES_FOLDER if deployment.platform == "rocm" else EXAMPLES_FOLDER
