"""Where the public names live. `__init__` loads this on first use."""

from ._agent.agent import Agent
from ._agent.chat import ChatAgent
from ._codec import fingerprint, jsonable
from ._errors import (
    AgentError,
    AlreadyDecidedError,
    BudgetExceededError,
    ConfigError,
    DriftError,
    FolderError,
    JournalError,
    LaunchError,
    NotFoundError,
    OutcomeUnknownError,
    RunCancelledError,
    RunConflictError,
    RunFailedError,
    ToolError,
    ToolOutputError,
    ToolTaskError,
    UnstorableResultError,
)
from ._events import AgentEvent
from ._flyte.image import agents_image
from ._flyte.sync import run_coro_sync, sync_variant
from ._folder.settings import Folder
from ._helpers import ReportTimeline, abbrev, duration_ms, resolve_memory
from ._inspect.info import RunInfo, RunStatus
from ._inspect.memory import delete_memory, read_memory
from ._inspect.runs import Runs
from ._instrumentation import (
    apply_call_wrapper,
    apply_instrumentation,
    instrumented_frameworks,
    register_call_wrapper,
    register_instrumentor,
    unregister_call_wrapper,
    unregister_instrumentor,
)
from ._pipeline.change import StateDelta, StateReplacement
from ._pipeline.factories import S
from ._pipeline.fan_out import fan_out
from ._pipeline.transform import STransform, step
from ._records.waits import Wait
from ._report.tab import flush_report
from ._run.ask import ask_user, durable_sleep
from ._run.budget import Budget
from ._run.durable_step import durable_step
from ._run.limits import CodeLimits
from ._run.options import Decision
from ._run.supervisor import RunSuspended
from ._tools.generic import tool
from ._tools.markers import Context, ExecutionContext, Input, Param, Task
from ._tools.resolver import ToolTaskResolver, attach_tool_resolver
from ._tools.task_inputs import coerce_tool_args, task_json_schema
from ._usage import RunResult, Tokens, Usage
from ._worker.worker import Worker

__all__ = [
    "Agent",
    "AgentError",
    "AgentEvent",
    "AlreadyDecidedError",
    "Budget",
    "BudgetExceededError",
    "ChatAgent",
    "CodeLimits",
    "ConfigError",
    "Context",
    "Decision",
    "DriftError",
    "ExecutionContext",
    "Folder",
    "FolderError",
    "Input",
    "JournalError",
    "LaunchError",
    "NotFoundError",
    "OutcomeUnknownError",
    "Param",
    "ReportTimeline",
    "RunCancelledError",
    "RunConflictError",
    "RunFailedError",
    "RunInfo",
    "RunResult",
    "RunStatus",
    "RunSuspended",
    "Runs",
    "S",
    "STransform",
    "StateDelta",
    "StateReplacement",
    "Task",
    "Tokens",
    "ToolError",
    "ToolOutputError",
    "ToolTaskError",
    "ToolTaskResolver",
    "UnstorableResultError",
    "Usage",
    "Wait",
    "Worker",
    "abbrev",
    "agents_image",
    "apply_call_wrapper",
    "apply_instrumentation",
    "ask_user",
    "attach_tool_resolver",
    "coerce_tool_args",
    "delete_memory",
    "durable_sleep",
    "durable_step",
    "duration_ms",
    "fan_out",
    "fingerprint",
    "flush_report",
    "instrumented_frameworks",
    "jsonable",
    "read_memory",
    "register_call_wrapper",
    "register_instrumentor",
    "resolve_memory",
    "run_coro_sync",
    "step",
    "sync_variant",
    "task_json_schema",
    "tool",
    "unregister_call_wrapper",
    "unregister_instrumentor",
]
