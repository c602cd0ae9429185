"""What a hook decided stands in a replay. Each run is compared with the same run under the bare SDK."""

import contextlib
import json
import re

import claude_agent_sdk as sdk
import pytest

from flyteplugins.agents.core.testing import Call, Reply, World, _ledger
from flyteplugins.agents.core.testing._world import PROMPT

exhaustive = pytest.mark.exhaustive
STOP = {"continue_": False, "stopReason": "Over budget."}
BLOCK = {"decision": "block", "reason": "Check your work."}


def says(event, **fields):
    return {"hookSpecificOutput": {"hookEventName": event, **fields}}


FEEDBACK = BLOCK | says("PostToolUse", additionalContext="Mind the gap.")
DENY = says("PreToolUse", permissionDecision="deny", permissionDecisionReason="Not now.")
VARYING = re.compile(r'toolu_\w+|(agentId|duration_ms): \w+|"(signature|thinking)": "[^"]*"|:?[Cc]allback|sh \S+decide')
OTHER_OUTPUT = {"stdout": "redacted", "stderr": "", "interrupted": False}


class Agent:
    """An agent that makes two calls by one route. Its hook gives `output` for the first event, and then observes."""

    def __init__(self, world, route, event, output, model=0):
        self.world, self.route, self.event, self.output, self.model = world, route, event, output, model
        self.log, self.events = world.folder / "ran", []
        self.log.write_text("<0>" if route == "edit" else "")
        self.log.with_name("next").write_text("<1>")
        world.script = self.script

    def script(self, conversation):
        if self.route == "sub-agent" and "You specialise." not in conversation.instructions:
            return (
                Reply(text="Done.") if conversation.results else Reply(calls=[self.world.driver.ask_specialist("Go.")])
            )
        if (done := len(conversation.results)) == 2:
            return Reply(text=f"Answer {len(conversation.answers)}.")
        if self.route == "edit":  # Once it is made, the CLI finds it invalid, and fires no hook for it.
            path = ("../ran", "../next")[done]
            return Reply(calls=[Call("Edit", {"file_path": path, "old_string": f"<{done}>", "new_string": "made"})])
        if self.route in ("in-process", "mcp"):
            return Reply(calls=[Call("lookup", {"order": str(done)})])
        return Reply(
            calls=[Call("Bash", {"command": f"echo {done} | tee -a ../ran" + "; false" * (self.route == "failing")})]
        )

    async def hook(self, event, *_):
        self.events.append(event)
        output, self.output = self.output, {}
        return output

    def options(self, server=None, **more):
        (folder := self.world.folder / "work").mkdir(exist_ok=True)
        options = self.world.driver.options(
            [self.world.driver.native_tool(_ledger.lookup)],
            tools=["Bash", "Agent", "Edit", "Read"],
            allowed_tools=["Bash", "Edit", "Read", "mcp__own"],
            cwd=folder,
            add_dirs=[self.world.folder],
            agents={"specialist": sdk.AgentDefinition("Helps.", "You specialise.", tools=["Bash"])},
            model=self.world.driver.model_names[self.model],
            **{
                "hooks": {
                    self.event: [
                        sdk.HookMatcher("Bash|Edit|mcp__own__lookup" if "Use" in self.event else None, [self.hook])
                    ]
                }
            }
            | more,
        )
        options.env = {**options.env, "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}
        if server:
            options.mcp_servers = {"own": {"type": "http", "url": server.url}}
        return options

    def outcome(self, result):
        """The result, the real executions, and each request's last messages without ids and the names of hooks."""
        tails = [exchange.body["messages"][2:][-2:] for exchange in self.world.provider.answered]
        tails = [
            VARYING.sub("", json.dumps(tail, sort_keys=True).replace(str(self.world.folder), "")) for tail in tails
        ]
        ran = [execution.args for execution in self.world.executions]
        return result.result, result.terminal_reason, self.log.read_text(), ran, tails


@contextlib.contextmanager
def agent_in(world, name, route, *hook):
    with (
        World(world.driver, world.folder / name) as own,
        own.mcp_server() if route == "mcp" else contextlib.nullcontext() as server,
    ):
        yield Agent(own, route, *hook), server


def case(route, event, output, *, crash=1, model=0, marks=exhaustive):
    name = "+".join(
        [*(key for key in output if key != "hookSpecificOutput"), *list(output.get("hookSpecificOutput", ()))[1:]]
    )
    return pytest.param(route, event, output, model, crash, marks=marks, id=f"{route}-{event}-{name}-{model}")


@pytest.mark.parametrize(
    ("route", "event", "output", "model", "crash"),
    [
        case("shell", "PostToolUse", STOP, crash=None, marks=()),
        case("shell", "PostToolUse", FEEDBACK, marks=()),
        case("shell", "Stop", BLOCK, crash=3),
        case("shell", "PostToolUse", FEEDBACK, model=1),
        case("shell", "PostToolUse", says("PostToolUse", updatedToolOutput=OTHER_OUTPUT)),
        case("shell", "PreToolUse", DENY),
        case("shell", "PreToolUse", STOP, crash=None),
        case("shell", "PreToolUse", says("PreToolUse", additionalContext="Careful.")),
        case("shell", "PreToolUse", says("PreToolUse", updatedInput={"command": "echo other >> ../ran"})),
        case("shell", "PostToolBatch", STOP, crash=None),
        case("shell", "UserPromptSubmit", BLOCK, crash=None),
        case("shell", "UserPromptSubmit", says("UserPromptSubmit", additionalContext="It is Friday.")),
        case("edit", "PostToolUse", STOP, crash=None),
        case("edit", "PostToolUse", FEEDBACK),
        case("edit", "PostToolUse", FEEDBACK, model=1),
        case("edit", "PreToolUse", says("PreToolUse", additionalContext="Careful.")),
        case("failing", "PostToolUseFailure", says("PostToolUseFailure", additionalContext="Try again.")),
        case("failing", "PostToolUseFailure", STOP, crash=None),
        case("failing", "PostToolUseFailure", BLOCK),
        case("in-process", "PreToolUse", DENY),
        case("in-process", "PostToolUse", STOP, crash=None),
        case("in-process", "PostToolUse", FEEDBACK),
        case("in-process", "PostToolUse", says("PostToolUse", updatedMCPToolOutput="redacted")),
        case("mcp", "PostToolUse", STOP, crash=None),
        case("mcp", "PostToolUse", FEEDBACK),
        case("mcp", "PostToolUse", says("PostToolUse", updatedMCPToolOutput="redacted")),
        case("sub-agent", "PostToolUse", FEEDBACK, crash=2),
        case("sub-agent", "PostToolUse", STOP, crash=2),
        case("sub-agent", "SubagentStop", BLOCK, crash=4),
        case("sub-agent", "SubagentStart", says("SubagentStart", additionalContext="Be brief."), crash=2),
    ],
)
async def test_decision_stands_after_a_crash_and_in_a_finished_run(world, route, event, output, model, crash):
    with agent_in(world, "bare", route, event, output, model) as (agent, server):
        messages = [message async for message in sdk.query(prompt=PROMPT, options=agent.options(server))]
        expected = agent.outcome(messages[-1])
    with agent_in(world, "ours", route, event, output, model) as (agent, server):
        ours, keywords = agent.world, {"options": agent.options(server), "run_id": "hooked"}
        if crash:
            ours.crash_when(lambda what: what == "model" and len(ours.provider.answered) == crash)
            await ours.crash(None, ours.run_with(keywords))
        assert agent.outcome((await ours.run_with(keywords)).native) == expected
        assert agent.outcome((await ours.run_with(keywords)).native) == expected


@exhaustive
@pytest.mark.parametrize(
    "tools", ["Bash lookup", "Bash Bash", "lookup Bash", "Bash lookup lookup", "Bash blocked", "Bash Bash lookup"]
)
async def test_context_stays_with_its_own_call_among_several(world, tools):
    def call(tool):
        return Call("lookup", {"order": "1"}) if tool == "lookup" else Call("Bash", {"command": f"touch {tool}"})

    async def before(event, *_):
        return DENY if "blocked" in str(event["tool_input"]) else {}

    async def after(event, *_):
        return says("PostToolUse", additionalContext=f"Checked call {event['tool_use_id'][-1]}.")

    hooks = {"PreToolUse": [sdk.HookMatcher(hooks=[before])], "PostToolUse": [sdk.HookMatcher(hooks=[after])]}
    outcomes = []
    for name in ("bare", "ours"):
        with agent_in(world, name, "shell", "PostToolUse", {}) as (agent, _):
            own, options = agent.world, agent.options(hooks=hooks)
            own.script = lambda seen: Reply(text="Done.") if seen.results else Reply(calls=[*map(call, tools.split())])
            if name == "bare":
                result = [message async for message in sdk.query(prompt=PROMPT, options=options)][-1]
            else:
                own.crash_when(lambda what, own=own: what == "model" and len(own.provider.answered) == 1)
                await own.crash(None, own.run_with({"options": options, "run_id": "several"}))
                result = (await own.run_with({"options": options, "run_id": "several"})).native
            outcomes.append(agent.outcome(result))
    assert outcomes[1] == outcomes[0]


async def test_rejected_prompt_says_why_there_is_no_typed_output(world):
    agent = Agent(world, "shell", "UserPromptSubmit", BLOCK)
    with pytest.raises(sdk.ResultError, match=r"(?s)the model was not asked: .*Check your work\."):
        await world.run_with({"options": agent.options(), "output_type": int, "run_id": "rejected"})
    assert not world.provider.answered


async def test_observer_runs_in_each_attempt_and_cannot_change_what_happened(world):
    agent = Agent(world, "shell", "PostToolUse", {})
    keywords = {"options": agent.options(), "run_id": "observed"}
    await world.crash(2, world.run_with(keywords))
    agent.output = STOP
    assert (await world.run_with(keywords)).output == "Answer 0."
    assert [event["tool_response"]["stdout"] for event in agent.events] == ["0", "1", "0", "1"]
    assert agent.log.read_text() == "0\n1\n"


@exhaustive
@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
async def test_observer_hears_again_of_an_edit_that_has_been_made(world, event):
    agent = Agent(world, "edit", event, {})
    keywords = {"options": agent.options(), "run_id": "observed"}
    await world.crash(1, world.run_with(keywords))
    await world.run_with(keywords)
    assert [event["tool_input"]["old_string"] for event in agent.events] == ["<0>", "<0>", "<1>"]


@exhaustive
@pytest.mark.parametrize(("event", "output", "crash"), [("Stop", BLOCK, 3), ("PreToolUse", DENY, 1)])
async def test_decision_stands_when_a_deploy_drops_the_hook(world, event, output, crash):
    agent = Agent(world, "shell", event, output)
    await world.crash(crash, world.run_with({"options": agent.options(), "run_id": "dropped"}))
    await world.run_with({"options": agent.options(hooks=None), "run_id": "dropped"})
    assert ("Check your work." if event == "Stop" else "Not now.") in json.dumps(world.provider.answered[-1].body)
    assert agent.log.read_text() == ("0\n1\n" if event == "Stop" else "1\n")


@exhaustive
@pytest.mark.parametrize(("event", "output"), [("Stop", BLOCK), ("PreToolUse", STOP), ("UserPromptSubmit", BLOCK)])
async def test_hook_that_is_added_does_not_change_a_finished_run(world, event, output):
    agent = Agent(world, "in-process", event, output)
    first = await world.run_with({"options": agent.options(hooks=None), "run_id": "added"})
    again = await world.run_with({"options": agent.options(), "run_id": "added"})
    assert (again.output, again.native.terminal_reason, world.steps) == (first.output, "completed", 5)
    assert agent.events


@exhaustive
@pytest.mark.parametrize(
    ("route", "event", "output", "crash"),
    [
        ("shell", "PostToolUse", {"continue": False}, None),
        ("shell", "PostToolUse", says("PostToolUse", additionalContext="Mind the gap."), 1),
        ("shell", "Stop", BLOCK, 3),
        ("sub-agent", "SubagentStop", BLOCK, 4),
    ],
)
async def test_decision_of_a_hook_in_the_settings_stands(world, route, event, output, crash):
    (world.folder / "decide").write_text(f"test -e decided || {{ touch decided; echo '{json.dumps(output)}'; }}")
    settings = json.dumps({"hooks": {event: [{"hooks": [{"type": "command", "command": "sh ../../decide"}]}]}})
    with agent_in(world, "bare", route, event, {}) as (agent, _):
        options = agent.options(hooks=None, settings=settings)
        expected = agent.outcome([message async for message in sdk.query(prompt=PROMPT, options=options)][-1])
    with agent_in(world, "ours", route, event, {}) as (agent, _):
        ours, keywords = agent.world, {"options": agent.options(hooks=None, settings=settings), "run_id": "command"}
        if crash:
            await ours.crash(crash, ours.run_with(keywords))
        assert agent.outcome((await ours.run_with(keywords)).native) == expected
        assert agent.outcome((await ours.run_with(keywords)).native) == expected
