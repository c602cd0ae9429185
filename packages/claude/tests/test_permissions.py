"""A request for approval, and its answer, outlast any change to what guards the call."""

import asyncio
from dataclasses import replace
from unittest import mock

import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk.types import PermissionRuleValue

from flyteplugins.agents.claude import _cli, _permissions, tool
from flyteplugins.agents.core.testing import Call, World, _ledger
from flyteplugins.agents.core.testing._suite.base import in_turns, once

exhaustive = pytest.mark.exhaustive
ROUTES = ["shell", "in-process", "mcp", "tools="]


class Deploys:
    """Versions of an agent with one tool, which it reaches by `route`."""

    def __init__(self, world, route, server):
        self.world, self.route, self.server, self.asked = world, route, server, 0
        self.log = world.folder / "ran"
        self.log.touch()
        world.script = once({"shell": "Bash", "mcp": "ship"}.get(route, "lookup"), self.args("7"))

    def args(self, order):
        return {"command": f"echo {order} >> ran"} if self.route == "shell" else {"order": order}

    @property
    def ran(self):
        return self.log.read_text().split() + [execution.args["order"] for execution in self.world.executions]

    def keywords(self, served=None, **more):
        served = served or self.world.driver.native_tool(_ledger.lookup)
        options = self.world.driver.options(
            [served] * (self.route == "in-process"),
            **{"tools": ["Bash"], "allowed_tools": [], "cwd": self.world.folder} | more,
        )
        if self.route == "mcp":
            options.mcp_servers = {"own": {"type": "http", "url": self.server.url}}
        return {"options": options, "tools": [served] * (self.route == "tools="), "run_id": "gated"}

    def loosened(self, change, answer):
        async def can_use_tool(*_):
            self.asked += 1
            return answer

        allowed = ["Bash", "mcp__own", "mcp__flyte"]
        return {
            "dropped": self.keywords(allowed_tools=allowed),
            "allowed": self.keywords(allowed_tools=allowed, can_use_tool=can_use_tool),
            "mode": self.keywords(permission_mode="acceptEdits", can_use_tool=can_use_tool),
        }[change]

    async def crash_after_deciding(self, answer):
        """Run until `can_use_tool` has answered and that is recorded, or with no `answer`, until it is asked."""

        async def can_use_tool(*_):
            if answer is None:
                self.world.crash_now()
                await asyncio.Future()
            return answer

        async def decide_and_crash(*arguments, decide=_permissions.decide, **keywords):
            await decide(*arguments, **keywords)
            self.world.crash_now()
            await asyncio.Future()

        with mock.patch.object(_permissions, "decide", decide_and_crash):
            await self.world.crash(None, self.world.run_with(self.keywords(can_use_tool=can_use_tool)))


@pytest.fixture
def deploys(world, route):
    if route != "mcp":
        yield Deploys(world, route, None)
        return
    with world.mcp_server() as server:
        yield Deploys(world, route, server)


def cases(*changes):
    pairs = [(route, change) for route in ROUTES for change in changes]
    return [pytest.param(*pair, marks=() if pair == ("shell", "dropped") else exhaustive) for pair in pairs]


@pytest.mark.filterwarnings("ignore:can_use_tool")
@pytest.mark.parametrize(("route", "change"), cases("dropped", "allowed", "mode"))
async def test_denial_stands(world, deploys, change):
    await deploys.crash_after_deciding(sdk.PermissionResultDeny(message="Not today."))
    await world.run_with(deploys.loosened(change, sdk.PermissionResultAllow()))
    assert (deploys.ran, deploys.asked, world.last.results[0].text) == ([], 0, "Not today.")


@exhaustive
@pytest.mark.filterwarnings("ignore:can_use_tool")
@pytest.mark.parametrize(("route", "change"), cases("dropped", "allowed"))
async def test_approval_holds_only_for_the_changed_input(world, deploys, change):
    await deploys.crash_after_deciding(sdk.PermissionResultAllow(updated_input=deploys.args("8")))
    await world.run_with(deploys.loosened(change, sdk.PermissionResultDeny()))
    assert (deploys.ran, deploys.asked) == (["8"], 0)


@exhaustive
@pytest.mark.filterwarnings("ignore:can_use_tool")
@pytest.mark.parametrize(("route", "change"), cases("dropped", "allowed"))
async def test_open_request_is_still_answered(world, deploys, change):
    await deploys.crash_after_deciding(None)
    run = asyncio.ensure_future(world.run_with(deploys.loosened(change, sdk.PermissionResultDeny(message="No."))))
    if change == "dropped":
        (request,) = await world.waiting(run)
        await world.command("deny", request["id"])
    await run
    assert (deploys.ran, deploys.asked) == ([], change == "allowed")


