"""Prepare one package's release: its version, its changelog and the lock, in one commit with a tag. Pushes nothing."""

import argparse
import ast
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
PREFIX = "flyteplugins-agents-"
NAMES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
# This commit counts as a release of every package, though it has no tag.
FIRST_RELEASE = "b65b50bc37932030b5bf8d90ef61598ebb5b1d5f"
_NUMBER = r"(?:0|[1-9]\d*)\.(?:0|[1-9]\d*)\.(?:0|[1-9]\d*)"
_PARTS = ("major", "minor", "patch")
# The modules of core that an adapter may import, and the files that list their names.
_CORE_API = {"flyteplugins.agents.core": "_api.py", "flyteplugins.agents.core.adapter": "adapter.py"}


class ReleaseError(Exception):
    pass


def run(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise ReleaseError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@dataclass(frozen=True)
class Package:
    name: str

    @classmethod
    def tagged(cls, tag: str) -> "Package":
        """The package that a tag releases, which must have that version in this checkout."""
        for package in map(cls, NAMES):
            if tag == package.tag(package.version):
                return package
        current = ", ".join(package.tag(package.version) for package in map(cls, NAMES))
        raise ReleaseError(f"The tag {tag!r} fits no package. This checkout has {current}.")

    @property
    def distribution(self) -> str:
        return PREFIX + self.name

    @property
    def folder(self) -> Path:
        return ROOT / "packages" / self.name

    @property
    def project(self) -> Any:
        return tomllib.loads((self.folder / "pyproject.toml").read_text())["project"]

    @property
    def version(self) -> Version:
        return Version(self.project["version"])

    def tag(self, version: Version) -> str:
        return f"{self.distribution}-v{version}"

    def released(self) -> list[Version]:
        """The tagged versions, oldest first."""
        return sorted(map(Version, re.findall(rf"^{self.distribution}-v({_NUMBER})$", run("git", "tag"), re.M)))

    def last_release(self) -> str:
        """The git reference of the newest release."""
        versions = self.released()
        return self.tag(versions[-1]) if versions else FIRST_RELEASE

    def notes(self, version: Version) -> str | None:
        changelog = (self.folder / "CHANGELOG.md").read_text()
        found = re.search(rf"^## {re.escape(str(version))}\s.*?(?=^## |\Z)", changelog, re.M | re.S)
        return found[0].strip() if found else None


CORE = Package("core")


def oldest_core(adapter: Package) -> str:
    """The tag of the oldest core that an adapter admits. It must be released, with every name that the adapter uses."""
    needed = next(r for r in map(Requirement, adapter.project["dependencies"]) if r.name == CORE.distribution)
    if not (admitted := list(needed.specifier.filter(CORE.released()))):
        raise ReleaseError(f"{adapter.distribution} needs {needed}, which has no tag. Release core first.")
    tag = CORE.tag(admitted[0])
    if missing := sorted(set(_imported(adapter)) - set(_exported(tag))):
        raise ReleaseError(
            f"{adapter.distribution} uses {', '.join(missing)}, which {tag} lacks. Release a core that has it, and "
            f"raise the floor in packages/{adapter.name}/pyproject.toml to that version."
        )
    return tag


def _imported(adapter: Package) -> Iterator[str]:
    for file in adapter.folder.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in _CORE_API:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _exported(tag: str) -> Iterator[str]:
    for module, file in _CORE_API.items():
        for node in ast.parse(run("git", "show", f"{tag}:packages/core/src/flyteplugins/agents/core/{file}")).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                yield from (f"{module}.{name}" for name in ast.literal_eval(node.value))


def next_version(package: Package, wanted: str) -> Version:
    if wanted in _PARTS:
        at, now = _PARTS.index(wanted), package.version.release
        wanted = ".".join(map(str, [*now[:at], now[at] + 1, 0, 0][:3]))
    if not re.fullmatch(_NUMBER, wanted):
        raise ReleaseError(f"The version is major, minor, patch or X.Y.Z, not {wanted!r}.")
    version = Version(wanted)
    if version < package.version or any(version <= earlier for earlier in package.released()):
        latest = max([package.version, *package.released()])
        raise ReleaseError(f"{package.distribution} is at {latest} already. Choose a higher version.")
    return version


def _set_version(package: Package, version: Version) -> None:
    """Left to itself, uv would resolve the whole lock again, and could change other lines of it."""
    uv, lock, entry = ROOT / "tools/uv", ROOT / "uv.lock", f'name = "{package.distribution}"\nversion = '
    lock.write_text(lock.read_text().replace(f'{entry}"{package.version}"', f'{entry}"{version}"'))
    run(uv, "version", "--frozen", f"--package={package.distribution}", str(version))
    run(uv, "lock", "--check", "--offline")


def release(package: Package, wanted: str, *, dry_run: bool) -> None:
    if changed := run("git", "status", "--porcelain"):
        raise ReleaseError(f"The tree has changes. Commit or stash them first:\n{changed}")
    version = next_version(package, wanted)
    if package != CORE:
        oldest_core(package)
    towncrier = [sys.executable, "-m", "towncrier", "build", f"--version={version}"]
    towncrier += [f"--config={ROOT / 'pyproject.toml'}", f"--dir={package.folder}"]
    written, tag = package.notes(version), package.tag(version)
    if written and any(package.folder.glob("changelog.d/*.md")):
        raise ReleaseError(f"The changelog has {version} already, and changelog.d has more. Choose a higher version.")
    print(f"{package.distribution} {package.version} -> {version}\n\n{written or run(*towncrier, '--draft').strip()}\n")
    if dry_run:
        print(f"A dry run: nothing has changed. The tag would be {tag}.")
        return
    title = f"Release {package.distribution} {version}"
    try:
        _set_version(package, version)
        if not written:
            run(*towncrier, "--yes")
        if run("git", "status", "--porcelain"):
            run("git", "commit", "--all", f"--message={title}")
    except BaseException:
        run("git", "restore", "--staged", "--worktree", "--", package.folder, "uv.lock")
        raise
    run("git", "tag", "--annotate", f"--message={title}", tag)
    print(f"Tagged {tag}. To publish it: git push --atomic origin HEAD {tag}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=lambda name: name.removeprefix(PREFIX), choices=NAMES)
    parser.add_argument("version", help="major, minor, patch or X.Y.Z")
    parser.add_argument("--dry-run", action="store_true", help="check everything, print the notes, and change nothing")
    arguments = parser.parse_args()
    try:
        release(Package(arguments.package), arguments.version, dry_run=arguments.dry_run)
    except ReleaseError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
