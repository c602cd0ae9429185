"""Find the folder in which the editor of an `ApplyPatchTool` works, which the SDK's protocol does not say."""

import functools
import os
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from agents import Agent, ApplyPatchTool

from flyteplugins.agents.core import Folder
from flyteplugins.agents.core.adapter import Run

# The temporary folders that this process's live runs are recording, with the run that has each.
_recorded: dict[Path, Run] = {}


def folders_of(tool: ApplyPatchTool) -> list[Path]:
    """Return the folders that are attributes of the tool's editor."""
    values = (value for value in getattr(tool.editor, "__dict__", {}).values() if isinstance(value, str | Path))
    return [Path(value).resolve() for value in values if os.path.isdir(value)]  # noqa: PTH112


async def temporary_folder(run: Run, team: Iterable[Agent[Any]]) -> Folder | None:
    """Return an editor's folder if `tempfile` made it. A restart gets a new one, so its files have to be recorded."""
    tools = (tool for agent in team for tool in agent.tools if isinstance(tool, ApplyPatchTool))
    root = next((folder for tool in tools for folder in folders_of(tool)[:1] if _is_temporary(folder)), None)
    if root is None:
        return None
    # Two live runs cannot record one folder, so a second one only has its patches checked.
    if is_first := _recorded.setdefault(root, run) is run:
        run.at_end(functools.partial(_recorded.pop, root))

    async def decide() -> bool:
        return is_first

    return Folder(root) if await run.once("records the editor's folder", decide) else None


def _is_temporary(folder: Path) -> bool:
    return folder.parent == Path(tempfile.gettempdir()).resolve() and stat.S_IMODE(folder.stat().st_mode) == 0o700