@exhaustive
@pytest.mark.parametrize("route", ["in-process", "tools="])
async def test_denial_stands_when_a_gated_tool_becomes_a_plain_one(world, deploys):
    gated = deploys.keywords(tool(_ledger.lookup, requires_approval=True), allowed_tools=["mcp__own"])
    run = asyncio.ensure_future(world.run_with(gated))
    (request,) = await world.waiting(run)
    run.cancel()
    await asyncio.wait([run])
    await world.command("deny", request["id"])
    await world.run_with(deploys.loosened("dropped", None))
    assert (deploys.ran, "denied" in world.last.results[0].text) == ([], True)


@exhaustive
@pytest.mark.parametrize("route", ["shell", "in-process"])
async def test_denial_that_interrupts_ends_every_retry(world, deploys):
    async def interrupt(*_):
        return sdk.PermissionResultDeny(message="Stop.", interrupt=True)

    for keywords in (deploys.keywords(can_use_tool=interrupt), deploys.loosened("dropped", None)):
        with pytest.raises(sdk.ResultError):
            await world.run_with(keywords)
    assert (deploys.ran, len(world.provider.answered)) == ([], 1)


@exhaustive
@pytest.mark.parametrize("route", ["in-process"])
async def test_gate_that_is_added_is_not_asked_about_a_finished_call(world, deploys):
    await world.crash(2, world.run_with(deploys.loosened("dropped", None)))
    await world.run_with(deploys.loosened("mode", sdk.PermissionResultDeny()))
    assert (deploys.ran, deploys.asked, world.last.results[0].text) == (["7"], 0, "lookup #1 done: 7")


def rule(behavior, content):
    return sdk.PermissionUpdate(type="addRules", behavior=behavior, rules=[PermissionRuleValue("Bash", content)])


GRANTS = {
    "allow": [rule("allow", "touch 'b (2)'")],
    "deny": [rule("deny", "touch:*")],
    "mode": [sdk.PermissionUpdate(type="setMode", mode="acceptEdits")],
    "edit": [sdk.PermissionUpdate(type="setMode", mode="acceptEdits")],
    "removed": [rule("allow", "touch:*"), replace(rule("allow", "touch:*"), type="removeRules")],
    "sub-agent": [rule("deny", "touch:*")],
    "plan": None,
}


@pytest.mark.parametrize("grant", [pytest.param(name, marks=exhaustive) for name in GRANTS])
async def test_permissions_that_a_finished_call_changed_hold_after_a_resume(world, grant):
    def agent(world):
        async def can_use_tool(name, args, context):
            asked.append(args.get("command", name))
            return sdk.PermissionResultAllow(updated_permissions=GRANTS[grant] if len(asked) == 1 else None)

        first, asked = Call("Bash", {"command": "touch a"}), []
        edit = Call("Edit", {"file_path": "note", "old_string": "", "new_string": "made"})
        start = {"plan": Call("ExitPlanMode"), "sub-agent": world.driver.ask_specialist("Go."), "edit": edit}
        main = in_turns(
            [start.get(grant, first)],
            *([Call("Bash", {"command": command})] for command in ("touch 'b (2)'", "mkdir c", "touch d")),
        )
        world.script = lambda seen: (in_turns([first]) if "You specialise." in seen.instructions else main)(seen)
        (folder := world.folder / "work").mkdir()
        return asked, world.driver.options(
            tools=["Bash", "Agent", "Edit", "ExitPlanMode"],
            allowed_tools=[],
            cwd=folder,
            env={_cli.NO_BACKGROUND: "1"},
            agents={"specialist": sdk.AgentDefinition("Helps.", "You specialise.", tools=["Bash"])},
            settings='{"permissions": {"deny": ["Bash(mkdir:*)"]}}',
            permission_mode="plan" if grant == "plan" else "default",
            can_use_tool=can_use_tool,
        )

    with World(world.driver, world.folder / "bare") as bare:
        asked, options = agent(bare)
        async for _ in sdk.query(prompt="Go.", options=options):
            pass
        expected = asked, sorted(path.name for path in options.cwd.iterdir())
    asked, options = agent(world)
    await world.crash(3 if grant == "sub-agent" else 1, world.run_with({"options": options, "run_id": "granted"}))
    await world.run_with({"options": options, "run_id": "granted"})
    assert (asked, sorted(path.name for path in options.cwd.iterdir())) == expected
