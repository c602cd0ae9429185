"""Record where each response of a client ends, so that a replay ends it in the same place.

A response is all that the CLI does for a prompt, up to its `ResultMessage`. One that was interrupted, or that the
provider failed, ends where a replay would go on. The turns after it belong to the next prompt.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

import claude_agent_sdk as sdk

from flyteplugins.agents.core.adapter import Json

from . import _cli
from ._cost import TOTALS
from ._gateway import Exchange, ProviderError
from ._notes import Notes
from ._sdk import Control

T = TypeVar("T")

# The parts of a result that depend on how the response ended, or on calls that a replay skips.
_ENDING = (
    *("result", "structured_output", "terminal_reason", "stop_reason", "num_turns"),
    *("subtype", "is_error", "errors", "api_error_status"),
    *TOTALS,
)
# The CLI ignores an interrupt that comes between two responses, so nothing waits for one longer than this.
_INTERRUPT_SECONDS = 10
# The CLI starts a call before it has read the end of the answer, and nothing tells us when it has.
_END_OF_ANSWER_SECONDS = 0.5


class InterruptedTurnError(ProviderError):
    """The CLI no longer waits for this answer."""


def is_interrupted(result: sdk.ResultMessage) -> bool:
    return result.terminal_reason in _cli.INTERRUPTED


class Responses:
    """The responses of one CLI.

    `on_interrupt` is called when a replay comes to where the program interrupted, with the seconds it had waited then.

    Attributes:
        number: That of the response in progress, or else of the next.
        cut: The keys of the calls that were unfinished when the program interrupted this response.
    """

    def __init__(self, notes: Notes, control: Control, on_interrupt: Callable[[float], None]) -> None:
        self.number = 1
        self.cut: list[str] = []
        self._notes = notes
        self._control = control
        self._on_interrupt = on_interrupt
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._interrupted_after: float | None = None
        self._answer: Json = None
        self._block_arrived = asyncio.Event()
        self._failure: tuple[str, Json] | None = None

    async def ends(self) -> list[Json]:
        """Return how earlier attempts ended this response. There are several only if its turns were redone."""
        return await self._notes.read(f"response-{self.number}")

    async def end_at(self, position: str) -> Json:
        """Return how an earlier attempt ended this response after the turn at `position`, if it did."""
        return next((end for end in reversed(await self.ends()) if end["position"] == position), None)

    def note_answer(self, message: Json) -> None:
        """Take a block of the main agent's answer. The CLI keeps these even if the answer is interrupted."""
        earlier = self._answer["content"] if self._answer and self._answer["id"] == message.get("id") else []
        self._answer = {"id": None, **message, "content": [*earlier, *message["content"]]}
        self._block_arrived.set()

    def stop_waiting(self) -> None:
        """Drop the model requests of the response, which has ended."""
        if not self._over.done():
            self._over.set_result(None)

    async def record_end(self, result: sdk.ResultMessage, position: str, latest: Json) -> None:
        """Record the end of the response, whose last recorded answer is `latest`, and go on to the next."""
        if earlier := await self.end_at(position):
            self._note_replayed_end(earlier)
        else:
            ending = {name: getattr(result, name) for name in _ENDING}
            end: Json = {"position": position, "result": ending, "cut": self.cut}
            if is_interrupted(result) and self._answer and self._answer["id"] != (latest or {}).get("id"):
                end["partial"] = self._answer
            if is_interrupted(result) and self._interrupted_after is not None:
                end["interrupted_after"] = self._interrupted_after
            self._failure = f"response-{self.number}", end
            if is_interrupted(result) or not result.is_error:
                await self.accept_failure()
        self.number, self.cut, self._interrupted_after, self._answer = self.number + 1, [], None, None
        self._over = asyncio.get_running_loop().create_future()

    async def accept_failure(self) -> None:
        """Record a response that failed. Until the program goes on from it, a retry may do better."""
        if failure := self._failure:
            self._failure = None
            await self._notes.add(*failure)

    def expect_interrupt(self, unfinished: list[str], seconds: float) -> None:
        self._interrupted_after, self.cut = seconds, unfinished

    async def unless_interrupted(self, request: Awaitable[T]) -> T:
        """Return the provider's answer. It is dropped if the response is interrupted first."""
        task, over = asyncio.ensure_future(request), self._over
        try:
            either: list[asyncio.Future[Json]] = [task, over]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if self._interrupted_after is not None:
                await asyncio.wait([over], timeout=_INTERRUPT_SECONDS)
            if over.done():
                raise InterruptedTurnError("The response was interrupted.")
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def interrupt_again(self, end: Json = None) -> None:
        """Interrupt a replay that has come to the recorded `end`, and wait until the CLI has ended the response."""
        over = self._over
        if end:
            await self._control.frames.join()  # The program had these messages before it interrupted.
            self._note_replayed_end(end)
        await self._control.send({"subtype": "interrupt"})
        await asyncio.wait([over], timeout=_INTERRUPT_SECONDS)

    async def interrupt_at_call(self, end: Json = None) -> None:
        """Interrupt as a call starts. Too soon, the CLI would tell the model that its answer was interrupted."""
        if not end or end["result"]["terminal_reason"] == _cli.INTERRUPTED_IN_CALL:
            await asyncio.sleep(_END_OF_ANSWER_SECONDS)
        await self.interrupt_again(end)

    async def refuse_turn(self, end: Json, exchange: Exchange) -> NoReturn:
        """End a replay as `end` says, when the CLI asks for a turn that the response never had."""
        result = end["result"]
        if result["terminal_reason"] not in _cli.INTERRUPTED and result["subtype"] == "success" and result["is_error"]:
            raise ProviderError.refusal(str(result["result"]))
        if (partial := end.get("partial")) and exchange.body.get("stream"):
            self._answer = None
            await exchange.begin(partial)
            async with asyncio.timeout(_INTERRUPT_SECONDS):
                while not self._answer or len(self._answer["content"]) < len(partial["content"]):
                    self._block_arrived.clear()
                    await self._block_arrived.wait()
        await self.interrupt_again(end)
        raise InterruptedTurnError("The response was interrupted.")

    def _note_replayed_end(self, end: Json) -> None:
        if "interrupted_after" in end:
            self._on_interrupt(end["interrupted_after"])
