"""The API that adapters are written against. `docs/adapters.md` shows how the pieces fit."""

from ._codec import Json, to_json
from ._codemode.tool import code_tool
from ._entrypoints import Entrypoints, Request
from ._errors import unrecordable
from ._folder.hold import not_writing
from ._keywords import AgentKeywords, RecordingKeywords
from ._pipeline.transform import apply_transform
from ._private_names import private_names
from ._relay import Relay
from ._run.approval import approve
from ._run.branch import Branch
from ._run.chat_streams import CheckedChatStream
from ._run.decision import Decision, DecisionPoint
from ._run.generated import as_shown
from ._run.lingering import finish_lingering_calls, in_thread, uncancelled
from ._run.lookup import recorded_runs
from ._run.memory import Memory
from ._run.open_run import open_run
from ._run.options import RunOptions
from ._run.outcome import Outcome
from ._run.run import Run
from ._run.steps import Answer, Call, Prompt
from ._run.streams import can_stream
from ._run.verdict import Verdict
from ._sdk import Sdk, ToolFactory
from ._tools.function import Function, schema_of
from ._tools.hints import return_type
from ._tools.mcp import mcp_functions
from ._tools.options import ToolOptions, take_options
from ._tools.tool import Tool, check_names
from ._values.packed import pack, unpack

__all__ = [
    "AgentKeywords",
    "Answer",
    "Branch",
    "Call",
    "CheckedChatStream",
    "Decision",
    "DecisionPoint",
    "Entrypoints",
    "Function",
    "Json",
    "Memory",
    "Outcome",
    "Prompt",
    "RecordingKeywords",
    "Relay",
    "Request",
    "Run",
    "RunOptions",
    "Sdk",
    "Tool",
    "ToolFactory",
    "ToolOptions",
    "Verdict",
    "apply_transform",
    "approve",
    "as_shown",
    "can_stream",
    "check_names",
    "code_tool",
    "finish_lingering_calls",
    "in_thread",
    "mcp_functions",
    "not_writing",
    "open_run",
    "pack",
    "private_names",
    "recorded_runs",
    "return_type",
    "schema_of",
    "take_options",
    "to_json",
    "uncancelled",
    "unpack",
    "unrecordable",
]
