"""What a tool does through its context is restored on replay."""

import asyncio
import dataclasses
import datetime
import threading

import pytest
from google.adk.agents.invocation_context import LlmCallsLimitExceededError
from google.adk.artifacts import InMemoryArtifactService
from google.adk.auth import AuthCredential
from google.adk.tools import AgentTool, ToolContext
from google.genai import types

from flyteplugins.agents.adk import tool
from flyteplugins.agents.core import UnstorableResultError
from flyteplugins.agents.core.testing import Call, Reply, _ledger

SCAN = types.Part.from_bytes(data=b"\xff\xfe scan", mime_type="image/png")


def calls(*names, specialist=()):
    def script(conversation):
        left = (specialist if "Specialist" in conversation.instructions else names)[len(conversation.results) :]
        if not left:
            return Reply(text="Done.")
        return Reply(calls=[Call(left[0], {"request": "Go."} if left[0] == "specialist" else {})])

    return script


async def file_it(tool_context: ToolContext):
    tool_context.state["user:tier"] = "gold"
    tool_context.state["temp:note"] = "kept for the run"
    tool_context.state["pages"].append(1)
    await tool_context.save_artifact("scan.png", SCAN)
    return await _ledger.act_async("file_it")


async def read_it(tool_context: ToolContext):
    scan = await tool_context.load_artifact("scan.png")
    return await _ledger.act_async("read_it", same=scan == SCAN, note=tool_context.state.get("temp:note"))


@pytest.mark.parametrize("make", [lambda func: func, tool], ids=["native", "ours"])
async def test_state_and_artifacts_are_restored(crash_everywhere, make):
    def keywords(world):
        world.script = calls("file_it", "read_it")
        agent = world.driver.agent("a", instruction="Tier: {user:tier?}", tools=[make(file_it), make(read_it)])
        return {"agent": agent, "state_delta": {"pages": []}}

    world, result = await crash_everywhere(keywords)
    assert world.executions[1].args == {"same": True, "note": "kept for the run"}
    assert (result.native.state, world.steps) == ({"pages": [1], "user:tier": "gold"}, 5)
    assert "Tier: gold" in world.last.instructions


def with_specialist(world, **options):
    world.script = calls("specialist", "read_it", specialist=["file_it"])
    specialist = world.driver.agent("specialist", instruction="Specialist", tools=[file_it])
    agent = world.driver.agent("a", tools=[AgentTool(specialist, **options), read_it])
    return {"agent": agent, "state_delta": {"pages": []}}


async def test_sub_agents_state_and_totals_equal_the_uncrashed_runs(crash_everywhere):
    world, result = await crash_everywhere(with_specialist)
    assert (result.native.state, result.usage.total_tokens) == ({"pages": [1], "user:tier": "gold"}, 550)
    assert world.executions[1].args["same"]


@pytest.mark.parametrize("crash", [None, 3, 5])
async def test_call_limit_equals_the_uncrashed_runs(world, crash):
    def run(limit):
        return world.run_with({**with_specialist(world, include_plugins=False), "run_id": "r", "max_turns": limit})

    if crash:
        await world.crash(crash, run(2))
    with pytest.raises(LlmCallsLimitExceededError):
        await run(2)
    assert (world.ran, len(world.provider.answered)) == (["file_it", "read_it"], 4)
    assert (await run(3)).usage.requests == len(world.provider.answered) == 5


async def test_artifact_that_the_service_kept_is_not_saved_again(world):
    service = InMemoryArtifactService()

    def run():
        return world.run_with({**with_specialist(world), "artifact_service": service, "run_id": "r"})

    await world.crash(3, run())
    for _ in range(2):
        session = (await run()).native
        assert [event.actions.artifact_delta for event in session.events if event.actions.artifact_delta] == [
            {"scan.png": 0}
        ]
    where = {"app_name": "a", "user_id": "user", "session_id": session.id}
    assert await service.list_versions(**where, filename="scan.png") == [0]


