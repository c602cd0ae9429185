import asyncio
import tempfile
from pathlib import Path

import agents
import pytest

from flyteplugins.agents.core import DriftError, Runs, RunSuspended
from flyteplugins.agents.core.testing import Call, _ledger
from flyteplugins.agents.core.testing._suite.base import in_turns
from flyteplugins.agents.openai import Runner


async def act(tool, what):
    done = await _ledger.act_async(tool, what=what)
    if "bad" in what:
        raise ValueError(f"No: {done}")
    return done


async def run_commands(request):
    outcome = agents.ShellCallOutcome("exit", 3)
    text = await act("shell", *request.data.action.commands)
    return agents.ShellResult([agents.ShellCommandOutput(text, "warning", outcome)], provider_data={"cwd": "."})


class Editor:
    async def update_file(self, operation):
        return agents.ApplyPatchResult("completed", await act("apply_patch", operation.path))


TOOLS = {
    "shell": (lambda **k: agents.ShellTool(run_commands, **k), lambda what: Call("shell", {"commands": [what]})),
    "apply_patch": (
        lambda **k: agents.ApplyPatchTool(Editor(), **k),
        lambda what: Call("apply_patch", {"type": "update_file", "path": what, "diff": "@@\n+x\n"}),
    ),
    "query": (
        lambda **k: agents.CustomTool("query", "Query.", lambda _, text: act("query", text), **k),
        lambda what: Call("query", what),
    ),
}
each_tool = pytest.mark.parametrize("name", TOOLS)
some_tools = pytest.mark.parametrize(
    "name", ["shell", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("apply_patch", "query"))]
)


@each_tool
async def test_calls_and_their_errors_are_steps(like_bare, name):
    make, call = TOOLS[name]

    async def program(run, world):
        return (await run(world.driver.agent("a", tools=[make()]), "Hi.")).to_input_list()

    bare, _ = await like_bare(program, in_turns([call("good"), call("bad")]))
    assert (bare.ran, "No: " in bare.last.results[1].text) == ([name] * 2, True)


async def test_local_shell_calls_are_steps(like_bare):
    async def program(run, world):
        shell = agents.LocalShellTool(lambda request: act("local_shell", *request.data.action.command))
        return (await run(world.driver.agent("a", tools=[shell]), "Hi.")).to_input_list()

    bare, _ = await like_bare(program, in_turns([Call("local_shell", {"type": "exec", "command": ["ls"], "env": {}})]))
    assert bare.ran == ["local_shell"]


@some_tools
async def test_tools_own_approver_is_asked_once(like_bare, name):
    make, call = TOOLS[name]

    async def on_approval(context, item):
        return {"approve": "#1" in await act("ask", item.name), "reason": "Only one."}

    async def program(run, world):
        agent = world.driver.agent("a", tools=[make(needs_approval=True, on_approval=on_approval)])
        return (await run(agent, "Hi.")).to_input_list()

    bare, _ = await like_bare(program, in_turns([call("one")], [call("two")]))
    assert (bare.ran, "Only one." in bare.last.results[1].text) == (["ask", name, "ask"], True)


@some_tools
async def test_call_that_needs_approval_is_an_interruption(like_bare, name):
    make, call = TOOLS[name]

    async def program(run, world):
        agent = world.driver.agent("a", tools=[make(needs_approval=lambda _, subject, __: "two" in repr(subject))])
        result = await run(agent, "Hi.")
        (state := result.to_state()).approve(*result.interruptions)
        return (await run(agent, state)).to_input_list()

    bare, _ = await like_bare(program, in_turns([call("one"), call("two")]))
    assert bare.ran == [name] * 2


@each_tool
async def test_denial_at_the_gate_outlasts_the_flag(world, name):
    make, call = TOOLS[name]
    world.script = in_turns([call("one")])
    with pytest.raises(RunSuspended):
        await world.run(tools=[make(needs_approval=True)], run_id="r", on_wait="suspend")
    (wait,) = await Runs().waits()
    assert (wait.tool, "one" in str(wait.args)) == (name, True)
    await Runs().deny(wait.id, reason="Too risky.")
    await world.run(tools=[make()], run_id="r")
    assert (world.ran, "Too risky." in world.last.results[0].text) == ([], True)


async def test_replay_needs_the_shell(world):
    make, call = TOOLS["shell"]
    world.script = in_turns([call("one")])
    await world.crash(2, world.run(tools=[make()], run_id="r"))
    with pytest.raises(DriftError, match="`shell`, which the agent no longer has"):
        await world.run(tools=[], run_id="r")


