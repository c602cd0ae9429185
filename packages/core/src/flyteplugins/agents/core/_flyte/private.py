"""The pieces of Flyte that we need and that it does not export. Those that are slow to import wait for their use."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

# `flyte.extend` has these two, and imports the image builder with them.
from flyte._task import AsyncFunctionTaskTemplate, TaskTemplate
from flyte._utils.asyncify import run_sync_in_thread

from .._process import PerProcess
from .._text import logger
from .shutdown import exit_cleanly

__all__ = ["AsyncFunctionTaskTemplate", "TaskTemplate"]

T = TypeVar("T")

_restarting = PerProcess(threading.Lock)
_inherited_loops: list[object] = []  # Closing one would unregister the parent's sockets.


def default_resolver() -> Any:
    from flyte._internal.resolvers.default import DefaultTaskResolver

    return DefaultTaskResolver()


def restart_background_loop() -> None:
    """Give a forked child a thread for Flyte's own event loop. Without one, every call of Flyte's would hang."""
    from flyte.syncify import syncify

    background = syncify._bg_loop
    with _restarting():
        # The thread that forks is the child's main thread, and all others are gone.
        lost = background.thread is threading.main_thread() or not background.thread.is_alive()
        if lost and background.loop.is_running():  # At exit, Flyte stops the loop itself.
            _inherited_loops.append(background.loop)
            type(background).__init__(background, background.thread.name)


def is_forked() -> bool:
    """Whether this process was forked from the one that imported Flyte."""
    restart_background_loop()
    return bool(_inherited_loops)


async def run_in_thread(call: Callable[[], T]) -> T:
    return await run_sync_in_thread(call)


def object_store(protocol: str, bucket: str) -> Any:
    """The obstore client behind Flyte's storage, with Flyte's endpoint, credentials and retries."""
    import flyte.storage

    filesystem = flyte.storage.get_underlying_filesystem(protocol)
    if not hasattr(filesystem, "_construct_store"):
        raise ValueError(f"{protocol}:// has no conditional writes; use s3://, gs://, abfs:// or a folder")
    exit_cleanly()
    return filesystem._construct_store(bucket)


def scope_of_client() -> tuple[str, str, str]:
    """The organisation, project and domain with which Flyte was initialised. Those that it lacks are empty."""
    from flyte._initialize import _get_init_config

    config = _get_init_config()
    return (config.org or "", config.project or "", config.domain or "") if config else ("", "", "")


async def digest_of_inputs(path: str) -> str:
    """The digest of an action's inputs that is part of its name. It leaves out the custom context."""
    from flyte._internal.runtime.convert import generate_inputs_hash_from_proto
    from flyte._internal.runtime.io import load_inputs

    return generate_inputs_hash_from_proto((await load_inputs(path)).proto_inputs)


async def keep_answer(condition: str) -> None:
    """Flyte takes a condition that was pending at a restart for a task, and would drop the answer that follows."""
    from flyte._internal.controllers import get_controller

    controller: Any = get_controller()
    try:
        action = controller._pending_conditions[condition]
        (await controller.get_action(action.action_id, action.parent_action_name)).type = "condition"
    except (AttributeError, KeyError):
        logger.debug("Flyte's record of the condition %s was not found.", condition, exc_info=True)
