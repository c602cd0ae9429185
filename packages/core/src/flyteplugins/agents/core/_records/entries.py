"""The entries of a run's log: one class for each kind of fact. `docs/journal.md` describes how they are stored."""

import time
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from .._codec import Json
from .._usage import NO_TOKENS, Tokens
from .paths import ROOT, StepPath

FORMAT = 2


@dataclass(frozen=True, kw_only=True)
class _Entry:
    """What every entry has.

    Attributes:
        kind: The name under which the class is stored.
        large: The field, or the fields, that may be of any size. A large value is stored as a blob.
        generation: Rises when a step is redone, since a record is never overwritten.
    """

    kind: ClassVar[str]
    large: ClassVar[str | tuple[str, ...]] = ()

    path: StepPath = ROOT
    generation: int = 0
    time: float = field(default_factory=lambda: round(time.time(), 3))


@dataclass(frozen=True, kw_only=True)
class Queued(_Entry):
    """A job was started, or a failed one was queued again. Only the first such entry has its inputs.

    Attributes:
        job: The job's module and function, as `module:function`.
        inputs_digest: A digest of the inputs as they were given, without their defaults.
        by: Who queued a failed job again.
    """

    kind = "queued"
    large = "inputs"

    job: str
    inputs_digest: str = ""
    labels: dict[str, str] | None = None
    budget: dict[str, Json] | None = None
    by: str | None = None
    inputs: Json = None


@dataclass(frozen=True, kw_only=True)
class AttemptStarted(_Entry):
    """An attempt began. Steps of a lower generation than this entry's are no longer replayed.

    Attributes:
        input: Stored only by the first attempt that has this input.
        occurrence: How many runs with the same name and input came before this one in its task or tool call.
        task: The Flyte run's name and the action's.
        parent: The id of the run that started this one, and the path of its call.
        context: A digest of each field of the caller's `deps=` or `context=`.
        tool_context: A digest of each of its values, which are part of `input_digest` too.
        hint: A digest of the agent's instructions, or of a fan-out's element ids.
    """

    kind = "attempt"
    large = "input"

    format: int
    sdk: str
    agent: str
    input_digest: str
    input: Json = None
    occurrence: int = 0
    task: list[str] | None = None
    parent: list[str] | None = None
    labels: dict[str, str] | None = None
    context: dict[str, str] | None = None
    tool_context: dict[str, str] | None = None
    hint: str | None = None


@dataclass(frozen=True, kw_only=True)
class AttemptEnded(_Entry):
    """An attempt finished the run, or raised.

    Attributes:
        error: The exception's type. Its message is left out, because a provider's may quote a key.
        interrupted: The attempt was cancelled or had to wait for a person, so nothing went wrong in it.
        output: The run's output as JSON. A replay does not store it again.
        after: The run beside this one that had finished just before it.
        withdraws: Nobody needs the run's open question any more, unless a later attempt opens it again.
        due: For a job, this and the following fields are as in `JobState`.
    """

    kind = "end"
    large = "output"

    error: str | None = None
    interrupted: bool = False
    after: str | None = None
    withdraws: bool = False
    due: float | None = None
    waits: list[str] | None = None
    strikes: int = 0
    steps: int | None = None
    message: str | None = None
    output: Json = None


@dataclass(frozen=True, kw_only=True)
class Cancelled(_Entry):
    """The run was ended for good."""

    kind = "cancel"

    by: str
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class UnstoredTurn(_Entry):
    """A nested run that has no log took a turn, which counts against this run's budget."""

    kind = "spent"

    model: str
    tokens: Tokens = NO_TOKENS


@dataclass(frozen=True, kw_only=True)
class Turn(_Entry):
    """The model answered.

    Attributes:
        messages: A digest of the messages that were new in the request.
        configuration: The model's name and digests of its instructions, settings and tools, if they have changed.
        calls: The id, name and arguments of each tool call.
    """

    kind = "turn"
    large = ("payload", "text", "calls")

    messages: str = ""
    configuration: dict[str, Json] | None = None
    tokens: Tokens = NO_TOKENS
    ms: int = 0
    payload: Json = None
    text: str = ""
    calls: list[list[Json]] | None = None


@dataclass(frozen=True, kw_only=True)
class CallStarted(_Entry):
    """A tool is about to run. `args` is left out when the turn that asked for the call has them.

    Attributes:
        unsafe_tools: The run's tools that were not retry-safe then. Each writes `UnsafeStarted` before it acts.
    """

    kind = "start"
    large = "args"

    tool: str
    unsafe_tools: list[str] | None = None
    args: Json = None


@dataclass(frozen=True, kw_only=True)
class CallFinished(_Entry):
    """A tool returned, or failed in a way that the model is told about.

    Attributes:
        unstorable: The tool returned, but its result could not be stored. `result` says why.
        references: The Flyte files that the tool returned, which the model may pass to later calls.
        tokens: What the call used, including the runs that it started.
        edits: Without a folder, the old and the new digest of each file that the call is known to have changed.
        exact: The result with its Python types, if `result` alone would not give back an equal value.
        context: What the call changed in the run's `context=` or `deps=`.
    """

    kind = "outcome"
    large = ("result", "extra", "exact", "context")

    tool: str
    failed: bool = False
    media_type: str | None = None
    unstorable: bool = False
    references: dict[str, Json] | None = None
    edits: dict[str, list[str]] | None = None
    tokens: Tokens = NO_TOKENS
    ms: int = 0
    result: Json = None
    extra: Json = None
    exact: Json = None
    context: Json = None


