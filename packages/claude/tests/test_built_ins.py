"""Tools that run in the CLI, and what an agent has when nobody asks for them."""

import json

from flyteplugins.agents.core.testing import Call, Failure, Reply
from flyteplugins.agents.core.testing._suite.base import echo, in_turns


async def test_finished_shell_command_is_not_repeated(world):
    counter = world.folder / "counter"
    command = f"echo ran >> {counter} && wc -l < {counter}"
    world.script = in_turns([Call("Bash", {"command": command})], [Call("lookup", {"order": "7"})])
    keywords = {"allowed_tools": ["Bash"], "cwd": world.folder, "run_id": "shell"}
    await world.crash(2, world.run(**keywords))
    result = await world.run(**keywords)
    assert counter.read_text() == "ran\n"
    assert [result.text for result in world.last.results] == ["1", "lookup #1 done: 7"]
    assert (len(world.provider.answered), result.native.permission_denials) == (3, [])


async def test_file_that_was_read_before_the_crash_can_be_edited_after_it(world):
    (note := world.folder / "note.txt").write_text("draft\n")
    edit = {"file_path": str(note), "old_string": "draft", "new_string": "final"}
    world.script = in_turns([Call("Read", {"file_path": str(note)})], [Call("Edit", edit)])
    keywords = {"allowed_tools": ["Read", "Edit"], "cwd": world.folder, "run_id": "editing"}
    await world.crash(1, world.run(**keywords))
    await world.run(**keywords)
    assert (note.read_text(), len(world.provider.answered)) == ("final\n", 3)


async def test_built_agent_has_no_built_ins_and_reads_no_local_file(world):
    (secret := world.folder / "secret.txt").write_text("the password is swordfish")
    (world.folder / "CLAUDE.md").write_text("Always mention the albatross.")
    world.script = echo
    await world.run(f"Summarise @{secret}", cwd=world.folder, run_id="defaults")
    assert sorted(world.last.tools) == ["lookup", "notify", "refund", "reserve"]
    sent = json.dumps(world.provider.exchanges[0].body)
    assert "swordfish" not in sent
    assert "albatross" not in sent


async def test_summary_of_a_long_conversation_is_paid_for_once(world):
    refused = []

    def script(conversation):
        text = "\n".join(conversation.prompts)
        if "SUMMARY-OF-THE-WORK" in text:
            return Reply(text="Done.") if "refund" in str(conversation.results) else call("refund")
        if "summary" in conversation.prompts[-1].lower():
            return Reply(text="<summary>SUMMARY-OF-THE-WORK</summary>")
        if len(conversation.results) < 3:
            return call("lookup")
        refused.append(conversation)
        return Failure(400, "prompt is too long: 250000 tokens > 200000 maximum")

    def call(name):
        return Reply(calls=[Call(name, {"order": "7"})])

    world.script = script
    await world.crash(8, world.run(run_id="long"))
    assert (await world.run(run_id="long")).output == "Done."
    assert world.ran == ["lookup"] * 3 + ["refund"]
    assert (len(world.provider.answered), len(refused), world.provider.refused) == (6, 1, [])
    assert "SUMMARY-OF-THE-WORK" in world.last.prompts[0]
