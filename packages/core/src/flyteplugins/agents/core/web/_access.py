"""Who is asking, and what they may see and do. Every route takes one of the dependencies at the end of this file."""

import builtins
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, TypeAlias

from fastapi import Depends, HTTPException, Request

from .._api import AgentEvent, ConfigError, NotFoundError, RunInfo, Runs, RunStatus, Wait
from .._flyte.sync import call_any


@dataclass(frozen=True)
class User:
    """The person behind a request.

    Attributes:
        name: Recorded with each of their decisions.
        labels: They see and touch only the runs that have all these labels. With none, that is every run.
        can_decide: Whether they may settle waits, and cancel and retry runs. Otherwise they only read.

    Raises:
        ConfigError: An attribute has the wrong type. A scope of `None` is refused, so that it cannot mean every run.
    """

    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    can_decide: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip()):
            raise ConfigError(f"A User's name must be text that is not blank, not {self.name!r}.")
        pairs = self.labels.items() if isinstance(self.labels, Mapping) else [(None, None)]
        if not all(isinstance(part, str) for pair in pairs for part in pair):
            raise ConfigError(
                f'A User\'s labels must map text to text, such as {{"tenant": "acme"}}, not {self.labels!r}.'
            )
        if not isinstance(self.can_decide, bool):
            raise ConfigError(f"can_decide= takes True or False, not {self.can_decide!r}.")


Authenticate: TypeAlias = Callable[[Request], User | Awaitable[User | None] | None]


@dataclass(frozen=True)
class Viewer:
    """The runs within a user's scope. What lies outside it gives the same error as what does not exist.

    A nested run may have more labels than the run around it, and so be in the scope alone. Pass whatever `runs` returns
    through `shown_run` or `shown_wait`, which leave out the id of such an outer run.
    """

    user: User
    runs: Runs
    _visible: dict[str, bool] = field(default_factory=dict)

    async def list(
        self,
        *,
        status: RunStatus | str | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> builtins.list[RunInfo]:
        if after is not None:
            await self.get(after)
        wanted = {**self.user.labels, **(labels or {})}
        if not self._is_in_scope(wanted):
            return []
        return await self.runs.list(status=status, labels=wanted, limit=limit, after=after)

    async def get(self, run_id: str) -> RunInfo:
        with contextlib.suppress(NotFoundError):
            if self._is_in_scope((run := await self.runs.get(run_id)).labels):
                return await self.shown_run(run)
        raise _no_run(run_id)

    async def find(self, prefix: str) -> str:
        """Complete the start of an id. With a scope only a whole id is found, since other scopes' ids would show."""
        if self.user.labels:
            return (await self.get(prefix)).id
        try:
            return await self.runs.find(prefix)
        except NotFoundError:
            raise _no_run(prefix) from None

    async def waits(self, run_id: str | None = None) -> builtins.list[Wait]:
        if run_id is not None and not await self._may_see(run_id):
            raise _no_run(run_id)
        try:
            waits = await self.runs.waits(run_id=run_id, labels=self.user.labels)
        except NotFoundError:  # Its message has the store's path.
            raise _no_run(run_id or "") from None
        return [await self.shown_wait(wait) for wait in waits]

    async def watch(self, run_id: str, after: str | None) -> AsyncGenerator[AgentEvent, None]:
        """The events of a run that the user may see."""
        async with contextlib.aclosing(self.runs.watch(run_id, after=after)) as events:
            async for event in events:
                parent = event.data["parent"] if event.type == "agent_start" else None
                is_hidden = parent and not await self._may_see(parent[0])
                yield replace(event, data=event.data | {"parent": None}) if is_hidden else event

    async def export(self, run_id: str) -> bytes:
        """The export of a run that the user may see."""
        return await self.runs._export(run_id, scope=self.user.labels)

    async def shown_run(self, run: RunInfo) -> RunInfo:
        if run.parent is None or not self.user.labels:
            return run
        waits = [await self.shown_wait(wait) for wait in run.waits]
        if await self._may_see(run.parent):
            return replace(run, waits=waits)
        return replace(run, waits=waits, parent=None, flyte_run=None)  # A job's Flyte run is named after the job.

    async def shown_wait(self, wait: Wait) -> Wait:
        """Return a wait whose `run_id` is the outermost run that the user may see."""
        if wait.run_id == wait.asked_by or await self._may_see(wait.run_id):
            return wait
        outermost = wait.asked_by
        with contextlib.suppress(NotFoundError):  # Its log may lie with its Flyte run's data.
            while (parent := (await self.runs.get(outermost)).parent) and await self._may_see(parent):
                outermost = parent
        return replace(wait, run_id=outermost)

    async def check_wait(self, wait_id: str) -> None:
        """Raise `NotFoundError` unless a wait, open or settled, is within the scope."""
        if not self.user.labels:
            return
        with contextlib.suppress(NotFoundError):
            await self.get(await self.runs.asked_by(wait_id))
            return
        if all(wait.id != wait_id for wait in await self.waits()):  # Its log may lie with its Flyte run's data.
            raise NotFoundError(f"No request has the id {wait_id!r}, or its run no longer waits for it.")

    def check_can_decide(self) -> None:
        if not self.user.can_decide:
            raise HTTPException(403, "You may read these runs, but not change them.")

    async def _may_see(self, run_id: str) -> bool:
        if run_id not in self._visible:
            self._visible[run_id] = not self.user.labels or await self.runs._has_labels(run_id, self.user.labels)
        return self._visible[run_id]

    def _is_in_scope(self, labels: Mapping[str, str]) -> bool:
        return self.user.labels.items() <= labels.items()


def _no_run(run_id: str) -> NotFoundError:
    return NotFoundError(f"No run has the id {run_id!r}.")


async def signed_in(request: Request) -> Viewer:
    try:
        user = await call_any(request.app.state.authenticate, request)
    except ConfigError as error:  # The fault is the app's, and not that of the request.
        raise TypeError(f"authenticate has failed: {error}") from error
    if user is None:
        raise HTTPException(401, request.app.state.how_to_sign_in, headers={"WWW-Authenticate": "Bearer"})
    if not isinstance(user, User):
        raise TypeError(f"authenticate must return a User or None, not {type(user).__name__}.")
    return Viewer(user, request.app.state.runs)


Reader: TypeAlias = Annotated[Viewer, Depends(signed_in)]


async def visible_run(viewer: Reader, id: str) -> RunInfo:
    return await viewer.get(id)


VisibleRun: TypeAlias = Annotated[RunInfo, Depends(visible_run)]


async def changeable_run(viewer: Reader, run: VisibleRun) -> RunInfo:
    viewer.check_can_decide()
    return run


async def decidable_wait(viewer: Reader, id: str) -> str:
    await viewer.check_wait(id)
    viewer.check_can_decide()
    return id


ChangeableRun: TypeAlias = Annotated[RunInfo, Depends(changeable_run)]
DecidableWait: TypeAlias = Annotated[str, Depends(decidable_wait)]