@dataclass(frozen=True, kw_only=True)
class Value(_Entry):
    """Something that every attempt must see alike: a `durable_step`'s result, a session, a clock reading.

    Attributes:
        after: For a `durable_step`, as in `AttemptEnded`.
    """

    kind = "value"
    large = "value"

    after: str | None = None
    value: Json = None


@dataclass(frozen=True, kw_only=True)
class MemoryRead(_Entry):
    """The run read a conversation. It refers to the stored exchanges and does not copy them.

    Attributes:
        id: The id of the exchange that this run will add.
        conversation: The conversation's folder.
        through: The name of the last record that it had.
        store: Where the conversation is, if that is not the store of this log.
    """

    kind = "memory"

    id: str
    conversation: str
    through: str = ""
    window: int | None = None
    store: str | None = None


@dataclass(frozen=True, kw_only=True)
class ApprovalRequested(_Entry):
    """A call needs approval.

    Attributes:
        use: Which invocation of the tool within the call this is.
        by_callback: The program decides, so nobody needs to act while its process is down.
        by_sdk: The program's approver may be the SDK's own.
        store: Where the answer will be, if that is not the store of this log.
        replaces: The ids of open requests for the same call, whose arguments have changed since.
    """

    kind = "request"
    large = "args"

    id: str
    tool: str
    use: int = 1
    expires: float | None = None
    by_callback: bool = False
    by_sdk: bool = True
    store: str | None = None
    replaces: list[str] | None = None
    args: Json = None


@dataclass(frozen=True, kw_only=True)
class ApprovalDecided(_Entry):
    kind = "decision"
    large = ("approved", "by", "reason", "at", "extra")

    id: str
    tool: str
    approved: bool
    by: str
    at: float
    reason: str | None = None
    extra: Json = None


@dataclass(frozen=True, kw_only=True)
class UnsafeStarted(_Entry):
    """A tool that is not retry-safe is about to act.

    Attributes:
        child: Set for a task on a cluster. It acts only with its `Permit`, so a retry can start it again to find out.
        store: Where an operator's answer will be, if that is not the store of this log.
    """

    kind = "act"
    large = "args"

    id: str
    tool: str
    child: str | None = None
    store: str | None = None
    args: Json = None


@dataclass(frozen=True, kw_only=True)
class UnsafeResolved(_Entry):
    """An operator said what became of an interrupted call: it has this `result`, or it may run again."""

    kind = "resolution"
    large = ("by", "at", "retry", "result")

    id: str
    tool: str
    by: str
    at: float
    retry: bool = False
    result: Json = None


@dataclass(frozen=True, kw_only=True)
class Asked(_Entry):
    """`ask_user` waits for an answer or, if there is no `prompt`, `durable_sleep` waits until it `expires`.

    Attributes:
        store: Where the answer will be, if that is not the store of this log.
    """

    kind = "ask"
    large = ("prompt", "schema")

    id: str
    expires: float | None = None
    store: str | None = None
    prompt: str | None = None
    schema: Json = None


@dataclass(frozen=True, kw_only=True)
class Captured(_Entry):
    """The run's folder was scanned. `path` is the run's own call within which that happened, if there is one.

    Attributes:
        number: Counts the run's captures, from 1.
        steps: The step that made the changes, after those that it is within. Each is a run's id, which is empty for
            this run, a path and a generation.
        root: The folder's path, if that is new.
        dropped: The numbers of earlier captures that no longer count.
        postponed: Those of them whose changes are to be made again when their steps are replayed.
        repeats: The postponed captures whose changes these are.
        changes: For each path that differs from the earlier captures, its kind, mode, size and content; or `None`.
    """

    kind = "files"
    large = "changes"

    number: int
    steps: list[list[Json]] | None = None
    root: str | None = None
    dropped: list[int] | None = None
    postponed: list[int] | None = None
    repeats: list[int] | None = None
    changes: Json = None


@dataclass(frozen=True, kw_only=True)
class RestoreStarted(_Entry):
    """Files in the run's folder are about to be written and deleted. The next capture says that this has ended.

    Attributes:
        spares_run: Somebody may want a rescued file back, so `prune` keeps the run.
        replaced: What is there now at the paths that will change, as in `Captured.changes`.
        rescued: Those of them that no capture has. Their content has been stored.
    """

    kind = "restore"
    large = ("replaced", "rescued")

    spares_run: bool = False
    replaced: Json = None
    rescued: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Drifted(_Entry):
    """A retry differed from the record."""

    kind = "drift"

    changes: list[str]
    policy: str


@dataclass(frozen=True, kw_only=True)
class Forked(_Entry):
    """The entries before this one are copies from the run `source`."""

    kind = "fork"

    source: str


@dataclass(frozen=True, kw_only=True)
class Redo(_Entry):
    """The step at `path` is to be done again, in this generation.

    Attributes:
        started: It is a call, which raised or failed.
        turn: The turn that this counts against, if that turn made an attempt fail.
        keys: For each call of the turn that had started, a digest of its tool and arguments, and the path that its
            idempotency key comes from.
    """

    kind = "redo"

    started: bool = False
    turn: str | None = None
    keys: list[list[str]] | None = None


Question: TypeAlias = ApprovalRequested | UnsafeStarted | Asked
StepResult: TypeAlias = Turn | CallFinished | Value | MemoryRead | Question | ApprovalDecided | UnsafeResolved
RunChange: TypeAlias = Queued | AttemptStarted | AttemptEnded | Cancelled | Forked
Entry: TypeAlias = RunChange | CallStarted | Captured | RestoreStarted | Drifted | Redo | UnstoredTurn | StepResult
