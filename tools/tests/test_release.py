"""The release command and the API check, in a scratch repository that has this tree at version 0.1.0."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from release import FIRST_RELEASE

ROOT = Path(__file__).parents[2]
CORE = "packages/core/src/flyteplugins/agents/core"
ADK = "packages/adk/src/flyteplugins/agents/adk"


class Repository:
    def __init__(self, folder):
        self.folder = folder
        uv = Path(os.environ.get("UV", ROOT / ".uv/bin/uv"))
        identity = {f"GIT_{who}_{what}": "tests" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
        self._environment = {**os.environ, **identity, "PATH": f"{os.environ['PATH']}{os.pathsep}{uv.parent}"}

    def run(self, *command):
        done = subprocess.run(command, cwd=self.folder, env=self._environment, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    def git(self, *arguments):
        status, printed = self.run("git", *arguments)
        assert status == 0, printed
        return printed

    def release(self, *arguments):
        return self.run(sys.executable, "tools/release.py", *arguments)

    def commit(self, file, edit):
        path = self.folder / file
        path.write_text(edit(path.read_text() if path.exists() else ""))
        self.git("add", "--all")
        self.git("commit", "--message=Edit")

    def state(self):
        return self.git("status", "--porcelain"), self.git("show-ref")


@pytest.fixture
def repository(tmp_path):
    left_out = shutil.ignore_patterns(".git", ".venv", ".nox", ".uv", ".*cache", "__pycache__", "dist", "+*.md")
    made = Repository(shutil.copytree(ROOT, tmp_path / "clone", ignore=left_out))
    for folder in made.folder.glob("packages/*"):
        for file, pattern in [
            (folder / "pyproject.toml", r'(?m)^(version = ")[^"]+'),
            (folder / "pyproject.toml", r"(flyteplugins-agents-core>=)(?!0\.1,)[^,]+"),
            (made.folder / "uv.lock", rf'(name = "flyteplugins-agents-{folder.name}"\nversion = ")[^"]+'),
        ]:
            file.write_text(re.sub(pattern, r"\g<1>0.1.0", file.read_text()))
        (folder / "CHANGELOG.md").write_text("<!-- towncrier release notes start -->\n\n## 0.1.0\n\nThe first.\n")
    made.git("init", "--quiet")
    made.commit("packages/adk/changelog.d/+loops.fixed.md", lambda _: "Loops end.\n")
    return made


def test_one_package_is_released_alone(repository):
    assert repository.release("core", "0.1.0")[0] == 0
    repository.commit("packages/openai/changelog.d/+other.added.md", lambda _: "Not ADK's.\n")
    before = repository.state()
    status, printed = repository.release("adk", "minor", "--dry-run")
    assert (status, "Loops end." in printed, repository.state()) == (0, True, before)

    status, printed = repository.release("flyteplugins-agents-adk", "minor")
    assert status == 0, printed
    assert repository.git("describe", "--dirty").strip() == "flyteplugins-agents-adk-v0.2.0"
    changed = {line.split()[2]: line.split()[:2] for line in repository.git("diff", "--numstat", "HEAD~").splitlines()}
    assert changed.pop("packages/adk/CHANGELOG.md")[1] == "0"
    assert changed == {
        "packages/adk/changelog.d/+loops.fixed.md": ["0", "1"],
        "packages/adk/pyproject.toml": ["1", "1"],
        "uv.lock": ["1", "1"],
    }
    changelog = (repository.folder / "packages/adk/CHANGELOG.md").read_text()
    assert re.search(r"## 0\.2\.0 .*### Fixed\s+- Loops end\.\s+## 0\.1\.0", changelog, re.DOTALL)


def test_refusals_change_nothing(repository):
    def refused(message, *arguments):
        before = repository.state()
        status, printed = repository.release(*arguments)
        assert (status, repository.state()) == (1, before)
        assert message in printed

    refused("Release core first", "adk", "patch")
    repository.release("core", "0.1.0")
    refused("at 0.1.0 already", "core", "0.1.0")
    refused("changelog.d has more", "adk", "0.1.0")
    refused("not '1.0'", "adk", "1.0")
    repository.commit(f"{ADK}/_new.py", lambda _: "from flyteplugins.agents.core.adapter import novelty\n")
    refused("adapter.novelty, which flyteplugins-agents-core-v0.1.0 lacks", "adk", "patch")
    repository.commit("packages/core/changelog.d/+typo.fixd.md", lambda _: "Towncrier refuses this.\n")
    refused("+typo.fixd.md", "core", "patch")
    repository.commit("packages/openai/pyproject.toml", lambda text: text.replace('"httpx2>=', '"httpx2>'))
    refused("lock --check", "openai", "patch")
    (repository.folder / "notes.txt").touch()
    refused("notes.txt", "openai", "patch", "--dry-run")


@pytest.mark.exhaustive
def test_api_check_compares_with_the_last_release(repository):
    status, printed = repository.run("nox", "--session", "api(core)")
    assert (status, FIRST_RELEASE in printed, "git fetch" in printed) == (1, True, True), printed

    added = '\ndef novelty(): ...\n__all__ += ["novelty"]\n'
    repository.commit(f"{CORE}/reference.py", lambda text: text + added)
    repository.release("core", "0.1.0")
    repository.commit(f"{CORE}/reference.py", lambda text: text.removesuffix(added))
    status, printed = repository.run("nox", "--session", "api(core)")
    assert (status, "core-v0.1.0" in printed, "novelty: Public object was removed" in printed) == (1, True, True), (
        printed
    )
