"""Installs this project's packages in a task's image."""

import re
from collections.abc import Sequence
from pathlib import Path

import flyte

from .._errors import ConfigError
from .context import is_in_pod

_PACKAGE = re.compile(r"(?P<name>[a-z][a-z0-9]*)(?P<extras>\[[\w, -]+\])?")
_WHEELS_FOLDER = "/opt/flyteplugins-agents"


def agents_image(
    image: flyte.Image, packages: Sequence[str], *, wheels: str | Path | None = None, git: str | None = None
) -> flyte.Image:
    """Return `image` with core and the given packages installed, from wheels or from git.

    They are never installed by name alone, because some of the names belong to another product on PyPI.

    Args:
        image: The image to add to.
        packages: The adapters' short names, and core if it needs extras: `["openai", "core[code-mode]"]`.
        wheels: A folder that has exactly one wheel of each package.
        git: In place of `wheels`, this repository's URL with a tag or a commit: `"https://host/org/repo@COMMIT"`.

    Raises:
        ConfigError: Both or neither of `wheels` and `git` are given, a name or the URL is malformed, or the folder
            does not have exactly one wheel of a package.
    """
    if (wheels is None) == (git is None):
        raise ConfigError("Give either wheels= (a folder) or git= (the repository's URL).")
    extras = {"core": ""}
    for package in [packages] if isinstance(packages, str) else packages:
        if not (found := _PACKAGE.fullmatch(package)):
            raise ConfigError(
                f"{package!r} is not a package's short name. Write NAME or NAME[extras] for flyteplugins-agents-NAME."
            )
        extras[found["name"]] = found["extras"] or ""
    if is_in_pod():  # A pod imports the module of its task or app again, and has no folder of wheels.
        return image
    if git is not None:
        if "://" not in git or "#" in git:
            raise ConfigError(f"git= takes a URL such as https://host/org/repo@COMMIT, not {git!r}.")
        image = image.with_apt_packages("git")
        sources = {name: f"git+{git.removeprefix('git+')}#subdirectory=packages/{name}" for name in extras}
    else:
        files = {name: _find_wheel(Path(wheels or ""), name) for name in extras}
        image = image.with_source_file(list(files.values()), f"{_WHEELS_FOLDER}/")
        sources = {name: f"file://{_WHEELS_FOLDER}/{file.name}" for name, file in files.items()}
    return image.with_pip_packages(*(f"flyteplugins-agents-{name}{extras[name]} @ {sources[name]}" for name in extras))


def _find_wheel(folder: Path, name: str) -> Path:
    found = sorted(folder.glob(f"flyteplugins_agents_{name}-*.whl"))
    if len(found) != 1:
        raise ConfigError(
            f"{folder} has {len(found)} wheels of flyteplugins-agents-{name}, and needs one. In a clone of the "
            f"repository: tools/uv build --all-packages --wheel --clear --out-dir {folder.absolute()}"
        )
    return found[0].absolute()
