"""Save each artifact once, although the callback or plug-in that saves it runs again in every attempt."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from google.adk.agents import InvocationContext
from google.adk.artifacts import BaseArtifactService
from google.genai import types

from flyteplugins.agents.core import fingerprint
from flyteplugins.agents.core.adapter import Json, Run, to_json

from . import _codec

T = TypeVar("T")

# A step's own code may save something else when it runs again after a crash, so there the content counts.
IN_STEP = "step"


class Saved(NamedTuple):
    filename: str
    version: int
    artifact: object
    metadata: dict[str, Any] | None


_place: ContextVar[str | None] = ContextVar("flyteplugins.agents.adk.artifact_place", default="")
_collectors: ContextVar[tuple[list[Saved], ...]] = ContextVar("flyteplugins.agents.adk.artifacts", default=())


@contextlib.contextmanager
def _holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def saved_from(place: str | None) -> contextlib.AbstractContextManager[None]:
    """Name the code that saves artifacts within the block. With `None`, each is saved whether or not it was before."""
    return _holding(_place, place)


def collecting(saved: list[Saved]) -> contextlib.AbstractContextManager[None]:
    return _holding(_collectors, (*_collectors.get(), saved))


def saving_once(service: BaseArtifactService, note: Callable[[str], tuple[Run, str]]) -> BaseArtifactService:
    """Copy a service. `note` gives the current run, and a name for the next occurrence of a save in it."""

    async def save_artifact(*, artifact: types.Part, custom_metadata: dict[str, Any] | None = None, **file: Any) -> int:
        version: int | None = None

        async def save() -> int:
            nonlocal version
            version = await service.save_artifact(artifact=artifact, custom_metadata=custom_metadata, **file)
            return version

        if (place := _place.get()) is not None:
            content = _codec.tagged(artifact) if place == IN_STEP else None
            run, name = note(f"artifact-{fingerprint({'in': place, 'file': file['filename'], 'is': content})[:12]}")
            recorded: int = await run.once(name, save)
            if version is None and recorded in await service.list_versions(**file):
                version = recorded
        saved = Saved(file["filename"], await save() if version is None else version, artifact, custom_metadata)
        for collector in _collectors.get():
            collector.append(saved)
        return saved.version

    copied = copy.copy(service)
    vars(copied)["save_artifact"] = save_artifact
    return copied


def dump(saved: Iterable[Saved]) -> Json:
    return [[one.filename, one.version, _codec.tagged(one.artifact), to_json(one.metadata)] for one in saved]


async def restore(records: Iterable[Json], invocation: InvocationContext) -> None:
    """Save a finished step's artifacts again, but only if the service has lost them, as one in memory does."""
    service, session = invocation.artifact_service, invocation.session
    for filename, version, stored, metadata in records if service else ():
        assert service is not None
        file = {"app_name": session.app_name, "user_id": session.user_id, "session_id": session.id}
        if version in await service.list_versions(filename=filename, **file):
            for collector in _collectors.get():
                collector.append(Saved(filename, version, _codec.untagged(stored), metadata))
            continue
        with saved_from(None):
            artifact = _codec.untagged(stored)
            await service.save_artifact(filename=filename, artifact=artifact, custom_metadata=metadata, **file)