class Screen(agents.Computer):
    environment, dimensions = "browser", (800, 600)

    def click(self, x, y, button):
        _ledger.act("click", x=x, y=y)

    def screenshot(self):
        return _ledger.act("screenshot")

    def type(self, text):
        _ledger.act("type", text=text)

    double_click = drag = keypress = move = scroll = wait = type


@pytest.mark.parametrize("per_run", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
async def test_computer_actions_are_steps(like_bare, per_run, caplog):
    async def program(run, world):
        disposed = []
        provider = agents.ComputerProvider(lambda **_: Screen(), lambda computer, **_: disposed.append(type(computer)))
        tool = agents.ComputerTool(provider if per_run else Screen(), lambda _: bool(_ledger.act("check")))
        return (await run(world.driver.agent("a", tools=[tool]), "Hi.")).to_input_list(), disposed

    actions = [{"type": "click", "x": 1, "y": 2, "button": "left", "keys": ["shift"]}, {"type": "type", "text": "hi"}]
    checks = [{"id": "check_1", "code": "sensitive_domain", "message": "Are you sure?"}]
    bare, _ = await like_bare(
        program, in_turns([Call("computer", {"actions": actions, "pending_safety_checks": checks})])
    )
    assert bare.ran == ["check", "click", "type", "screenshot"]
    assert "its screen is not the one that the model saw last" in caplog.text


class FileEditor:
    def __init__(self, root):
        self._root = root

    def update_file(self, operation):
        _ledger.act("apply_patch")
        path = self._root / operation.path
        path.write_text(agents.apply_diff(path.read_text(), operation.diff))


@pytest.mark.parametrize("has_folder", [False, True])
async def test_patch_that_is_missing_in_a_fresh_checkout(world, has_folder, caplog):
    def checkout(name):
        (root := world.folder / name).mkdir()
        (root / "app.py").write_text("bug\n")
        return root

    def run(root):
        agent = world.driver.agent("a", tools=[agents.ApplyPatchTool(FileEditor(root))])
        return Runner.run(agent, "Fix it.", run_id="r", folder=root if has_folder else None)

    patch = {"type": "update_file", "path": "app.py", "diff": "@@\n-bug\n+fix\n"}
    world.script, first, fresh = in_turns([Call("apply_patch", patch)]), checkout("first"), checkout("fresh")
    await world.crash(2, run(first))
    if not has_folder:
        with pytest.raises(DriftError, match=r"app\.py.*folder="):
            await run(fresh)
    await run(last := fresh if has_folder else first)
    assert ((last / "app.py").read_text(), world.steps) == ("fix\n", 3)
    assert "are not there" not in caplog.text
    await run(later := checkout("later"))
    assert ((later / "app.py").read_text(), "are not there" in caplog.text) == (
        ("fix\n", False) if has_folder else ("bug\n", True)
    )


def patching(world, root):
    return world.driver.agent("a", tools=[agents.ApplyPatchTool(FileEditor(root))])


def append_the_prompt(asked):
    name, line = asked.prompts[0].split()
    return in_turns([Call("apply_patch", {"type": "update_file", "path": name, "diff": f"@@\n start\n+{line}\n"})])(
        asked
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("step", [2, 3, 5])
async def test_editors_temporary_folder_gets_its_files_back(world, step):
    async def program():
        with tempfile.TemporaryDirectory() as root:
            (notes := Path(root, "notes")).write_text("start\n")
            for line in ("one", "two"):
                await Runner.run(patching(world, Path(root)), f"notes {line}", run_id=line)
            return await asyncio.to_thread(notes.read_text)

    world.script = append_the_prompt
    await world.crash(step, program())
    assert [await program() for _ in range(2)] == ["start\ntwo\none\n"] * 2
    assert world.steps == 6


@pytest.mark.exhaustive
async def test_runs_may_share_an_editors_temporary_folder(world):
    world.script = append_the_prompt
    with tempfile.TemporaryDirectory() as root:
        files = [Path(root, name) for name in "ab"]
        for file in files:
            file.write_text("start\n")
        for _ in range(2):
            await asyncio.gather(*(Runner.run(patching(world, Path(root)), f"{n} more", run_id=n) for n in "ab"))
        assert ([file.read_text() for file in files], world.steps) == (["start\nmore\n"] * 2, 6)
