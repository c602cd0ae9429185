"""The project's checks. `tools/uv run nox` runs the default ones, and `tools/uv run nox --list` names them all."""

import os
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
ADAPTERS = [name for name in PACKAGES if name != "core"]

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
    pytest(session, "tools")


@nox.session(default=False)
@nox.parametrize("package", ADAPTERS, ids=ADAPTERS)
def slow(session: nox.Session, package: str) -> None:
    """The tests that take too long for every change."""
    sync(session, f"--package=flyteplugins-agents-{package}", "--group=test")
    pytest(session, f"packages/{package}", "-m", "slow")
