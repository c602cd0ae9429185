"""The project's checks. `tools/uv run nox` runs the default ones, and `tools/uv run nox --list` names them all."""

import argparse
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT / "tools"))

from release import CORE, NAMES, Package, ReleaseError, oldest_core, run  # noqa: E402

UV = os.environ.get("UV", "uv")  # `uv run` says where it is.
PYTHONS = ["3.11", "3.12", "3.13"]
SDKS = {"adk": "google-adk", "claude": "claude-agent-sdk", "openai": "openai-agents", "pydanticai": "pydantic-ai-slim"}
TESTS = f"tests-{sys.version_info.major}.{sys.version_info.minor}"
CORES = min(os.cpu_count() or 1, 8)
ONLY_EXHAUSTIVE = ("-m", "exhaustive and not slow")
WITH_EXHAUSTIVE = ("-m", "not slow")

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_external_run = True
nox.options.error_on_missing_interpreters = True
# The longest start first, so that no core is idle at the end.
nox.options.sessions = [f"{TESTS}(core)", f"{TESTS}(claude)", "lint", "workspace"]
nox.options.sessions += [f"{TESTS}({name})" for name in NAMES if name not in ("core", "claude")]
nox.options.parallel = 4  # Tests often wait for a child process, so this pays even on two cores.

each_package = nox.parametrize("package", NAMES, ids=NAMES)


def sync(session: nox.Session, *selection: str) -> None:
    """Make the session's environment hold exactly this part of the lock."""
    location = session.virtualenv.location
    command = ("uv", "sync", "--quiet", "--locked", f"--python={location}", *selection)
    session.run_install(*command, env={"UV_PROJECT_ENVIRONMENT": location})


def pytest(session: nox.Session, *arguments: str, workers: int = CORES) -> None:
    """Run pytest. Each worker imports the SDK again, so sessions that run side by side ask for fewer."""
    spread = [f"--numprocesses={workers}", "--dist=worksteal"] if workers > 1 else []
    # Without bytecode files, every process would compile its SDK from source.
    session.run("pytest", "--quiet", *spread, *arguments, env={"PYTHONDONTWRITEBYTECODE": None})


def pytest_package(session: nox.Session, package: str, *options: str, workers: int = CORES) -> None:
    stored = f"tools/stored/test_stored.py::test_every_format_replays[{package}]"
    pytest(session, f"packages/{package}", stored, *options, *session.posargs, workers=workers)


def tool(session: nox.Session, name: str, *arguments: str) -> None:
    session.run("python", "-m", name, *arguments, *session.posargs, env={"PYTHONPATH": str(ROOT / "tools")})


def from_conda_forge(session: nox.Session, package: str, program: str) -> str | None:
    """The path of a program that is on the PATH, or that micromamba can install."""
    prefix = ROOT / ".nox/programs" / package
    if found := shutil.which(program, path=os.pathsep.join([str(prefix / "bin"), os.environ["PATH"]])):
        return found
    if shutil.which("micromamba"):
        command = ("micromamba", "create", "--yes", "--quiet", f"--prefix={prefix}", "--channel=conda-forge", package)
        session.run(*command, external=True, success_codes=range(256))
    return shutil.which(program, path=prefix / "bin")


# For every change


