"""A conversation's requests are parsed as `json.loads` would, with work only for their new messages."""

import json
import random

import pytest

from flyteplugins.agents.claude._requests import RequestParser

TEXTS = ["plain", "naïve ✓ 😀", '"}],"messages":[{', "back\\slash\n", "", "]"]


def as_the_cli_writes(messages, **rest):
    body = {"model": "claude-sonnet-4-6[1m]", "messages": messages, **rest}
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


@pytest.mark.parametrize("seed", range(5))
def test_history_that_grows_changes_and_shrinks_is_read_as_written(seed):
    draw, parser, messages = random.Random(seed), RequestParser(), []
    for _ in range(200):
        new = [{"role": "user", "content": draw.choice(TEXTS)} for _ in range(draw.randrange(4))]
        place = len(messages) if draw.random() < 0.6 else draw.randint(0, len(messages))
        messages[place : place + draw.choice([0, 1, 1000])] = new
        raw = as_the_cli_writes(messages, system=draw.choice(TEXTS))
        raw = draw.choices([raw, json.dumps(json.loads(raw)).encode(), raw.replace(b"},{", b"}, {")], [8, 1, 1])[0]
        assert list(parser.parse(raw).items()) == list(json.loads(raw).items())


async def test_real_cli_has_its_earlier_messages_parsed_once(world, monkeypatch):
    requests, parse = [], RequestParser.parse

    def noting(parser, raw):
        requests.append(body := parse(parser, raw))
        assert body == json.loads(raw)
        return body

    monkeypatch.setattr(RequestParser, "parse", noting)
    await world.run(run_id="parsed")
    before, last = (request["messages"] for request in requests[-2:])
    assert len(before) > 4
    assert all(old is new for old, new in zip(before[:-2], last, strict=False))