async def test_transfer_by_a_tool_is_restored(crash_everywhere):
    async def route(tool_context: ToolContext):
        tool_context.actions.transfer_to_agent = "specialist"
        return await _ledger.act_async("route")

    def keywords(world):
        world.script = calls("route")
        specialist = world.driver.agent("specialist", instruction="Specialist")
        return {"agent": world.driver.agent("a", tools=[route], sub_agents=[specialist])}

    world, result = await crash_everywhere(keywords)
    assert (world.steps, result.native.events[-1].author) == (3, "specialist")


async def test_agent_that_a_tool_runs_by_hand_is_recorded(crash_everywhere):
    def keywords(world):
        async def consult(tool_context: ToolContext):
            specialist = world.driver.agent("specialist", instruction="Specialist", tools=[file_it])
            return await AgentTool(specialist).run_async(args={"request": "Go."}, tool_context=tool_context)

        world.script = calls("consult", specialist=["file_it"])
        return {"agent": world.driver.agent("a", tools=[consult]), "state_delta": {"pages": []}}

    world, result = await crash_everywhere(keywords)
    assert (world.steps, result.usage.requests, result.native.state["pages"]) == (5, 4, [1])


async def test_parallel_calls_that_build_on_one_key_replay_in_their_order(world):
    second_wrote = asyncio.Event()

    async def add(item: str, tool_context: ToolContext):
        if item == "a":
            await second_wrote.wait()
        tool_context.state["items"] = [*tool_context.state.get("items", []), item]
        second_wrote.set()
        return await _ledger.act_async("add")

    both = Reply(calls=[Call("add", {"item": item}) for item in "ab"])
    world.script = lambda c: Reply(text="Done.") if c.results else both
    live, replayed = [(await world.run(tools=[add], run_id="r")).native.state for _ in range(2)]
    assert (live, replayed, world.steps) == ({"items": ["b", "a"]}, {"items": ["b", "a"]}, 4)


async def test_state_that_cannot_be_stored_is_named(world):
    async def hold(tool_context: ToolContext):
        tool_context.state["temp:lock"] = threading.Lock()
        return await _ledger.act_async("hold")

    world.script = calls("hold")
    for _ in range(2):
        with pytest.raises(UnstorableResultError, match="`hold` put a `lock` under 'temp:lock'"):
            await world.run(tools=[hold], run_id="r")
    assert world.ran == ["hold"]
    assert (await world.run(tools=[hold], durable=False)).output == "Done."


@pytest.mark.parametrize(("on_replay", "loads"), [("rerun", 2), pytest.param("skip", 1, marks=pytest.mark.exhaustive)])
async def test_on_replay_lets_a_tool_set_state_that_cannot_be_stored(world, on_replay, loads):
    async def hold(tool_context: ToolContext):
        tool_context.state["temp:lock"] = threading.Lock()
        tool_context.state["receipt"] = receipt = await _ledger.act_async("hold")
        return receipt

    async def use(tool_context: ToolContext):
        return await _ledger.act_async("use", has_lock="temp:lock" in tool_context.state)

    world.script, keywords = calls("hold", "use"), {"tools": [tool(hold, on_replay=on_replay), use], "run_id": "r"}
    await world.crash(2, world.run(**keywords))
    state = (await world.run(**keywords, on_drift="raise")).native.state
    assert (world.ran, world.executions[-1].args) == ([*["hold"] * loads, "use"], {"has_lock": on_replay == "rerun"})
    assert (world.last.results[0].text, state) == ("hold #1 done: ", {"receipt": "hold #1 done: "})


async def test_credentials_are_not_stored(world):
    def sign_in(tool_context: ToolContext):
        tool_context.state["credential"] = AuthCredential(auth_type="apiKey", api_key="hush-1")

    world.script = calls("sign_in")
    await world.run(tools=[sign_in], state_delta={"temp:token": "hush-2"}, run_id="r")
    assert world.recorded("outcome") == 1
    assert b"hush-" not in world.stored()


@pytest.mark.parametrize(("model", "media"), [("gemini-3-pro", ["image/png"]), ("gemini-2.5-flash", [])])
async def test_image_goes_only_to_a_model_that_takes_one(world, model, media):
    def photo():
        return b"\x89PNG\r\n\x1a\n"

    world.script = calls("photo")
    await world.run(tools=[photo], model=model, run_id="r")
    assert world.last.results[0].media == media
    assert ("[Preview: " in world.last.results[0].text) == (not media)


