"""Event compaction and code executors."""

import pytest
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.code_executors import BaseCodeExecutor, UnsafeLocalCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionResult, File
from google.adk.tools import FunctionTool

from flyteplugins.agents.core.testing import Call, Failure, Reply, _ledger


def is_summary(conversation):
    return not conversation.tools


def compacting(**config):
    def setup(world):
        def script(conversation):
            if is_summary(conversation):
                return Reply(text=f"Summary of {len(conversation.prompts[0])} characters.")
            if world.ran.count("lookup") < 2:
                return Reply(calls=[Call("lookup", {"order": "7" * 500})])
            return Reply(text="Found.")

        def build():
            agent = world.driver.agent("desk", tools=[FunctionTool(_ledger.lookup)])
            return App(name="shop", root_agent=agent, events_compaction_config=EventsCompactionConfig(**config))

        world.script = script
        return build

    return setup


WINDOW, TOKENS = (
    compacting(compaction_interval=1, overlap_size=0),
    compacting(token_threshold=1, event_retention_size=2),
)


@pytest.mark.parametrize("crashes", [[5], pytest.param(None, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("setup", [WINDOW, TOKENS], ids=["window", "tokens"])
async def test_compaction_is_like_the_bare_sdks(like_bare, setup, crashes):
    bare, _ = await like_bare(setup, ["Go.", "Again."], crashes=crashes)
    assert any("Summary of" in str(one.body) for one in bare.provider.answered if not is_summary(one.conversation))


@pytest.mark.parametrize("fails", [False, True])
async def test_summary_is_asked_for_once_and_counts_as_a_turn(world, fails):
    build, script = TOKENS(world), world.script
    world.script = lambda conversation: Failure(503) if fails and is_summary(conversation) else script(conversation)
    first = await world.run_with({"agent": (app := build()), "run_id": "r"})
    asked = len(world.provider.exchanges)
    await world.run_with({"agent": app, "run_id": "r", "on_drift": "raise"})
    assert (len(world.provider.exchanges), first.usage.requests) == (asked, len(world.provider.answered))
    assert (asked > 3, app.events_compaction_config.summarizer) == (True, None)


def writes_code(conversation):
    if any("tool_output" in prompt for prompt in conversation.prompts):
        return Reply(text=conversation.prompts[-1].replace("`", ""))
    return Reply(text="```python\nimport os\nprint(os.urandom(8).hex())\n```")


async def test_code_and_its_files_are_a_step(like_bare):
    class Counted(BaseCodeExecutor):
        def execute_code(self, invocation_context, code_execution_input):
            plot = File(name="plot.png", content=b"\xff", mime_type="image/png")
            return CodeExecutionResult(stdout=_ledger.act("code"), output_files=[plot])

    def setup(world):
        world.script = writes_code
        return lambda: world.driver.agent("coder", code_executor=Counted())

    assert (await like_bare(setup))[0].ran == ["code"]


async def test_local_executor_runs_its_code_once(world):
    world.script, agent = writes_code, world.driver.agent("coder", code_executor=UnsafeLocalCodeExecutor())
    await world.crash(1, world.run_with({"agent": agent, "run_id": "r"}))
    output = (await world.run_with({"agent": agent, "run_id": "r", "on_drift": "raise"})).output
    interrupted, resumed = world.provider.exchanges[-2:]
    assert (interrupted.body, "Code execution result" in output) == (resumed.body, True)
