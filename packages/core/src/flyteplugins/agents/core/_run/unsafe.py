"""Tools that must not be repeated blindly."""

from .._codec import Json
from .._errors import ConfigError, OutcomeUnknownError
from .._journal import questions
from .._journal.choice import current_store
from .._journal.protocol import Entry
from .._text import printable
from .attempt import Attempt
from .outcome import Outcome
from .scope import CallScope


async def begin(call: CallScope, use: int, tool: str, args: Json, child: str | None) -> Outcome | None:
    """Record that the tool is about to act. If an earlier attempt got this far, an operator says what became of it.

    Gives the outcome that the operator supplied, or `None` to go ahead. `child` identifies the call's action on a
    cluster. Flyte runs an action once, so going ahead with the same one only waits for it again.
    """
    if (attempt := call.attempt) is None:
        raise ConfigError(
            f"`{tool}` is not retry-safe, which a call inside a task cannot record. Give it to run_agent."
        )
    recorder, path = attempt.recorder, f"{call.path}/$act-{tool}-{use}"
    if earlier := recorder.history.step(path).result:
        if earlier.kind == "act":
            if child and earlier.data.get("child") == child:
                return None
            answer = await _operators_answer(attempt, call.path, earlier, args)
            earlier = await recorder.write(Entry(kind="decision", path=path, data=earlier.data, value=answer))
        if "result" in earlier.value:
            return Outcome(value=earlier.value["result"])
    data = {"id": questions.new_id(), "tool": tool} | ({"child": child} if child else {})
    await recorder.write(Entry(kind="act", path=path, data=data))
    return None


async def _operators_answer(attempt: Attempt, call_path: str, act: Entry, args: Json) -> Json:
    store, question_id = current_store(), act.data["id"]
    where = {"run": attempt.run_id, "agent": attempt.name, "path": call_path, "time": act.time}
    if answer := await questions.post(store.records, {"kind": questions.OUTCOME, **act.data, "args": args, **where}):
        return answer
    raise OutcomeUnknownError(
        printable(f"`{act.data['tool']}` ({call_path} of run {attempt.run_id!r}) was interrupted, and is not ")
        + f"retry-safe. It started at {questions.moment(act.time)}.\nCheck whether it took effect, then: "
        f"flyte agents resolve {question_id}{store.option} --result '\"done\"'  (or --retry)"
    )