async def test_part_in_a_result_stays_media_on_replay(crash_everywhere):
    async def photo():
        return {"receipt": await _ledger.act_async("photo"), "photo": SCAN, "$genai": "not ours"}

    def keywords(world):
        world.script = calls("photo")
        return {"agent": world.driver.agent("a", tools=[photo])}

    world, _ = await crash_everywhere(keywords)
    assert world.last.results[0].media == ["image/png"]
    assert '"$genai": "not ours"' in world.last.results[0].text


async def test_state_outlasts_the_memory_window(world):
    def promote(tool_context: ToolContext):
        tool_context.state["tier"] = "gold"

    agent = world.driver.agent("a", instruction="Tier: {tier?}", tools=[promote])
    for prompt, names in (("a", ["promote"]), ("b", []), ("c", [])):
        world.script = calls(*names)
        await world.run_with({"agent": agent, "memory_key": "ann", "memory_window": 1, "run_id": prompt}, prompt)
    assert (world.last.prompts, "Tier: gold" in world.last.instructions) == (["b", "c"], True)


@dataclasses.dataclass
class Cart:
    items: int = 0


async def test_edit_in_place_that_adk_does_not_store_is_restored(crash_everywhere):
    async def fill(tool_context: ToolContext):
        tool_context.state["cart"].items += 1
        tool_context.state.get("days").append(datetime.date(2030, 1, 2))
        return await _ledger.act_async("fill")

    async def show(tool_context: ToolContext):
        return await _ledger.act_async("show", seen=repr([tool_context.state[key] for key in ("cart", "days")]))

    def keywords(world):
        world.script = calls("fill", "show")
        return {"agent": world.driver.agent("a", tools=[fill, show]), "state_delta": {"cart": Cart(), "days": []}}

    world, _ = await crash_everywhere(keywords)
    assert world.executions[1].args == {"seen": "[Cart(items=1), [datetime.date(2030, 1, 2)]]"}


@pytest.mark.parametrize(
    "code", [None, "await fill()", "await reset()\nawait fill()\nawait fill()"], ids=["direct", "code", "set first"]
)
async def test_edit_in_place_through_to_dict_or_in_a_snippet_is_restored(crash_everywhere, code):
    async def reset(tool_context: ToolContext):
        tool_context.state["cart"] = Cart(items=-1)
        return await _ledger.act_async("reset")

    async def fill(tool_context: ToolContext):
        state = tool_context.state if code else tool_context.state.to_dict()
        state["cart"].items += 1
        state["days"][:] = [datetime.date(2030, 1, 2)]
        return await _ledger.act_async("fill")

    async def show(tool_context: ToolContext):
        return await _ledger.act_async("show", seen=repr([tool_context.state[key] for key in ("cart", "days")]))

    def snippets(conversation):
        left = [code, "await show()"][len(conversation.results) :]
        return Reply(calls=[Call("run_code", {"code": left[0]})]) if left else Reply(text="Done.")

    def keywords(world):
        world.script = snippets if code else calls("fill", "show")
        agent = world.driver.agent("a", tools=[reset, fill, show])
        return {"agent": agent, "state_delta": {"cart": Cart(), "days": []}, "code_mode": bool(code)}

    world, _ = await crash_everywhere(keywords)
    assert world.executions[-1].args == {"seen": "[Cart(items=1), [datetime.date(2030, 1, 2)]]"}


async def test_what_a_callback_puts_in_the_state_for_a_tool_is_not_stored(world):
    def connect(tool, args, tool_context):
        tool_context.state.update({"temp:lock": threading.Lock(), "temp:token": "hush", "log": []})

    async def use(tool_context: ToolContext):
        with tool_context.state["temp:lock"]:
            tool_context.state["log"].append("used")
        return await _ledger.act_async("use")

    world.script = calls("use")
    agent = world.driver.agent("a", tools=[use], before_tool_callback=connect)
    for _ in range(2):
        assert (await world.run_with({"agent": agent, "run_id": "r"})).native.state == {"log": ["used"]}
    assert (world.ran, b"hush" in world.stored()) == (["use"], False)