@nox.session(venv_backend="none", allow_parallel=True)
def lint(session: nox.Session) -> None:
    """Style, types and the direction of imports."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session(python=PYTHONS, allow_parallel=True)
@each_package
def tests(session: nox.Session, package: str) -> None:
    """One package's tests, in an environment with no other SDK. An adapter's include the conformance suite."""
    sync(session, f"--package={Package(package).distribution}", "--group=test")
    # Core has the most tests and no SDK to import, so it uses every core that the other sessions leave idle.
    pytest_package(session, package, workers=CORES if package == "core" else CORES // 2)


@nox.session(venv_backend="none", allow_parallel=True)
def workspace(session: nox.Session) -> None:
    """The tests that span packages: the demo, the manual's examples and the tools."""
    pytest(session, "tools/tests", *session.posargs, workers=CORES // 2)


# The whole system


@nox.session(python=PYTHONS, allow_parallel=True)
@each_package
def exhaustive(session: nox.Session, package: str) -> None:
    """The variants of one package's tests that `tests` leaves out."""
    sync(session, f"--package={Package(package).distribution}", "--group=test")
    pytest_package(session, package, *ONLY_EXHAUSTIVE, workers=CORES // 2)


@nox.session(venv_backend="none", allow_parallel=True)
def exhaustive_workspace(session: nox.Session) -> None:
    """The variants that `workspace` leaves out."""
    pytest(session, "tools/tests", *ONLY_EXHAUSTIVE, *session.posargs, workers=CORES // 2)


@nox.session(venv_backend="none")
def browser(session: nox.Session) -> None:
    """The pages, in the Chromium that is on the PATH. Screenshots go to .nox/screenshots."""
    if not shutil.which("chromium"):
        session.error("This needs chromium on the PATH. On Debian: apt-get install chromium")
    pytest(session, "tools/browser", f"--chromium={shutil.which('chromium')}", *WITH_EXHAUSTIVE, *session.posargs)


@nox.session(venv_backend="none")
def cluster(session: nox.Session) -> None:
    """Flyte's real workers against a stand-in backend, and the journal and folders, on an S3 server on loopback."""
    if not (weed := from_conda_forge(session, "seaweedfs", "weed")):
        session.warn("SeaweedFS could not be installed (that needs micromamba), so a folder stands in for S3.")
    names = ("journal_contract", "journal_objects", "folder_resume", "folder_history")
    on_a_store = [f"packages/core/tests/test_{name}.py" for name in names]
    store = [f"--weed={weed}"] if weed else []
    pytest(session, "tools/cluster", *on_a_store, *store, *WITH_EXHAUSTIVE, *session.posargs)


@nox.session
@each_package
def slow(session: nox.Session, package: str) -> None:
    """The tests that take too long for every change."""
    sync(session, f"--package={Package(package).distribution}", "--group=test")
    pytest(session, f"packages/{package}", "-m", "slow", *session.posargs)


@nox.session(venv_backend="none")
def soak(session: nox.Session) -> None:
    """Storms of kills and of restarts, and more generated agents than `exhaustive` has. Options follow `--`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    # CI's seeds are fixed, so that a run fails only for what a change did. The weekly run draws new ones.
    is_weekly = os.environ.get("GITHUB_WORKFLOW") == "Weekly"
    seed = random.randrange(10**6) if is_weekly else 1
    parser.add_argument("--agents", type=int, default=24)
    parser.add_argument("--deploys", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=100)
    options, session.posargs[:] = parser.parse_known_args(session.posargs)
    tool(session, "soak", f"--seed={seed}", *(["--kills=1000"] if is_weekly else []))
    if not session.posargs:  # They are options of the first storm.
        # With so few jobs, the ten kills come so fast that a slow starter could use up five attempts.
        tool(session, "soak.restarts", f"--seed={seed}", "--max-attempts=11")
    suites = [f"packages/{name}/tests/test_conformance.py" for name in NAMES]
    for count, tests in ((options.agents, "generated_agent"), (options.deploys, "generated and not generated_agent")):
        if count:
            seeds = f"--seeds={options.first_seed}-{options.first_seed + count - 1}"
            pytest(session, *suites, "-p", "variants", seeds, "-k", tests, *WITH_EXHAUSTIVE)


@nox.session(venv_backend="none")
def live(session: nox.Session) -> None:
    """Kill and resume against a real model: `-- --base-url URL --model NAME`. Without one, test this check itself."""
    if session.posargs:
        tool(session, "live")
    else:
        pytest(session, "tools/live", *WITH_EXHAUSTIVE)


@nox.session
def bench(session: nox.Session) -> None:
    """What durability costs, beside DBOS and Temporal. Options follow `--`."""
    sync(session, "--no-dev", "--group=bench")
    found = {"temporal": from_conda_forge(session, "temporalio-cli", "temporal")}
    found["weed"] = from_conda_forge(session, "seaweedfs", "weed")
    tool(session, "bench", *(f"--{name}={path}" for name, path in found.items() if path))


# Other versions of our dependencies


def install_unlocked(session: nox.Session, package: str, *options: str) -> None:
    ours = {"core", package}
    group = f"--group=packages/{package}/pyproject.toml:test"
    session.install("--quiet", *options, group, *(f"--editable=packages/{name}" for name in ours))


@nox.session(python=PYTHONS[0], reuse_venv=False)
@each_package
def lowest(session: nox.Session, package: str) -> None:
    """One package's tests on the oldest direct dependencies that it and core admit."""
    install_unlocked(session, package, "--resolution=lowest-direct")
    session.run("uv", "pip", "check")
    pytest_package(session, package, *WITH_EXHAUSTIVE)


@nox.session(reuse_venv=False)
@each_package
def newest(session: nox.Session, package: str) -> None:
    """One package's tests on the newest dependencies, with Flyte and the SDK taken past our upper bounds."""
    install_unlocked(session, package, "--upgrade")
    session.install("--quiet", "--upgrade", "flyte", *([SDKS[package]] if package in SDKS else []))
    pytest_package(session, package, *WITH_EXHAUSTIVE)


# What we ship


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into .nox/site, strictly. `nox -s docs -- serve` serves it."""
    sync(session, "--only-group=docs")
    session.run("mkdocs", *(session.posargs or ["build", "--strict"]))


@nox.session
def workflows(session: nox.Session) -> None:
    """The GitHub workflows, by actionlint and zizmor."""
    sync(session, "--only-group=workflows")
    session.run("zizmor", "--offline", "--quiet", "--persona=pedantic", ".github")
    if not (actionlint := from_conda_forge(session, "actionlint", "actionlint")):
        session.skip("zizmor has passed. actionlint is not on the PATH, and installing it needs micromamba.")
    session.run(actionlint, external=True)


@nox.session(venv_backend="none")
@each_package
def api(session: nox.Session, package: str) -> None:
    """One package's public API against its last release, or against the git reference after `--`."""
    tool(session, "api", package)


def build(session: nox.Session, source: Path | str, folder: Path) -> str:
    """Build an sdist, and from that the wheel whose path is returned."""
    session.run(UV, "build", "--quiet", "--clear", "--no-sources", f"--out-dir={folder}", str(source), external=True)
    return str(next(folder.glob("*.whl")))


def install_in_new_venv(session: nox.Session, installer: str, wanted: list[str], *, absent: list[str]) -> str:
    """Install `wanted` into a new environment in the current folder, and return the path of its interpreter.

    Then check that core comes from that environment, and that it has none of the distributions in `absent`.
    """
    python = str(Path("venv/bin/python").absolute())
    session.run(UV, "venv", "--quiet", f"--python={sys.executable}", *["--seed"] * (installer == "pip"), "venv")
    command = (UV, "pip") if installer == "uv" else (python, "-m", "pip")
    option = f"--python={python}" if installer == "uv" else "--no-compile"
    session.run(*command, "install", "--quiet", option, *wanted)
    session.run(python, "-I", "-c", INSTALLED, f"{CORE.version}", *absent)
    return python


@nox.session(venv_backend="none", allow_parallel=True)
@nox.parametrize("installer", ["uv", "pip"], ids=["uv", "pip"])
@nox.parametrize("source", ["wheels", "git"], ids=["wheels", "git"])
@nox.parametrize("adapter", list(SDKS), ids=list(SDKS))
def install(session: nox.Session, adapter: str, source: str, installer: str) -> None:
    """Install one adapter outside the checkout, as a user would, and kill and resume it. `git` takes HEAD."""
    with tempfile.TemporaryDirectory(prefix="agents-install-") as scratch:
        if source == "wheels":
            wanted = [build(session, f"packages/{name}", Path(scratch, name)) for name in ("core", adapter)]
        else:
            wanted = [git_url(adapter)] if installer == "uv" else [git_url("core"), git_url(adapter)]
        # The demo's model is OpenAI's, and Pydantic AI leaves each provider to an extra.
        wanted += ["pydantic-ai-slim[openai]"] if adapter == "pydanticai" else []
        others = [
            name for other, sdk in SDKS.items() if other != adapter for name in (sdk, Package(other).distribution)
        ]
        with session.chdir(scratch):
            python = install_in_new_venv(session, installer, wanted, absent=others)
            session.run(python, "-I", str(ROOT / "tools/demo.py"), f"--sdk={adapter}", silent=True)


@nox.session(venv_backend="none", allow_parallel=True)
@nox.parametrize("source", ["wheels", "git"], ids=["wheels", "git"])
def install_core(session: nox.Session, source: str) -> None:
    """Install core alone with its `web` extra, kill and resume a run, and open the console on it."""
    with tempfile.TemporaryDirectory(prefix="agents-install-") as scratch:
        if source == "wheels":
            url = Path(build(session, "packages/core", Path(scratch, "core"))).as_uri()
        else:
            url = git_url("core")
        with session.chdir(scratch):
            python = install_in_new_venv(session, "uv", [f"{CORE.distribution}[web] @ {url}"], absent=[*SDKS.values()])
            session.run(python, "-I", str(ROOT / "tools/installed_core.py"), silent=True)


def git_url(package: str) -> str:
    return f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD').strip()}#subdirectory=packages/{package}"


INSTALLED = """
import importlib.metadata, sys
from flyteplugins.agents.core import adapter

found = {it.name.replace("_", "-"): it.version for it in importlib.metadata.distributions()}
assert (found["flyteplugins-agents-core"], adapter.__file__.startswith(sys.prefix)) == (sys.argv[1], True), found
assert not (others := found.keys() & sys.argv[2:]), others
"""


@nox.session(reuse_venv=False)
def wheel(session: nox.Session) -> None:
    """Build the package of the tag after `--` into dist/, and test its wheel. An adapter gets its oldest core."""
    try:
        package = Package.tagged(" ".join(session.posargs))
        core = None if package == CORE else oldest_core(package)
    except ReleaseError as error:
        session.error(str(error))
    wheels = [build(session, package.folder, ROOT / "dist")]
    if core:
        folder = Path(session.create_tmp()).resolve()
        run("git", "archive", f"--output={folder}/core.tar", f"{core}:packages/core")
        shutil.unpack_archive(folder / "core.tar", folder / "source")
        wheels.append(build(session, folder / "source", folder / "dist"))
    session.install("--quiet", "--no-sources", f"--group={package.folder}/pyproject.toml:test", *wheels)
    session.run("uv", "pip", "check")
    pytest(session, str(package.folder), *WITH_EXHAUSTIVE)
    (ROOT / ".nox/notes.md").write_text(f"{package.notes(package.version)}\n")
