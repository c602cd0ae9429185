"""The undocumented CLI behaviour that this adapter relies on. `tests/test_canary.py` checks it."""

import re

from flyteplugins.agents.core.adapter import Json

# Makes the CLI say what each request is for.
HINTS = {"CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1"}
SESSION_HEADER = "x-claude-code-session-id"
AGENT_HEADER = "x-claude-code-agent-id"
PURPOSE_HEADER = "x-claude-code-request-class"
TURN_PURPOSES = ("main", "subagent")
COMPACTION = "compaction"

CALL_ID = "claudecode/toolUseId"
RESULT_LIMIT = "anthropic/maxResultSizeChars"
OUTPUT_TOOL = "StructuredOutput"
SHELL_TOOL = "Bash"
AGENT_TOOL = "Agent"
EXIT_PLAN_TOOL = "ExitPlanMode"
QUESTION_TOOL = "AskUserQuestion"
READ_TOOL = "Read"
EDIT_TOOL = "Edit"
# The CLI's first message lists some tools by their former names.
CURRENT_NAMES = {"Task": AGENT_TOOL}
# After these commands the CLI is in another session, whose requests the gateway takes for another program's.
SESSION_COMMANDS = ("/clear", "/new", "/reset", "/resume")
# The model of an answer that the CLI has written itself, such as the output of `/context`.
NO_MODEL = "<synthetic>"
# The `terminal_reason` of a response that was interrupted.
INTERRUPTED_IN_CALL = "aborted_tools"
INTERRUPTED = ("aborted_streaming", INTERRUPTED_IN_CALL)

RESET_FOLDER = "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR"
CHECKPOINTING = "CLAUDE_CODE_ENABLE_SDK_FILE_CHECKPOINTING"
NO_BACKGROUND = "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS"
DESCRIPTION_LIMIT = "CLAUDE_CODE_MAX_MCP_DESCRIPTION_LENGTH"

# These tools call a model themselves, and turn a provider's error into a tool error.
MODEL_CALLING_TOOLS = ("WebFetch", "WebSearch")
# These tools change only the CLI's own state, which later calls need: it edits no file that it has not read.
CLI_STATE_TOOLS = ("Read", "Skill", "TaskCreate", "TaskUpdate", "TodoWrite", "ToolSearch")
# The CLI runs each of these alone, and finds it invalid once it has been made.
WRITING_TOOLS = ("Edit", "NotebookEdit", "Write")
# The argument in which each of those names its file.
EDITED_FILE = ("file_path", "notebook_path")
READING_TOOLS = (
    *("Glob", "Grep", "Read", "TaskCreate", "TaskUpdate", "TodoWrite", "ToolSearch"),
    *(QUESTION_TOOL, *MODEL_CALLING_TOOLS),
)
# Where the CLI makes a new Git worktree each time that it starts an isolated sub-agent.
AGENT_WORKTREES = "/.claude/worktrees/agent-"
# These tools keep working after their call ends, or put the session in a state that a new CLI would not have.
UNRECORDABLE_TOOLS = (
    "CronCreate",
    "EnterPlanMode",
    "EnterWorktree",
    "Monitor",
    "ScheduleWakeup",
    "SendMessage",
    "Workflow",
)

# How the CLI tells the model why a hook has kept the agent from stopping.
STOP_FEEDBACK = re.compile(r"^(?:Subagent)?Stop hook feedback:\n(.*)\n</system-reminder>", re.DOTALL | re.MULTILINE)

FAILED_PERMISSION_REQUEST = "Tool permission request failed: Error: "
STALE_WRITE = (
    "<tool_use_error>File has been modified since read, either by the user or by a linter. "
    "Read it again before attempting to write it.</tool_use_error>"
)
_EDITED = "has been updated successfully."
_STALE_EDIT = (
    " (note: the file had been modified on disk since you last read it \u2014 the edit applied cleanly, but the file "
    "contains other changes not in your context. Read it before edits that depend on surrounding content.)"
)

_OPENING = "<system-reminder>"
_TRAILING_REMINDERS = re.compile(r"\n\n<system-reminder>\n.*</system-reminder>\s*\Z", re.DOTALL)


def as_edit_of_changed_file(result: Json) -> Json:
    """Return the result of an `Edit` as the CLI words it when it knows that somebody else has changed the file."""
    start, found, _ = result.partition(_EDITED) if isinstance(result, str) else ("", "", "")
    return start + found + _STALE_EDIT if found else result


def is_reminder(text: str) -> bool:
    return text.startswith(_OPENING) and text.rstrip().endswith("</system-reminder>")


def kept_apart(reminders: list[str]) -> list[str]:
    """Return the reminders one by one if the CLI would not append them to a result, as after a `PreToolUse` context."""
    if not (reminders and re.match(rf"{_OPENING}\nPreToolUse:\S+ hook additional context: ", reminders[0])):
        return []
    return one_by_one(reminders)


def one_by_one(reminders: list[str]) -> list[str]:
    return [one for text in reminders for one in re.split(rf"(?<=</system-reminder>)\n\n(?={_OPENING})", text)]


def replace_hook_context(text: str, placeholder: str, replacements: list[str]) -> str:
    """Replace the notice in which the CLI passes on `placeholder`, the context that our hook gave, with others."""
    notice = rf"(?:PreToolUse:\S+|PostToolBatch) hook additional context: {placeholder}"
    pattern = rf"({_OPENING}\n)?{notice}(\n</system-reminder>)?"
    return re.sub(pattern, lambda at: "\n\n".join(f"{at[1] or ''}{one}{at[2] or ''}" for one in replacements), text)


def split_reminders(content: Json) -> tuple[Json, list[str]]:
    """Split a tool result into its own content and the reminders that the CLI appended to it."""
    if isinstance(content, str):
        found = _TRAILING_REMINDERS.search(content)
        return (content[: found.start()], [found[0][2:]]) if found else (content, [])
    own, reminders = list(content), list[str]()
    while own and own[-1].get("text", "").startswith(_OPENING):
        reminders.insert(0, own.pop()["text"].removesuffix("\n") if reminders else own.pop()["text"])
    if reminders and own and own[-1]["type"] == "text":
        own[-1] = {**own[-1], "text": own[-1]["text"].removesuffix("\n")}
    return own, reminders


def with_reminders(content: Json, reminders: list[str]) -> Json:
    """The inverse of `split_reminders`."""
    if not reminders:
        return content
    if isinstance(content, str):
        return "\n\n".join([content.strip(), *reminders])
    own = list(content)
    for text in one_by_one(reminders):
        if own and own[-1]["type"] == "text":
            own[-1] = {**own[-1], "text": own[-1]["text"] + "\n"}
        own.append({"type": "text", "text": text})
    return own
