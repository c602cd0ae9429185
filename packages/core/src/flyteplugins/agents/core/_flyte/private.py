"""The pieces of Flyte that we need and that it does not export."""

from typing import Any

import flyte.storage
from flyte._internal.controllers import get_controller
from flyte._internal.resolvers.default import DefaultTaskResolver
from flyte._utils.asyn import loop_manager
from flyte._utils.asyncify import run_sync_in_thread

from .._text import logger

__all__ = ["DefaultTaskResolver", "keep_answer", "loop_manager", "object_store", "run_sync_in_thread"]


def object_store(protocol: str, bucket: str) -> Any:
    """The obstore client behind Flyte's storage, with Flyte's endpoint, credentials and retries."""
    filesystem = flyte.storage.get_underlying_filesystem(protocol)
    if not hasattr(filesystem, "_construct_store"):
        raise ValueError(f"{protocol}:// has no conditional writes; use s3://, gs://, abfs:// or a folder")
    return filesystem._construct_store(bucket)


async def keep_answer(condition: str) -> None:
    """Flyte takes a condition that was pending at a restart for a task, and would drop the answer that follows."""
    controller: Any = get_controller()
    try:
        action = controller._pending_conditions[condition]
        (await controller.get_action(action.action_id, action.parent_action_name)).type = "condition"
    except (AttributeError, KeyError):
        logger.debug("Flyte's record of the condition %s was not found.", condition, exc_info=True)
