"""The one reading of a run's log. The running attempt, the store's index and every reader use it."""

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from .._codec import Json
from .._usage import NO_TOKENS, Spend, Tokens
from .entries import (
    ApprovalDecided,
    ApprovalRequested,
    Asked,
    AttemptEnded,
    AttemptStarted,
    CallFinished,
    CallStarted,
    Cancelled,
    Captured,
    Entry,
    Forked,
    MemoryRead,
    Question,
    Queued,
    Redo,
    RestoreStarted,
    StepResult,
    Turn,
    UnsafeResolved,
    UnsafeStarted,
    UnstoredTurn,
    Value,
)
from .job import JobState
from .paths import ROOT, StepPath

# A `durable_step` is stored as a run of its own, with this as its SDK and one value, which finishes it.
DURABLE_STEP = "step"
PIPELINE = "pipeline"
JOB = "job"
# Where a run notes the conversations that it read: its own, and a pipeline's `app:` state.
MEMORY_PATHS = (ROOT.note("memory"), ROOT.note("app"))


class Ending(enum.StrEnum):
    """How a run's latest attempt ended."""

    RETURNED = "returned"
    RAISED = "raised"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class RecordedStep:
    """The latest generation of one path. `started` without a `result` is a call that an attempt did not finish."""

    generation: int = 0
    started: bool = False
    result: StepResult | None = None


_NOT_RECORDED = RecordedStep()


@dataclass
class Start:
    """One attempt's start of a call. `waiting` says that it never got past its approval."""

    time: float
    unsafe_tools: list[str]
    waiting: bool


@dataclass
class Approval:
    request: ApprovalRequested
    decision: ApprovalDecided | None = None


