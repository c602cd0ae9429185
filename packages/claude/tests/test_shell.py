"""The shell keeps its folder as under the bare SDK, and a command never runs in another one."""

import asyncio
import re
import shutil
import subprocess
from unittest import mock

import claude_agent_sdk as sdk
import pytest

from flyteplugins.agents.claude import _cli, _shell
from flyteplugins.agents.core import AgentError
from flyteplugins.agents.core.testing import Call, Reply, World
from flyteplugins.agents.core.testing._suite.base import in_turns
from flyteplugins.agents.core.testing._world import PROMPT

exhaustive = pytest.mark.exhaustive
DELEGATE = "delegate"


def bash(command):
    return Call("Bash", {"command": command})


def project(world, *turns, **more):
    """Make a project, and return the options of an agent that runs these commands in it, a list for each turn."""
    (folder := world.folder / "project").joinpath("build/a b").mkdir(parents=True)
    for name in ("source.py", "build/made.py", "build/a b/deep.py"):
        (folder / name).touch()
    calls = [[world.driver.ask_specialist("Go.") if one == DELEGATE else bash(one) for one in turn] for turn in turns]
    main, specialist = in_turns(*calls), in_turns([bash("cd 'a b'")], [bash("rm *.py")])

    def script(conversation):
        reply = (specialist if "You specialise." in conversation.instructions else main)(conversation)
        return reply if reply.calls else Reply(text="Done.")

    world.script = script
    agents = {"specialist": sdk.AgentDefinition("Helps.", "You specialise.", tools=["Bash"])}
    defaults = {"tools": ["Bash", "Agent"], "allowed_tools": ["Bash"], "cwd": folder, "agents": agents}
    options = world.driver.options(**defaults | more)
    options.env = {**options.env, _cli.NO_BACKGROUND: "1"}
    return options


def left(folder):
    return sorted(path.name for path in folder.rglob("*.py"))


def last_request(world):
    """The messages after the prompt, without the world's folder and whatever else differs between two runs."""
    text = str(world.driver.comparable(world.provider.answered[-1].body)["messages"][1:])
    return re.sub(r"toolu_\w+|'(signature|thinking)': '[^']*'", "", text.replace(str(world.folder), ""))


@pytest.mark.parametrize(
    ("turns", "crash"),
    [
        ([["cd build && echo once >> ../count"], ["rm *.py"]], 1),
        pytest.param([["cd build"], ["rm *.py"]], None, marks=exhaustive),
        pytest.param([["cd build"], ["cd 'a b'"], ["cd .."], ["rm *.py"]], 3, marks=exhaustive),
        pytest.param([["cd build"], ["sleep 1; cd 'a b'", "cd .."], ["pwd"], ["rm *.py"]], 3, marks=exhaustive),
        pytest.param([["cd build && false"], ["rm *.py"]], 1, marks=exhaustive),
        pytest.param([["cd build"], ["cd /"], ["pwd"]], 2, marks=exhaustive),
        pytest.param([["cd build"], ["cd .. && rm -r build"], ["pwd"], ["rm *.py"]], 3, marks=exhaustive),
        pytest.param([["cd build"], [DELEGATE], ["pwd"]], 3, marks=exhaustive),
    ],
)
async def test_commands_run_where_they_do_under_the_bare_sdk(world, turns, crash):
    with World(world.driver, world.folder / "bare") as bare:
        options = project(bare, *turns)
        async for _ in sdk.query(prompt=PROMPT, options=options):
            pass
        expected = left(options.cwd), last_request(bare)
    options = project(world, *turns)
    if crash:
        await world.crash(crash, world.run_with({"options": options, "run_id": "shell"}))
    await world.run_with({"options": options, "run_id": "shell"})
    assert (left(options.cwd), last_request(world)) == expected
    assert [count.read_text() for count in options.cwd.glob("count")] in ([], ["once\n"])


@exhaustive
@pytest.mark.parametrize(("together", "crash"), [(["cd build", "cd 'a b'", "pwd"], 1), ([DELEGATE, "cd build"], 2)])
async def test_command_that_ran_beside_others_keeps_its_folder(world, together, crash):
    keywords = {"options": project(world, together, ["pwd"]), "run_id": "shell"}
    await world.crash(crash, world.run_with(keywords))
    await world.run_with(keywords)
    assert world.last.results[-1].text.endswith("project/build")


@exhaustive
@pytest.mark.parametrize("mode", ["default", "dontAsk"])
async def test_narrow_permissions_do_not_keep_the_folder_from_being_restored(world, mode):
    rules = {"allowed_tools": ["Bash(cd build)", "Bash(rm:*)"], "disallowed_tools": ["Bash(eval:*)"]}
    options = project(world, ["cd build"], ["rm made.py"], permission_mode=mode, **rules)
    await world.crash(1, world.run_with({"options": options, "run_id": "shell"}))
    await world.run_with({"options": options, "run_id": "shell"})
    assert left(options.cwd) == ["deep.py", "source.py"]


