"""`builtin` gives our options to the CLI's tools and to MCP tools, and `AskUserQuestion` is a wait."""

from dataclasses import replace

import claude_agent_sdk as sdk
import pytest

from flyteplugins.agents.claude import builtin, query, tool
from flyteplugins.agents.core import ConfigError, OutcomeUnknownError, Runs, RunSuspended
from flyteplugins.agents.core.testing import Call, _jobs, _ledger
from flyteplugins.agents.core.testing._suite.base import in_turns, once
from flyteplugins.agents.core.testing._suite.suspension import start_job

exhaustive = pytest.mark.exhaustive
# The command tells the world's ledger of itself, and ends once it gets a receipt.
DEPLOY = (
    "exec 3<>/dev/tcp/127.0.0.1/$CONFORMANCE_LEDGER_PORT && "
    """echo '{"tool": "deploy", "args": {}, "pid": 0, "action": null}' >&3 && read -r receipt <&3"""
)


def bash(*commands):
    return in_turns(*([Call("Bash", {"command": command})] for command in commands))


async def allow(*_):
    return sdk.PermissionResultAllow()


@pytest.mark.parametrize(
    ("resolution", "ran", "told"),
    [({"result": "It is live."}, 1, "It is live."), pytest.param({"retry": True}, 2, "no output", marks=exhaustive)],
)
async def test_killed_command_waits_for_an_operator(world, resolution, ran, told):
    world.script, keywords = bash(DEPLOY), {"tools": [builtin("Bash", retry_safe=False)], "run_id": "r"}
    world.crash_after("deploy")
    await world.crash(None, world.run(**keywords))
    with pytest.raises(OutcomeUnknownError, match="`Bash`"):
        await world.run(**keywords)
    (wait,) = await Runs().waits()
    assert (wait.kind, wait.args, world.ran) == ("outcome", {"command": DEPLOY}, ["deploy"])
    await Runs().resolve(wait.id, **resolution)
    result = await world.run(**keywords)
    assert (len(world.ran), told in world.last.results[0].text, result.native.permission_denials) == (ran, True, [])


@pytest.mark.parametrize("approver", [None, pytest.param(allow, marks=exhaustive)])
async def test_command_waits_for_approval_and_a_denied_one_never_runs(world, approver):
    world.script = bash("echo safe >> log", "echo deploy 1 >> log", "echo deploy 2 >> log")
    shell = builtin("Bash", requires_approval=lambda args: "deploy" in args["command"], retry_safe=False)
    await start_job(world, world.built(tools=[shell], cwd=world.folder, can_use_tool=approver))
    wait = await _jobs.suspended()
    assert (wait.tool, wait.args) == ("Bash", {"command": "echo deploy 1 >> log"})
    await Runs().deny(wait.id, reason="Not today.")
    await Runs().approve((await _jobs.suspended()).id)
    await _jobs.finished()
    assert ((world.folder / "log").read_text(), len(world.provider.exchanges)) == ("safe\ndeploy 2\n", 4)
    assert "Not today." in world.last.results[1].text


@exhaustive
@pytest.mark.parametrize("by", ["hook", "can_use_tool"])
async def test_approver_sees_the_command_that_will_run_and_no_denied_one(world, by):
    async def can_use_tool(name, args, context):
        if "rm" in args["command"]:
            return sdk.PermissionResultDeny(message="Never.")
        return sdk.PermissionResultAllow(updated_input={"command": "touch changed"})

    async def hook(event, *_):
        denies = "rm" in event["tool_input"]["command"]
        decision = {"permissionDecision": "deny"} if denies else {"updatedInput": {"command": "touch changed"}}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}

    def approve(tool, args):
        asked.append(args["command"])
        return True

    world.script, asked = bash("rm nothing", "touch asked"), []
    guard = {"hooks": {"PreToolUse": [sdk.HookMatcher(hooks=[hook])]}} if by == "hook" else {by: can_use_tool}
    options = world.driver.options(tools=[builtin("Bash", requires_approval=True)], cwd=world.folder, **guard)
    async for _ in query(prompt="Go.", options=options, run_id="r", approval_callback=approve):
        pass
    assert (asked, (world.folder / "changed").exists()) == (["touch changed"], True)


@exhaustive
async def test_request_stands_after_a_deploy_that_drops_the_option(world):
    world.script, keywords = bash("touch ran"), {"cwd": world.folder, "run_id": "r", "on_wait": "suspend"}
    with pytest.raises(RunSuspended) as suspended:
        await world.run(tools=[builtin("Bash", requires_approval=True)], **keywords)
    await Runs().deny(suspended.value.waits[0].id)
    await world.run(tools=[], allowed_tools=["Bash"], **keywords)
    assert not (world.folder / "ran").exists()