@dataclass(kw_only=True)
class RunState:
    """What a run's entries add up to.

    Attributes:
        origin: Shared by the runs that one task or call starts under one name. It is empty with a `run_id=`.
        length: How many entries there are.
        ending: `None` if the latest attempt has not recorded its end, because it is live or has died.
        finished: The run has an output. Only redoing one of its steps makes it unfinished again.
        copies_memory: Its log has a copy of a conversation, as in format 1, a fork or an import.
        edits: Every version that its calls have recorded of each file that they edited, oldest first.
        tokens: What its turns and its finished calls have used, in all attempts.
        spend: The tokens of its own `turns`, by model.
        steps: How many turns and calls it has recorded.
        open_calls: The calls that started and have no outcome. Those that the run has left behind map to `False`.
        executing: The calls that the latest attempt has started and not yet ended.
        questions: The approval requests and unsafe calls that the log has no answer to, by id.
        finished_after: The run beside it that had finished just before it first did, at `finished_at`.
        starts: Every start of each call that has no outcome.
        approvals: For each call that has no outcome or was denied, what was asked and decided within it, by path.
        binding: The calls of each branch's latest turn that must not be taken back, because something within them has
            succeeded, was decided on or is not retry-safe.
        times_taken_back: How often each turn, or its failed calls, has been redone because it made an attempt fail.
        kept_keys: For each turn that was taken back, the `keys` of its calls.
    """

    id: str
    origin: str = ""
    length: int = 0
    started: float = 0
    updated: float = 0
    attempts: int = 0
    first_attempt: AttemptStarted | None = None
    last_attempt: AttemptStarted | None = None
    ending: Ending | None = None
    error: str | None = None
    finished: bool = False
    output: Json = None
    forked: bool = False
    copies_memory: bool = False
    has_folder: bool = False
    has_rescued_files: bool = False
    edits: dict[str, list[str]] = field(default_factory=dict)
    cancelled: Cancelled | None = None
    job: JobState | None = None
    labels: dict[str, str] = field(default_factory=dict)
    turns: int = 0
    steps: int = 0
    tokens: Tokens = NO_TOKENS
    spend: Spend = field(default_factory=Spend)
    open_calls: dict[StepPath, bool] = field(default_factory=dict)
    executing: set[StepPath] = field(default_factory=set)
    questions: dict[str, Question] = field(default_factory=dict)
    finished_at: float = 0
    finished_after: str | None = None
    starts: dict[StepPath, list[Start]] = field(default_factory=dict)
    approvals: dict[StepPath, dict[StepPath, Approval]] = field(default_factory=dict)
    binding: set[StepPath] = field(default_factory=set)
    times_taken_back: Counter[str] = field(default_factory=Counter)
    kept_keys: dict[StepPath, list[list[str]]] = field(default_factory=dict)
    newest_generation: int = 0
    _steps: dict[StepPath, RecordedStep] = field(default_factory=dict)
    _models: dict[StepPath, str] = field(default_factory=dict)
    _acting: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, run_id: str, origin: str, entries: Iterable[Entry]) -> "RunState":
        state = cls(id=run_id, origin=origin)
        for entry in entries:
            state.add(entry)
        return state

    @property
    def parent(self) -> tuple[str, StepPath] | None:
        """The id of the run that started this one, and the path of its call."""
        parent = self.first_attempt and self.first_attempt.parent
        return (parent[0], StepPath(parent[1])) if parent and parent[0] != self.id else None

    @property
    def parent_call(self) -> StepPath:
        """The path of the parent's call that started this run. It is empty if no call did."""
        return self.parent[1] if self.parent else ROOT

    @property
    def agent(self) -> str:
        return self.job.function if self.job else self.first_attempt.agent if self.first_attempt else ""

    @property
    def sdk(self) -> str:
        return JOB if self.job else self.first_attempt.sdk if self.first_attempt else ""

    @property
    def has_ended(self) -> bool:
        """Whether the run is finished or cancelled, so that nothing is left to resume."""
        return self.finished or self.cancelled is not None

    def step(self, path: StepPath) -> RecordedStep:
        return self._steps.get(path, _NOT_RECORDED)

    def results(self, within: StepPath = ROOT) -> Iterator[StepResult]:
        """The recorded results at or under a path, except those that have been handed out."""
        return (step.result for path, step in list(self._steps.items()) if step.result and within.contains(path))

    def forget(self, path: StepPath) -> None:
        """Drop a result that has been handed out, so that memory does not grow with the run."""
        self._steps.pop(path, None)

    def model_of(self, turn: StepPath) -> str:
        """The model that the latest turn of this turn's branch was recorded with."""
        return self._models.get(turn.parent, "")

    def is_acting(self, question: Question) -> bool:
        """Whether it was the latest attempt that started this unsafe call."""
        return question.id in self._acting

    def add(self, entry: Entry) -> None:
        self.length += 1
        self.started, self.updated = self.started or entry.time, entry.time
        self.newest_generation = max(self.newest_generation, entry.generation)
        match entry:
            case Turn():
                self._add_turn(entry)
            case CallStarted():
                self._start_call(entry)
            case CallFinished():
                self._finish_call(entry)
            case AttemptStarted():
                self._start_attempt(entry)
            case AttemptEnded():
                self._end_attempt(entry)
            case Asked():
                self._keep(entry)
                self.questions = {entry.id: entry}
            case ApprovalRequested() | UnsafeStarted():
                self._open_question(entry)
            case ApprovalDecided() | UnsafeResolved():
                self._close_question(entry)
            case Value() if self.last_attempt and self.last_attempt.sdk == DURABLE_STEP:
                self._keep(entry)
                self.steps += 1
                self._end_attempt(AttemptEnded(time=entry.time, after=entry.after, output=entry.value))
            case Value() | MemoryRead():
                self._keep(entry)
                self.copies_memory |= isinstance(entry, Value) and entry.path in MEMORY_PATHS
            case Captured():
                self.has_folder = True
            case RestoreStarted():
                self.has_rescued_files |= entry.spares_run
            case Redo():
                self._redo(entry)
            case Queued():
                self._queue(entry)
            case Cancelled():
                self.cancelled, self.ending, self.error = entry, Ending.INTERRUPTED, None
                self._abandon(lambda _: True)
            case UnstoredTurn():
                self.turns += 1
                self.spend.add(entry.model, entry.tokens)
            case Forked():
                self.forked, self.started = True, entry.time
                self.times_taken_back.clear()
                self.finished, self.output, self.ending = False, None, Ending.INTERRUPTED

    def _keep(self, entry: StepResult) -> None:
        self._steps[entry.path] = RecordedStep(entry.generation, result=entry)

    def _open_question(self, entry: ApprovalRequested | UnsafeStarted) -> None:
        self._keep(entry)
        self._acting.add(entry.id)
        if isinstance(entry, UnsafeStarted):
            self._bind(entry.path.parent)
        else:
            for replaced in entry.replaces or ():
                self.questions.pop(replaced, None)
            self.approvals.setdefault(entry.path.parent, {})[entry.path] = Approval(entry)
            self._set_waiting(entry.path.parent, waiting=True)
        self.questions[entry.id] = entry

    def _close_question(self, entry: ApprovalDecided | UnsafeResolved) -> None:
        self._keep(entry)
        self._bind(entry.path.parent)
        self.questions.pop(entry.id, None)
        if isinstance(entry, ApprovalDecided) and (asked := self.approvals.get(entry.path.parent, {}).get(entry.path)):
            asked.decision = entry
            self._set_waiting(entry.path.parent, waiting=False)

    def _set_waiting(self, call: StepPath, *, waiting: bool) -> None:
        for start in self.starts.get(call, [])[-1:]:
            start.waiting = waiting

    def _bind(self, path: StepPath) -> None:
        while path and path.without_generations().turn_number is None:
            self.binding.add(path)
            path = path.parent

    def _queue(self, entry: Queued) -> None:
        self.job = self.job or JobState(name=entry.job, inputs=entry.inputs, inputs_digest=entry.inputs_digest)
        self.job.queue(entry)
        self.labels |= entry.labels or {}
        self.ending, self.error = Ending.INTERRUPTED, None

    def _start_attempt(self, entry: AttemptStarted) -> None:
        if self.last_attempt and entry.generation > self.last_attempt.generation:  # Redone from the start.
            self.finished, self.output = False, None
            self._abandon(lambda _: True)
        self.attempts += 1
        self.labels = (entry.labels or {}) | self.labels
        self.first_attempt, self.last_attempt = self.first_attempt or entry, entry
        self.ending = self.error = None
        self.executing.clear()
        self._acting.clear()

    def _end_attempt(self, entry: AttemptEnded) -> None:
        self.executing.clear()
        if self.job:
            self.job.end_attempt(entry)
        if entry.withdraws:
            self.questions.clear()
        if entry.error is None:
            if not self.finished:
                self.finished_at, self.finished_after = entry.time, entry.after
            self.ending, self.finished = Ending.RETURNED, True
            self.output = self.output if entry.output is None else entry.output
            self._abandon(lambda _: True)
        else:
            self.ending, self.error = Ending.INTERRUPTED if entry.interrupted else Ending.RAISED, entry.error

    def _add_turn(self, entry: Turn) -> None:
        self._keep(entry)
        self.finished, self.output, branch = False, None, entry.path.parent
        if entry.configuration:
            self._models[branch] = entry.configuration["model"]
        self.tokens, self.turns, self.steps = self.tokens + entry.tokens, self.turns + 1, self.steps + 1
        self.spend.add(self._models.get(branch, ""), entry.tokens)
        self._abandon(lambda path: path.turn_within(branch) is not None)  # The branch has gone on without those calls.
        self.binding = {path for path in self.binding if path.turn_within(branch) is None}

    def _start_call(self, entry: CallStarted) -> None:
        path = entry.path
        self._steps[path] = RecordedStep(entry.generation, started=True)
        if (plain := path.without_generations()) != path:  # It takes the place of an earlier generation.
            self._abandon(lambda other: plain.contains(other.without_generations()) and not path.contains(other))
        self.finished, self.output = False, None
        waiting = any(one.request.id in self.questions for one in self.approvals.get(path, {}).values())
        self.starts.setdefault(path, []).append(Start(entry.time, entry.unsafe_tools or [], waiting))
        self.open_calls[path] = True
        self.executing.add(path)

    def _finish_call(self, entry: CallFinished) -> None:
        self._keep(entry)
        self.tokens, self.steps = self.tokens + entry.tokens, self.steps + 1
        for name, versions in (entry.edits or {}).items():
            self.edits.setdefault(name, []).extend(versions)
        self.open_calls.pop(entry.path, None)
        self.executing.discard(entry.path)
        self._abandon(entry.path.contains)
        self.starts.pop(entry.path, None)
        asked = self.approvals.get(entry.path, {}).values()
        # A call without a stored result may be run again, and a denial must outlast the redoing of its turn.
        if not (entry.unstorable or any(one.decision and not one.decision.approved for one in asked)):
            self.approvals.pop(entry.path, None)
        # A hook or an output function only handles the answer. If that is refused, the SDK runs them for the next.
        if (not entry.failed or entry.unstorable) and not entry.path.is_sdk_step:
            self._bind(entry.path)

    def _redo(self, entry: Redo) -> None:
        if self.finished and not entry.started:  # Format 1 could take back the answer of a run that had finished.
            return
        if entry.turn:
            self.times_taken_back[entry.turn] += 1
        if entry.keys:
            self.kept_keys.setdefault(entry.path, []).extend(entry.keys)
        self._steps[entry.path] = RecordedStep(entry.generation, started=entry.started)
        self.executing.discard(entry.path)
        if not entry.started:
            self._abandon(lambda path: entry.path.contains(path.without_generations()))

    def _abandon(self, left_behind: Callable[[StepPath], bool]) -> None:
        """Stop counting the open calls and questions that no attempt will come back to."""
        for path in [path for path, current in self.open_calls.items() if current and left_behind(path)]:
            self.open_calls[path] = False
            self.executing.discard(path)
        for question in [question for question in self.questions.values() if left_behind(question.path)]:
            del self.questions[question.id]