@exhaustive
async def test_later_call_of_the_same_turn_waits_for_the_folder(world):
    async def crash_once(event, *_):
        if event["tool_input"]["command"] == "ls" and not crashed:
            await asyncio.sleep(0.5)  # For the first call's record.
            crashed.append(world.crash_now())
            await asyncio.Future()
        return {}

    crashed, hooks = [], {"PreToolUse": [sdk.HookMatcher(hooks=[crash_once])]}
    keywords = {"options": project(world, ["cd build && touch more", "ls"], hooks=hooks), "run_id": "shell"}
    await world.crash(None, world.run_with(keywords))
    await world.run_with(keywords)
    assert "made.py" in world.last.results[1].text


@exhaustive
async def test_hooks_and_approver_never_see_the_replayed_cd(world):
    seen = []

    async def rewrite(event, *_):
        command = f"echo ran >> {world.folder}/count; {event['tool_input']['command']}"
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": {"command": command}}}

    async def observe(event, *_):
        seen.append(event["tool_input"]["command"].rpartition("; ")[2])
        return {}

    async def approve(name, args, context):
        seen.append("asked")
        return sdk.PermissionResultAllow()

    hooks = {"PreToolUse": [sdk.HookMatcher(hooks=[rewrite])], "PostToolUse": [sdk.HookMatcher(hooks=[observe])]}
    options = project(world, ["cd build"], ["rm *.py"], hooks=hooks, can_use_tool=approve, allowed_tools=[])
    await world.crash(1, world.run_with({"options": options, "run_id": "shell"}))
    await world.run_with({"options": options, "run_id": "shell"})
    assert seen == ["asked", "cd build", "cd build", "asked", "rm *.py"]
    assert ((world.folder / "count").read_text(), left(options.cwd)) == ("ran\nran\n", ["deep.py", "source.py"])


async def test_resume_in_another_working_folder_needs_the_shells_folder_there(world):
    options = project(world, ["cd build"], ["rm *.py"])
    await world.crash(1, world.run_with({"options": options, "run_id": "shell"}))
    first, options.cwd = options.cwd, world.folder / "moved"
    shutil.copytree(first, options.cwd, ignore=shutil.ignore_patterns("build"))
    with pytest.raises(AgentError, match=r"Cannot put the shell back in .*moved/build"):
        await world.run_with({"options": options, "run_id": "shell"})
    shutil.copytree(first / "build", options.cwd / "build")
    await world.run_with({"options": options, "run_id": "shell"})
    assert (left(options.cwd), len(left(first))) == (["deep.py", "source.py"], 3)


@exhaustive
@pytest.mark.parametrize(
    ("commands", "removed"),
    [
        (["cd build"], "made.py"),
        (["ls", "(cd build && ls)"], "source.py"),
        (["cd build", "ls"], None),
        (["ls && cd build"], None),
    ],
)
async def test_record_that_has_no_folder(world, commands, removed):
    options = project(world, *([command] for command in commands), ["rm *.py"])
    # Version 0.1.0 started each command in the working folder, and recorded none.
    as_released = {"options": options, "env": options.env | {_cli.RESET_FOLDER: "1"}, "run_id": "shell"}
    with mock.patch.object(_shell.Shell, "to_record", return_value=None):
        await world.crash(len(commands), world.run_with(as_released))
    if removed:
        await world.run_with({"options": options, "run_id": "shell"})
    else:
        with pytest.raises(AgentError, match=f"Cannot tell which folder.*{_cli.RESET_FOLDER}"):
            await world.run_with({"options": options, "run_id": "shell"})
        assert len(left(options.cwd)) == 3
        await world.run_with(as_released)
    assert {"deep.py", "made.py", "source.py"} - set(left(options.cwd)) == {removed or "source.py"}


@exhaustive
@pytest.mark.parametrize("crash", [None, 1, 3])
async def test_sub_agent_never_goes_on_in_another_worktree(world, crash):
    options, delegate = project(world), world.driver.ask_specialist("Go.")
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm First"
    await asyncio.to_thread(subprocess.run, commit, shell=True, cwd=options.cwd, check=True)
    main = in_turns([Call("Agent", {**delegate.args, "isolation": "worktree"})])
    specialist = in_turns([bash("touch first")], [bash("ls")], [bash("cp first second")])
    world.script = lambda seen: (specialist if "You specialise." in seen.instructions else main)(seen)
    keywords = {"options": options, "run_id": "isolated"}
    if crash:
        await world.crash(crash, world.run_with(keywords))
    if crash == 3:
        with pytest.raises(AgentError, match=r"interrupted in its own Git worktree.*fork"):
            await world.run_with(keywords)
        keywords["run_id"] = re.findall(r"isolated-fork-\w+", await world.command("fork", "isolated", "--at", "1"))[0]
    await world.run_with(keywords)
    assert len(list(options.cwd.rglob("second"))) == 1
