"""The API check, between this tree's core and edited copies of it."""

import re
import shutil
from pathlib import Path

import pytest
from api.compare import Api, breaks

ROOT = Path(__file__).parents[2]

NATIVE = """
from typing import TypedDict, Unpack

def removed(): ...
def _implementation(): ...
becomes_a_function = _implementation
def changed(size=1): ...
_SMALL = 1
def with_default(size=_SMALL): ...
__all__ += ["removed", "becomes_a_function", "changed", "with_default"]

class _Keywords(TypedDict, total=False):
    colour: str
    shape: str
    weight: int

_run_agent = run_agent
del run_agent
async def run_agent(input, *, size=1, **keywords: Unpack[_Keywords]):
    return await _run_agent(input, **keywords)
"""

EXTRA = 'def extra(): ...\n__all__ += ["extra"]\n'

COMMANDS = """
import click

@click.group()
def agents(): ...

@agents.command()
@click.argument("run_id")
@click.option("--output", "-o")
@click.option("--store")
def show(): ...

@agents.command()
def prune(): ...
"""


def edited(folder, edits):
    """The API of a copy of core that has the text above, with some of it replaced."""
    core = shutil.copytree(ROOT / "packages/core/src", folder / "packages/core/src") / "flyteplugins/agents/core"
    files = {core / "native.py": NATIVE, core / "_commands.py": COMMANDS}
    files |= {core / f"{module}.py": EXTRA for module in ("adapter", "reference", "testing/__init__")}
    for file, text in files.items():
        for old, new in edits.items():
            text = text.replace(old, new)
        with file.open("a") as opened:
            opened.write(text)
    (folder / "packages/core/pyproject.toml").write_text(
        '[project.entry-points."flyte.plugins.cli.commands"]\nagents = "flyteplugins.agents.core._commands:agents"\n'
    )
    return Api.read(folder, "core")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return edited(tmp_path_factory.mktemp("released"), {})


def test_additions_and_new_forms_pass(released, tmp_path):
    edits = {
        "becomes_a_function = _implementation": "def becomes_a_function(): ...",
        "*, size=1, ": "",
        "size=_SMALL": "size=1",
        "    colour: str": "    colour: str\n    size: int\n    added: int",
        '"--store")': '"--store")\n@click.option("--added")',
        '"run_id"': '"renamed"',
    }
    assert list(breaks(released, edited(tmp_path, edits))) == []


def test_each_break_is_reported(released, tmp_path):
    edits = {
        '"removed", ': "",
        "def removed(): ...": "",
        EXTRA: "",
        "changed(size=1)": "changed(size)",
        "size=_SMALL": "size=2",
        "    shape: str\n": "",
        "weight: int": "weight: Required[int]",
        "import TypedDict": "import Required, TypedDict",
        ', "-o"': "",
        '"--store")': '"--store", required=True)',
        '@click.argument("run_id")': "",
        "@agents.command()\ndef prune": "def prune",
    }
    expected = [
        r"native\.py.* removed: Public object was removed",
        r"adapter\.py.* extra: Public object was removed",
        r"reference\.py.* extra: Public object was removed",
        r"testing/__init__\.py.* extra: Public object was removed",
        r"changed\(size\): Parameter is now required",
        r"with_default\(size\): Parameter default was changed",
        r"core\.native\.run_agent no longer takes the keyword shape=",
        r"with_default\(size\): Parameter default was changed",
        r"core\.native\.run_agent now requires the keyword weight=",
        r"flyte agents show no longer takes the flag -o VALUE",
        r"flyte agents show no longer takes argument 1",
        r"flyte agents show now requires the flag --store VALUE",
        r"flyte agents prune was removed",
    ]
    found = "\n".join(breaks(released, edited(tmp_path, edits)))
    assert [pattern for pattern in expected if not re.search(pattern, found)] == [], found


def test_keywords_outside_a_signature_are_seen(released):
    assert "the keyword memory=" in released.surface["core.native.stream_agent"]
    assert "the keyword run_id=" in released.surface["core.fan_out"]
    assert "the keyword memory_key=" not in released.surface["core.fan_out"]
    assert "the keyword state=" in released.surface["core.STransform.run"]