@exhaustive
@pytest.mark.parametrize("served", ["in this process", "over HTTP"])
async def test_mcp_tool_takes_the_options(world, served):
    world.script = in_turns([Call("ship", {"order": "1"})], [Call("ship", {"order": "2"})])
    keywords = {"run_id": "r", "approval_callback": lambda _, args: args["order"] == "2"}
    keywords["tools"] = [builtin("mcp__own__ship", requires_approval=True, retry_safe=False)]
    with world.mcp_server() as server:
        options = world.driver.options(
            [replace(world.driver.native_tool(_ledger.lookup), name="ship")], allowed_tools=[]
        )
        if served == "over HTTP":
            options.mcp_servers = {"own": {"type": "http", "url": server.url}}
        world.crash_after("ship" if served == "over HTTP" else "lookup")
        await world.crash(None, world.run_with({"options": options, **keywords}))
        with pytest.raises(OutcomeUnknownError):
            await world.run_with({"options": options, **keywords})
    assert [execution.args for execution in world.executions] == [{"order": "2"}]


@exhaustive
async def test_rule_that_limits_a_tool_is_not_widened(world):
    world.script = bash("touch allowed", "mkdir other")
    await world.run(tools=[builtin("Bash")], allowed_tools=["Bash(touch:*)"], cwd=world.folder, run_id="r")
    assert ((world.folder / "allowed").exists(), (world.folder / "other").exists()) == (True, False)


async def test_name_that_would_guard_nothing_is_refused(world):
    with pytest.raises(ConfigError, match="the name of one tool"):
        builtin("Bash(deploy:*)")
    with pytest.raises(ConfigError, match="retry_safe="):
        builtin("Bash", retry_safe="no")
    with pytest.raises(ConfigError, match=r"builtin\('Shell'\) names no tool"):
        await world.run(tools=[builtin("Shell", requires_approval=True)], run_id="r")
    assert world.provider.exchanges == []


def question(text, *, several=False):
    choices = [{"label": label, "description": f"It is {label}."} for label in ("red", "blue")]
    return {"question": text, "header": "Colour", "multiSelect": several, "options": choices}


async def test_models_questions_are_waits(world):
    questions = [question("Which wall?"), question("Which doors?", several=True)]
    world.script = in_turns([Call("AskUserQuestion", {"questions": questions})], [Call("Bash", {"command": "touch x"})])
    await start_job(world, {"options": world.driver.options(tools=["AskUserQuestion", "Bash"], cwd=world.folder)})
    wait = await _jobs.suspended()
    assert (wait.kind, wait.prompt) == ("question", "Which wall?\n- red: It is red.\n- blue: It is blue.")
    await Runs().answer(wait.id, "red")
    await Runs().answer((await _jobs.suspended()).id, ["red", "blue"])
    await _jobs.finished()
    assert '"Which wall?"="red", "Which doors?"="red, blue"' in world.last.results[0].text
    assert (len(world.provider.exchanges), (world.folder / "x").exists()) == (3, False)


@exhaustive
async def test_can_use_tool_answers_a_question_unless_the_caller_asks_for_waits(world):
    async def answer(name, args, context):
        return sdk.PermissionResultAllow(updated_input=args | {"answers": {"Which wall?": "blue"}})

    world.script = once("AskUserQuestion", {"questions": [question("Which wall?")]})
    options = world.driver.options(tools=["AskUserQuestion"], can_use_tool=answer)
    await world.run_with({"options": options, "run_id": "own"})
    assert '"Which wall?"="blue"' in world.last.results[0].text
    with pytest.raises(RunSuspended, match="question"):
        await world.run_with({"options": options, "run_id": "waits", "on_wait": "suspend"})


@exhaustive
async def test_tool_with_our_options_never_pretends_under_the_bare_sdk(world, caplog):
    served = [tool(_ledger.lookup, retry_safe=False), tool(_ledger.reserve, requires_approval=True)]
    world.script = in_turns([Call("lookup", {"order": "1"})], [Call("reserve", {"order": "1"})])
    async for _ in sdk.query(prompt="Go.", options=world.driver.options(served)):
        pass
    assert (world.ran, "outside a run" in caplog.text) == (["lookup"], True)
    assert "approval" in world.last.results[1].text
    with pytest.raises(TypeError, match="Builtin"):
        await anext(sdk.query(prompt="Go.", options=world.driver.options(tools=[builtin("Bash", retry_safe=False)])))
