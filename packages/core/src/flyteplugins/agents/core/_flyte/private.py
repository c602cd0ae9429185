"""The pieces of Flyte that we need and that it does not export."""

from flyte._internal.resolvers.default import DefaultTaskResolver
from flyte._utils.asyn import loop_manager
from flyte._utils.asyncify import run_sync_in_thread

__all__ = ["DefaultTaskResolver", "loop_manager", "run_sync_in_thread"]
