"""The project's checks. `tools/uv run nox` runs the default ones, and `tools/uv run nox --list` names them all."""

import os
import shutil
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_external_run = True


def sync(session: nox.Session, *selection: str) -> None:
    """Make the session's environment hold exactly this part of the lock."""
    location = session.virtualenv.location
    command = ("uv", "sync", "--quiet", "--locked", "--compile-bytecode", f"--python={location}", *selection)
    session.run_install(*command, env={"UV_PROJECT_ENVIRONMENT": location})


def pytest(session: nox.Session, *arguments: str) -> None:
    workers = f"--numprocesses={min(os.cpu_count() or 1, 8)}"
    session.run("pytest", "--quiet", workers, "--dist=worksteal", *arguments, *session.posargs)


@nox.session(venv_backend="none")
def lint(session: nox.Session) -> None:
    """Style, types and the direction of imports."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def tests(session: nox.Session, package: str) -> None:
    """One package's tests, in an environment with no other SDK. An adapter's include the conformance suite."""
    sync(session, f"--package=flyteplugins-agents-{package}", "--group=test")
    pytest(session, f"packages/{package}")


@nox.session(venv_backend="none")
def workspace(session: nox.Session) -> None:
    """The tests that span packages: the demo, the docs and the tools."""
    pytest(session, "tools/tests")


@nox.session(venv_backend="none", default=False)
def browser(session: nox.Session) -> None:
    """The pages, in the Chromium that is on the PATH. Screenshots go to .nox/screenshots."""
    if not shutil.which("chromium"):
        session.error("This needs chromium on the PATH. On Debian: apt-get install chromium")
    pytest(session, "tools/browser", f"--chromium={shutil.which('chromium')}")


def from_conda_forge(session: nox.Session, package: str, program: str) -> str | None:
    """The path of a program that is on the PATH, or that micromamba can install."""
    prefix = ROOT / ".nox/programs" / package
    if found := shutil.which(program, path=os.pathsep.join([str(prefix / "bin"), os.environ["PATH"]])):
        return found
    if shutil.which("micromamba"):
        command = ("micromamba", "create", "--yes", "--quiet", f"--prefix={prefix}", "--channel=conda-forge", package)
        session.run(*command, external=True, success_codes=range(256))
    return shutil.which(program, path=prefix / "bin")


@nox.session(venv_backend="none", default=False)
def cluster(session: nox.Session) -> None:
    """Flyte's real workers against a stand-in backend, and the journal's contract, on an S3 server on loopback."""
    if not (weed := from_conda_forge(session, "seaweedfs", "weed")):
        session.warn("SeaweedFS could not be installed (that needs micromamba), so a folder stands in for S3.")
    journal = ("packages/core/tests/test_journal_contract.py", "packages/core/tests/test_journal_objects.py")
    pytest(session, "tools/cluster", *journal, *([f"--weed={weed}"] if weed else []))


@nox.session(default=False)
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def slow(session: nox.Session, package: str) -> None:
    """The tests that take too long for every change."""
    sync(session, f"--package=flyteplugins-agents-{package}", "--group=test")
    pytest(session, f"packages/{package}", "-m", "slow")
