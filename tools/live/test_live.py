"""The live check, against the scripted provider: it passes when it should, and notices when it should not."""

from flyteplugins.agents.core.testing import Call, Failure, Reply, ScriptedProvider
from live import __main__ as live
from live.agent import LINES


def story(line):
    def script(conversation):
        if len(conversation.results) < LINES:
            return Reply(calls=[Call("note", {"line": line(conversation)})])
        return Reply(text="Goodbye.")

    return script


SAMPLING = story(lambda conversation: f"Line {conversation.nonce}.")


def check(script, *arguments):
    with ScriptedProvider(script) as provider:
        return live.main([f"--base-url={provider.url}/v1", "--model=gpt-4.1", "--kinds=openai", *arguments])


def test_durable_agent_passes(capsys):
    assert check(SAMPLING) == 0
    assert "4 requests, 0 repeated; 4 turns word for word" in capsys.readouterr().out


def test_server_that_refuses_is_named(capsys):
    assert check(lambda _: Failure(401)) == 1
    assert "The server failed at /responses: status 401" in capsys.readouterr().out


def test_server_that_does_not_sample_proves_nothing(capsys):
    assert check(story(lambda _: "Always this.")) == 1
    assert "word for word proves nothing" in capsys.readouterr().out


def test_lost_journal_shows_as_a_repeat(capsys, monkeypatch):
    process = live.Scenario.process

    def forgetful(self, **keywords):
        if (journal := self.folder / "journal").exists():
            journal.rename(self.folder / "lost")
        process(self, **keywords)

    monkeypatch.setattr(live.Scenario, "process", forgetful)
    assert check(SAMPLING) == 1
    assert "a second time" in capsys.readouterr().out


def test_key_in_the_journal_is_found(capsys):
    assert check(story(lambda _: "leaked-key"), "--key=leaked-key") == 1
    assert "The key is in the journal." in capsys.readouterr().out
