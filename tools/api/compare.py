"""Find what a program that was written against one source tree would miss in another."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import griffe

from flyteplugins.agents.core.testing import clean_environment

if TYPE_CHECKING:
    from .surface import Surface


@dataclass(frozen=True)
class Api:
    """One package's public API. Griffe reads names and signatures from the source, and `surface.py` finds the rest."""

    source: griffe.Object | griffe.Alias
    surface: "Surface"

    @classmethod
    def read(cls, tree: Path, package: str) -> Self:
        tree = tree.resolve()
        paths = [tree / "packages" / name / "src" for name in dict.fromkeys([package, "core"])]
        with tempfile.TemporaryDirectory() as home:
            environment = clean_environment(Path(home)) | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
            command = [sys.executable, "-P", str(Path(__file__).with_name("surface.py")), str(tree), package]
            done = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"Could not read the API of {package} in {tree}:\n{done.stderr}")
        name = f"flyteplugins.agents.{package}"
        source = griffe.load(name, search_paths=paths, resolve_aliases=True, resolve_external=False)
        return cls(source, json.loads(done.stdout))


def breaks(old: Api, new: Api) -> Iterator[str]:
    """One line for each change that would break a caller."""
    for change in griffe.find_breaking_changes(old.source, new.source):
        if not _is_harmless(change):
            yield re.sub(r"\x1b\[\d+m", "", change.explain())  # Griffe always adds colour codes.
    for name, before in old.surface.items():
        if (now := new.surface.get(name)) is None:
            yield f"{name} was removed"
            continue
        yield from (f"{name} no longer takes {part}" for part in before if part not in now)
        yield from (
            f"{name} now requires {part}" for part, required in now.items() if required and not before.get(part)
        )


def _is_harmless(change: griffe.Breakage) -> bool:
    """Whether griffe reports a change that no caller can notice."""
    if change.kind is griffe.BreakageKind.OBJECT_CHANGED_KIND:
        # To griffe, `run_agent = entrypoints.run_agent` is an attribute.
        in_a_module = change.obj.parent is not None and change.obj.parent.is_module
        return in_a_module and (change.old_value, change.new_value) == (griffe.Kind.ATTRIBUTE, griffe.Kind.FUNCTION)
    if change.kind is griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT:
        return _source_of(change.old_value.default) == _source_of(change.new_value.default)
    return change.obj.name == "__post_init__"  # Only a dataclass's own constructor calls it.


def _source_of(default: str | griffe.Expr) -> str:
    """A default's source text or, if it names a constant, the text of that constant's value."""
    if isinstance(default, griffe.ExprName) and (named := default.resolved) is not None and named.is_attribute:
        return str(cast(griffe.Attribute, named).value)
    return str(default)
