"""Record the workspace of the SDK's local sandbox as the run's folder."""

import dataclasses
import functools
import logging
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from agents import Agent, RunConfig, RunState
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.session import SandboxSession, SandboxSessionState

from flyteplugins.agents.core import Folder
from flyteplugins.agents.core.adapter import Call, Outcome, Run, unrecordable

from . import _editors, _sdk

logger = logging.getLogger("flyteplugins.agents")

_PREFIX = "flyte-agents-sandbox-"
_NO_ROOT = Manifest().root  # With this root, the SDK makes a temporary workspace.


class Workspaces:
    """Where the sandbox sessions of one run keep their files.

    The SDK would make a new temporary folder in each attempt. These have the same path in all of them, because the
    model is told that path and uses it.
    """

    def __init__(self, agent: Agent[Any], config: RunConfig, state: RunState[Any] | None) -> None:
        self._sandbox = config.sandbox
        self._team = list(_team(agent, set()))
        self._agent = next((one for one in self._team if isinstance(one, SandboxAgent)), None)
        self._state = state
        self._temporary: Path | None = None
        self._sessions = 0

    async def folder(self, run: Run) -> Folder | None:
        """Return the folder to record, for a run whose caller has named none."""
        if not run.options.durable:
            return None
        if self._sandbox is None or not (self._sandbox.session or self._agent):
            return await _editors.temporary_folder(run, self._team)
        root = self._given_root(self._sandbox)
        if root is None:
            root = await self._make_temporary(run)
        elif self._sandbox.session:
            root = await _own_part(run, root, self._sandbox.cwd)
        elif root.parent.name.startswith(_PREFIX):  # It is that of the run that paused.
            root = self._temporary = _temporary_folder(run, root.parent)
        return Folder(root, ignore=())

    def configure(self, config: RunConfig, run: Run) -> None:
        """Change our copy of the config, so that each session that the SDK makes is within the run's folder."""
        if config.sandbox and config.sandbox.client and run.options.durable:
            client: Any = _Client(config.sandbox.client, self, run)
            config.sandbox = dataclasses.replace(config.sandbox, client=client)

    def place(self, manifest: Manifest | None) -> Manifest | None:
        """Return the manifest for a new session, with a root of ours if it names none."""
        if self._temporary is None or (manifest and manifest.root != _NO_ROOT):
            return manifest
        taken = _sdk.sandbox_roots(self._state) if self._state else []
        self._sessions += 1
        root = self._temporary / str(len(set(taken)) + self._sessions)
        return (manifest or Manifest()).model_copy(update={"root": str(root)}, deep=True)

    def adopt(self, run: Run, state: SandboxSessionState) -> SandboxSessionState:
        """Take over the removal of a workspace that the SDK made, since it is captured after the SDK has finished."""
        if not getattr(state, "workspace_root_owned", False):
            return state
        _remove_at_end(run, Path(state.manifest.root))
        return state.model_copy(update={"workspace_root_owned": False})

    def _given_root(self, sandbox: SandboxRunConfig) -> Path | None:
        if sandbox.session:
            return Path(sandbox.session.state.manifest.root)
        if self._state and (roots := _sdk.sandbox_roots(self._state)):
            return roots[0]
        manifest = sandbox.session_state.manifest if sandbox.session_state else sandbox.manifest
        manifest = manifest or (self._agent.default_manifest if self._agent else None)
        return Path(manifest.root) if manifest and manifest.root != _NO_ROOT else None

    async def _make_temporary(self, run: Run) -> Path:
        async def draw() -> str:
            return uuid.uuid4().hex

        name = re.sub(r"\W", "", await run.once("sandbox", draw))  # An imported run may hold any text.
        self._temporary = _temporary_folder(run, Path(tempfile.gettempdir(), _PREFIX + name))
        return self._temporary


async def _own_part(run: Run, root: Path, cwd: str | PurePath | None) -> Path:
    """Runs may share the caller's session, each with its own `cwd`, but two live runs cannot record one folder."""
    is_first = False

    async def note() -> None:
        nonlocal is_first
        is_first = True

    if cwd is None:
        return root
    await run.once("sandbox cwd", note)
    if not is_first:
        logger.warning(
            "Run %r gets back only its sandbox's cwd, %s. To record it all, pass the workspace as folder=.",
            *(run.id, cwd),
        )
    return root / cwd


def _temporary_folder(run: Run, path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)  # This fails on another user's folder.
    _remove_at_end(run, path)
    return path.resolve()


def _remove_at_end(run: Run, path: Path) -> None:
    run.at_end(functools.partial(shutil.rmtree, path, ignore_errors=True))


def _team(agent: Agent[Any], seen: set[int]) -> Iterator[Agent[Any]]:
    """Yield an agent, and those that it can hand off to."""
    if id(agent) not in seen:
        seen.add(id(agent))
        yield agent
        for handoff in agent.handoffs:
            if target := handoff if isinstance(handoff, Agent) else _sdk.handoff_target(handoff):
                yield from _team(target, seen)


class _Client:
    """A sandbox client whose sessions fill their workspace in a step, so that a resume keeps the restored files."""

    def __init__(self, client: Any, workspaces: Workspaces, run: Run) -> None:
        self._client = client
        self._workspaces = workspaces
        self._run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def create(self, *, manifest: Manifest | None = None, **keywords: Any) -> SandboxSession:
        manifest = self._workspaces.place(manifest)
        self._check_recorded(manifest)
        return self._recorded(await self._client.create(manifest=manifest, **keywords))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        self._check_recorded(state.manifest)
        return self._recorded(await self._client.resume(self._workspaces.adopt(self._run, state)))

    def _check_recorded(self, manifest: Manifest | None) -> None:
        given = self._run.options.folder
        folder = given and Path(given.path if isinstance(given, Folder) else given).expanduser().resolve()
        if not (folder and manifest and Path(manifest.root).resolve().is_relative_to(folder)):
            raise unrecordable(
                "A sandbox whose workspace is outside the run's folder",
                "Give each manifest a root= within the folder that you pass as folder=, or leave out both.",
            )

    def _recorded(self, session: SandboxSession) -> SandboxSession:
        start = session.start

        async def start_live() -> Outcome:
            await start()
            return Outcome(value="Started the sandbox.")

        async def start_once() -> None:
            if (await self._run.branch().step(Call("", "start_sandbox", {}), start_live)).replayed:
                _sdk.start_on_existing_files(session)
                await start()

        vars(session)["start"] = start_once
        return session
