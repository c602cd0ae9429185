"""Record model calls as steps."""

import asyncio
import collections
import functools
import itertools
import secrets
from collections.abc import Callable

import claude_agent_sdk as sdk

from flyteplugins.agents.core.adapter import Answer, Json, Memory, Prompt, Run

from . import _cli, _codec, _memory
from ._calls import Step
from ._gateway import Exchange, ProviderError
from ._history import History, digest
from ._notes import Notes
from ._requests import RequestParser
from ._responses import InterruptedTurnError, Responses
from ._seen import SeenFiles
from ._shell import Shell


class Conversation:
    """The requests of one agent: the main one, or one call of a sub-agent.

    `failure` is the error of its latest turn, if that got no answer. `side_failures` are those of its other requests.
    `position` names the latest turn, in the same way in every attempt. `stopping` says that a hook stopped the
    conversation after a call of that turn, and that the CLI does not know because it skipped the call. Only the
    main agent has a `shell`, because each command of a sub-agent starts in the main agent's folder.

    A run that takes several prompts has `responses`. Its `new_prompts` are digests of those since the latest turn.
    """

    def __init__(
        self,
        run: Run,
        instructions: object,
        settings: object,
        on_step: Callable[[Step], None],
        shell: Shell | None,
        files: SeenFiles,
    ) -> None:
        self.run = run
        self.files = files
        self.responses: Responses | None = None
        self.new_prompts: list[str] = []
        self.on_turn: Callable[[], None] = lambda: None
        self.is_resumed = False
        self.shell = shell
        self.failure: ProviderError | None = None
        self.side_failures: dict[str, ProviderError] = {}
        self.steps: list[Step] = []
        self.notes = Notes(run)
        self.position = "0"
        self.stopping = False
        self._placeholders: dict[str, list[str]] = {}
        self._replaced_inputs: dict[str, Json] = {}
        self._before_move: dict[str, Json] = {}
        self._instructions = instructions
        self._settings = settings
        self._on_step = on_step
        self._history = History()
        self._parser = RequestParser()
        self._memory = run.memory.messages if run.memory else ()
        self._restored: dict[str, Json] = {}
        self._turns = 0
        self._latest: Json = None
        self._latest_for_cli: Json = None
        self._delivered = True
        self._locks = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)

    def exchange(self) -> Memory:
        return Memory(_memory.messages_to_keep(self._history.sent, self._latest) if self._latest else ())

    async def end(self) -> Json:
        """Return where and how an earlier attempt finished the run, or else ended the current response at this turn."""
        if self.responses:
            return await self.responses.end_at(self.position) if self.shell else None
        return next(iter(await self.notes.read(f"end-{self.run.revision}")), None)

    async def record_end(self, result: Json) -> None:
        if not await self.end():
            await self.notes.add(f"end-{self.run.revision}", {"position": self.position, "result": result})

    async def settle(self) -> None:
        """Wait until no turn is being recorded, now that the CLI has given up on any."""
        async with self._locks[""]:
            self._delivered = True

    async def end_response(self, result: sdk.ResultMessage) -> None:
        assert self.responses is not None
        await self.responses.record_end(result, self.position, self._latest)
        self.stopping = False

    async def stops_at(self, event: str) -> bool:
        """Whether a replay must stop the CLI at this hook event, because an earlier attempt went no further."""
        if self.stopping:
            return True
        if self.responses and self.shell:  # The next prompt would show that a hook had stopped it. See `refuse_turn`.
            return False
        if not (end := await self.end()):
            return event == "PostToolBatch" and bool(self.steps) and self._finished_here()
        if end["position"] != self.position:
            return False
        return event != "PostToolBatch" or end["result"]["terminal_reason"] != "completed"

    def rejected_before(self, current: Step | None) -> list[Step]:
        """Return the finished calls that the CLI now finds invalid, such as an edit that has already been made.

        They are those before `current`, or else all those of the turn. A file is never written beside another call.
        """
        earlier = itertools.takewhile(lambda step: step is not current, self.steps)
        missed = [step for step in earlier if step.was_finished and not (step.announced or step.skipped)]
        return [step for step in missed if current is None or step.call.name in _cli.WRITING_TOOLS]

    def went_on(self) -> bool:
        """Whether an earlier attempt took another turn after the latest one."""
        return self.run.branch().has_later_turn

    def _finished_here(self) -> bool:
        """Whether the run finished after the latest turn. A sub-agent, or a run of version 0.1.0, has no `end`."""
        return self.run._attempt.state.finished and not self.went_on() and self.run.options.on_drift != "rerun"

    async def stop_feedback(self) -> list[str]:
        """Return what the hooks said that kept the agent from stopping after the latest turn, if any did."""
        return await self.notes.read(f"stop-feedback-{self.position}")

    def placeholder_for(self, notices: list[str]) -> str:
        """Return a context for our hook to give, in place of which the model will get `notices`."""
        self._placeholders[placeholder := secrets.token_hex(16)] = notices
        return placeholder

    def with_notices(self, text: str) -> str:
        """Return a text of the CLI's with the notices in place of each placeholder."""
        for placeholder, notices in self._placeholders.items():
            if placeholder in text:
                text = _cli.replace_hook_context(text, placeholder, notices).replace(placeholder, "\n".join(notices))
        return text

    def input_before(self, text: str) -> Json:
        """Return the arguments of the finished command whose stand-in is in `text`, if there is one."""
        return next((args for mark, args in self._replaced_inputs.items() if mark in text), None)

    def _as_first_written(self, body: Json) -> Json:
        """Undo in a request what we told the CLI only in order to replay finished calls."""

        def original(block: Json) -> Json:
            command = str(block["input"].get("command")) if block.get("name") == _cli.SHELL_TOOL else ""
            given = self._replaced_inputs.get(command.rpartition(" ")[2]) or self._before_move.get(block.get("id"))
            return {**block, "input": given} if given else block

        messages = _codec.map_text(body["messages"], self.with_notices) if self._placeholders else body["messages"]
        if self._replaced_inputs or self._before_move:
            messages = [
                m if isinstance(m["content"], str) else m | {"content": list(map(original, m["content"]))}
                for m in messages
            ]
        return {**body, "messages": messages}

    def _notices(self) -> dict[str, list[str]]:
        """What hooks told the model after each of the latest calls, if we had to repeat any of that."""
        repeated = any(step.skipped and step.notices for step in self.steps)
        return {step.call.id: step.notices for step in self.steps} if repeated else {}

    async def _with_stand_ins(self, message: Json) -> Json:
        """Return the latest answer with a plain `cd` in place of each finished command that changed the folder."""
        if not self.shell:
            return message
        content = list(message["content"])
        places = [place for place, block in enumerate(content) if _codec.is_call(block)]
        for place, step in zip(places, self.steps, strict=True):
            block, step.start_folder = content[place], self.shell.unconfirmed
            is_finished_command = step.was_finished and block["name"] == _cli.SHELL_TOOL
            if is_finished_command and (command := self.shell.replay(step.call, await step.replay())):
                step.stand_in, self._replaced_inputs[mark := secrets.token_hex(16)] = True, block["input"]
                # The CLI runs commands that it knows to be harmless side by side, and the next one must wait for this.
                content[place] = {**block, "input": {"command": f"{command} && wait && : {mark}"}}
        return {**message, "content": content}

    def _relocated(self, message: Json) -> Json:
        """Return an answer whose calls name the folder's new path, if it has moved. The model knows the old one."""
        content = list(message["content"])
        for place, block in enumerate(content):
            if _codec.is_call(block) and (moved := self.run.relocated(block["input"])) != block["input"]:
                self._before_move[block["id"]], content[place] = block["input"], {**block, "input": moved}
        return {**message, "content": content}

    async def _record_stop_feedback(self, messages: list[Json]) -> None:
        """Note that a hook kept the agent going. One from a settings file may decide otherwise in a replay."""
        if self._turns and not self.steps and not await self.stop_feedback():
            added = itertools.takewhile(lambda message: message["role"] != "assistant", reversed(messages))
            texts = [block.get("text", "") for message in reversed(list(added)) for block in _codec.blocks(message)]
            if found := next(filter(None, map(_cli.STOP_FEEDBACK.search, texts)), None):
                await self.notes.add(f"stop-feedback-{self.position}", found[1])

    def _with_memory(self, request: Json) -> Json:
        """Prepend the stored conversation. We avoid the CLI's own sessions, which every attempt would write to."""
        return {**request, "messages": [*self._memory, *request["messages"]]} if self._memory else request

    def _fit_memory_to(self, body: Json) -> None:
        """Take out of the stored conversation the references to tools that a request does not define.

        Only a memory that version 0.1.0 stored has references. The others stay, since a run may have sent them already.
        """
        defined = {tool["name"] for tool in body.get("tools", ())}
        if undefined := _memory.referenced_tools(self._memory) - defined:
            self._memory = _memory.without_references(self._memory, undefined)

    async def answer(self, exchange: Exchange) -> None:
        purpose = exchange.headers.get(_cli.PURPOSE_HEADER, "main")
        try:
            if purpose in _cli.TURN_PURPOSES:
                exchange.parse(self._parser)
                async with self._locks[""]:
                    await self._turn(exchange)
            else:
                exchange.parse(RequestParser())
                callers = [
                    step.call for step in self.steps if step.running and step.call.name in _cli.MODEL_CALLING_TOOLS
                ]
                with self.run.branch().on_behalf_of(callers):
                    await self._side_request(exchange, purpose)
        except ProviderError as error:
            exchange.fail(error)

    async def _turn(self, exchange: Exchange) -> None:
        # A CLI that gave up waiting asks again, for an answer that has been recorded in the meantime.
        if self._delivered:
            self._latest = await self._next_message(exchange)
            self._latest_for_cli = self._relocated(await self._with_stand_ins(self._latest))
        await exchange.finish(self._latest_for_cli)
        self._delivered = not exchange.abandoned

    async def _next_message(self, exchange: Exchange) -> Json:
        body, branch = self._as_first_written(exchange.body), self.run.branch()
        await self._record_stop_feedback(body["messages"])
        self._fit_memory_to(body)
        results = _codec.latest_results(body["messages"])
        for step in self.steps:
            if recorded := await step.ensure_recorded(results.get(step.call.id)):
                self._restored[step.call.id] = recorded
        self.files.learn_from(self.steps)
        notices, self.steps = self._notices(), []
        prompt = _codec.to_prompt(body, self._instructions, self._settings, self.new_prompts)
        if self.responses and (end := await self.end()):
            await self.responses.refuse_turn(end, exchange)
        if self.is_resumed and not self._turns:
            self._history.inherit(body["messages"])

        async def ask() -> Answer:
            request = self._history.pin(body, prompt, self._restored, notices)
            asking = exchange.forward(self._with_memory(request), branch.text)
            message = await (self.responses.unless_interrupted(asking) if self.responses else asking)
            return _codec.to_answer(message, self._history.change(request, prompt))

        try:
            answer = await branch.turn(prompt, ask)
        except ProviderError as error:
            self.failure = None if isinstance(error, InterruptedTurnError) else error
            raise
        self._history.advance(body, answer.payload["sent"])
        self.failure, self._turns, self.new_prompts = None, self._turns + 1, []
        self.side_failures.clear()
        # The digest tells a turn from one that it has replaced.
        self.position, self.stopping = f"{self._turns}-{digest(answer.payload['message'])[:8]}", False
        self.steps = [Step(branch, call, f"{self.position}-{place}") for place, call in enumerate(answer.calls, 1)]
        for step in self.steps:
            self._on_step(step)
        self.on_turn()
        return answer.payload["message"]

    async def _side_request(self, exchange: Exchange, purpose: str) -> None:
        """Record a compaction summary, or a built-in tool's own model request. A retry may not make it again.

        It is therefore recorded on a separate branch, named after the turn in which it happened. Nothing links a tool's
        request to its call, so a digest of the request distinguishes those of one turn.
        """
        body = self._as_first_written(exchange.body)
        if purpose == _cli.COMPACTION:
            await asyncio.gather(*(step.wait_until_recorded() for step in self.steps))
            restored = self._restored | {step.call.id: step.restored for step in self.steps if step.restored}
            prompt = _codec.to_prompt(body, self._instructions, self._settings)
            self._fit_memory_to(body)
            body = self._with_memory(self._history.pin(body, prompt, restored, self._notices()))
        subject = self._latest if purpose == _cli.COMPACTION else body["messages"]
        name = f"{purpose}-{self._turns}-{digest(subject)[:8]}"

        async def ask() -> Answer:
            # Its text is for the CLI, and is not part of the agent's answer.
            message = await exchange.forward(body, lambda _: None)
            return Answer(payload=message, tokens=_codec.to_answer(message).tokens)

        take_turn = functools.partial(self.run.branch(name).turn, Prompt(model=body["model"]), ask)
        async with self._locks[name]:
            try:
                answer = await take_turn()
                while purpose == _cli.COMPACTION and self._is_dead_end(answer):
                    answer = await take_turn()
            except ProviderError as error:
                self.side_failures[name] = error
                raise
            self.side_failures.pop(name, None)
        await exchange.finish(answer.payload)

    def _is_dead_end(self, summary: Answer) -> bool:
        """Whether an earlier attempt got no further than this summary, which the CLI rejects for being empty."""
        empty = not _codec.to_answer(summary.payload).text.strip()
        return summary.replayed and empty and not (self.went_on() or self.run._attempt.state.finished)
