"""What a call must pass before the CLI may run it: the file guard, a person's answers, and `builtin`'s options."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from flyteplugins.agents.core.adapter import Json, Outcome

from . import _cli, _hook_output, _questions
from ._builtin import Builtin
from ._calls import Execute, Step
from ._seen import SeenFiles, file_of


@dataclass(frozen=True, kw_only=True)
class Admission:
    """The live part of a call that the CLI runs. It executes within the call's step.

    Attributes:
        event: The input of the `PreToolUse` hook, with the arguments as the user's hooks left them.
        await_cli: Waits for the CLI's result.
        asks_user: The call is a question for a person.
        has_approver: The CLI can be made to ask `can_use_tool`, which may still deny the call or change it.
    """

    step: Step
    event: Json
    files: SeenFiles
    await_cli: Execute
    options: Builtin | None
    asks_user: bool
    has_approver: bool

    @property
    def writes(self) -> bool | list[Path]:
        """The file that the call edits, or else whether it may write at all."""
        if self.event["tool_name"] in _cli.WRITING_TOOLS:
            return list(filter(None, [file_of(self.event)]))
        return self.event["tool_name"] not in _cli.READING_TOOLS

    async def execute(self) -> Outcome:
        step, args, reply = self.step, self.event["tool_input"], {}
        if isinstance(self.writes, list) and self.writes and await self.files.has_changed(self.writes[0]):
            if step.call.name != _cli.EDIT_TOOL:
                return Outcome(value=_cli.STALE_WRITE, failed=True, extra={"is_error": True})
            step.amend = _cli.as_edit_of_changed_file  # An edit touches only the text that it names.
        if self.asks_user:
            args = await _questions.with_answers(args)
            reply = _hook_output.before_call(permissionDecision="allow", updatedInput=args)
        if self.options is None:
            return await self._run(reply)
        if self.has_approver and not reply:
            step.release(_hook_output.before_call(permissionDecision="ask"))
            either: list[asyncio.Future[Json]] = [step.permitted, step.over]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not step.permitted.done():
                return await self.await_cli()
            args = step.permitted.result()
        elif not reply and await self.options.needs_approval(args):
            reply = _hook_output.before_call(permissionDecision="allow")
        return await self.options.run(args, lambda: self._run(reply))

    async def _run(self, reply: Json) -> Outcome:
        intact = await self.files.intact() if self.writes is True else {}
        self.step.admit(reply)
        outcome = await self.await_cli()
        # `can_use_tool` may have sent the call to another file.
        file = None if outcome.failed else file_of(self.event | {"tool_input": self.step.final_input or {}})
        outcome.extra.update(await self.files.to_record(file, intact))
        return outcome
