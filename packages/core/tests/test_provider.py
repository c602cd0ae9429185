"""The scripted provider answers what real providers answer, and refuses what they refuse."""

import base64
import json
import socket
import threading

import httpx
import pytest

from flyteplugins.agents.core.testing._provider import Call, Failure, Hangup, Reply, ScriptedProvider, ToolResult

SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"], "additionalProperties": False}
PNG = "data:image/png;base64,AAAA"


class Responses:
    path, history, terminal = "/v1/responses", "input", "response.completed"
    image = ({"role": "user", "content": [{"type": "input_image", "image_url": PNG}]},)

    def user(self, text):
        return {"role": "user", "content": text}

    def fields(self, tool):
        return {"instructions": "Be brief.", "tools": [{"type": "function", "name": tool, "parameters": SCHEMA}]}

    def turn(self, answer):
        calls = [item["call_id"] for item in answer["output"] if "call_id" in item]
        return answer["output"], [{"type": "function_call_output", "call_id": c, "output": "found"} for c in calls]


class Chat(Responses):
    path, history, terminal = "/v1/chat/completions", "messages", "[DONE]"
    image = ({"role": "user", "content": [{"type": "image_url", "image_url": {"url": PNG}}]},)

    def fields(self, tool):
        return {"tools": [{"type": "function", "function": {"name": tool, "parameters": SCHEMA}}]}

    def turn(self, answer):
        message = answer["choices"][0]["message"]
        return [message], [{"role": "tool", "tool_call_id": c["id"], "content": "found"} for c in message["tool_calls"]]


class Anthropic(Responses):
    path, history, terminal = "/v1/messages?beta=true", "messages", "message_stop"
    image = ({"role": "user", "content": [{"type": "image", "source": {"media_type": "image/png", "data": "AAAA"}}]},)

    def fields(self, tool):
        return {"tools": [{"name": tool, "input_schema": SCHEMA}]}

    def turn(self, answer):
        calls = [block["id"] for block in answer["content"] if "id" in block]
        results = [{"type": "tool_result", "tool_use_id": call, "content": "found"} for call in calls]
        return [{"role": "assistant", "content": answer["content"]}], [self.user(results)]


class Gemini:
    path, history, terminal = "/v1beta/models/gemini-3:generateContent", "contents", "STOP"
    image = ({"role": "user", "parts": [{"inlineData": {"mime_type": "image/png", "data": "AAAA"}}]},)

    def user(self, text):
        return {"role": "user", "parts": [{"text": text}]}

    def fields(self, tool):
        return {"tools": [{"functionDeclarations": [{"name": tool, "parameters_json_schema": SCHEMA}]}]}

    def turn(self, answer):
        content = answer["candidates"][0]["content"]
        names = [part["functionCall"]["name"] for part in content["parts"] if "functionCall" in part]
        results = [{"functionResponse": {"name": name, "response": {"result": "found"}}} for name in names]
        return [content], [{"role": "user", "parts": results}]


RESPONSES, CHAT, ANTHROPIC, GEMINI = WIRES = Responses(), Chat(), Anthropic(), Gemini()
every_wire = pytest.mark.parametrize("wire", WIRES, ids=lambda wire: type(wire).__name__)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def look_twice(conversation):
    if conversation.turn == 1:
        return Reply(text="Looking.", calls=[Call("look", {"q": conversation.nonce}), Call("look", {"q": "b"})])
    return Reply(text="All done.")


def hang_up(*_):
    raise Hangup


@pytest.fixture
def provider():
    with ScriptedProvider(look_twice) as provider:
        yield provider


def client():
    # There is no TLS here, and loading certificates would take longer than a test.
    return httpx.Client(trust_env=False, verify=False)


def request(provider, wire, *history, tool="look", stream=False, **fields):
    path = wire.path.replace(":generate", ":streamGenerate") if stream else wire.path
    body = {"model": "m", "stream": stream, wire.history: [wire.user("Hi"), *history], **wire.fields(tool), **fields}
    return httpx.Request("POST", provider.url + path, json=body)


def ask(provider, wire, *history, **fields):
    with client() as http:
        return http.send(request(provider, wire, *history, **fields))


def first_turn(provider, wire, **fields):
    return wire.turn(ask(provider, wire, **fields).json())


def assert_refused(provider, response, words, status=400):
    assert response.status_code == status
    assert provider.refused == [response.json()["error"]["message"]]
    assert words in provider.refused[0]
    assert (provider.exchanges[-1].status, provider.exchanges[-1].reply) == (status, None)


@every_wire
def test_history_is_read_into_neutral_form(provider, wire):
    tool = "mcp__my_server__look"
    said, results = first_turn(provider, wire, tool=tool)
    assert tool in json.dumps(said)
    ask(provider, wire, *wire.image, *said, *results, tool=tool)
    ask(provider, wire, *said, *results, wire.user("More"))

    first, second, third = (exchange.conversation for exchange in provider.answered)
    assert (first.turn, second.turn, third.turn) == (1, 2, 1)
    assert (second.tools, second.answers, second.media) == ({"look": SCHEMA}, ["Looking."], ["image/png"])
    assert second.results == [ToolResult("look", {"q": q}, "found", []) for q in (first.nonce, "b")]
    assert third.prompts == ["Hi", "More"]
    assert {(e.status, e.input_tokens, e.output_tokens) for e in provider.exchanges} == {(200, 100, 10)}


def test_claude_reminders_are_left_out(provider):
    reminder = {"type": "text", "text": "<system-reminder>\nToday is Monday.\n</system-reminder>"}
    said, (results,) = first_turn(provider, ANTHROPIC)
    results["content"][1]["content"] = [{"type": "text", "text": "found\n"}, reminder]
    results["content"].append(reminder)
    ask(provider, ANTHROPIC, *said, results, {"role": "system", "content": "Hurry."}, system="Be brief.")

    seen = provider.answered[1].conversation
    assert (seen.prompts, seen.turn, seen.results[1].text) == (["Hi"], 2, "found")
    assert seen.instructions == "Be brief.\nHurry."


@every_wire
@streamed_or_not
def test_fresh_providers_agree_but_a_repeated_question_gets_a_new_answer(provider, wire, stream):
    with ScriptedProvider(look_twice) as other:
        answer = ask(other, wire, stream=stream).content
    assert ask(provider, wire, stream=stream).content == answer
    assert ask(provider, wire, stream=stream).content != answer


@pytest.mark.parametrize("script", [hang_up, lambda _: Failure(503), lambda _: Reply(text="Half", cut=True)])
def test_nonce_ignores_instructions_and_unanswered_requests(provider, script):
    provider.script = script
    with pytest.raises(httpx.HTTPError):
        ask(provider, RESPONSES).raise_for_status()
    assert provider.answered == []
    provider.script = look_twice
    ask(provider, RESPONSES, instructions="Today is Tuesday.")
    assert provider.exchanges[0].conversation.nonce == provider.exchanges[1].conversation.nonce


@every_wire
@pytest.mark.parametrize(
    ("history", "words"),
    [
        (lambda said, results, prompt: said, "No tool result"),
        (lambda said, results, prompt: [*said, prompt, *results], "No tool result"),
        (lambda said, results, prompt: results, "No tool call"),
        (lambda said, results, prompt: [*said, *results, *results], "No tool call"),
    ],
    ids=["no result", "late result", "no call", "result twice"],
)
def test_unpaired_calls_are_refused(provider, wire, history, words):
    response = ask(provider, wire, *history(*first_turn(provider, wire), wire.user("More")))
    assert_refused(provider, response, words)


@every_wire
@pytest.mark.parametrize("name", ["env.look", "1look", "x" * 65, "look\n"])
def test_unsafe_tool_names_are_refused(provider, wire, name):
    assert_refused(provider, ask(provider, wire, tool=name), "Invalid tool name")


@pytest.mark.parametrize(
    ("wire", "declare"),
    [
        (RESPONSES, lambda s, **kw: {"tools": [{"type": "function", "parameters": s, **kw}]}),
        (RESPONSES, lambda s, **kw: {"text": {"format": {"type": "json_schema", "schema": s, **kw}}}),
        (CHAT, lambda s, **kw: {"tools": [{"type": "function", "function": {"parameters": s, **kw}}]}),
        (CHAT, lambda s, **kw: {"response_format": {"type": "json_schema", "json_schema": {"schema": s, **kw}}}),
    ],
)
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"required": []}, "'required'"),
        ({"properties": {"q": {"anyOf": [{"type": "object"}]}}}, "additionalProperties"),
        ({"$defs": {"Inner": {**SCHEMA, "additionalProperties": True}}}, "additionalProperties"),
        ({"properties": {"q": {"type": "array", "items": {}}}}, "'type'"),
    ],
)
def test_strict_schemas_must_keep_strict_rules(provider, wire, declare, change, words):
    assert ask(provider, wire, **declare(SCHEMA, name="f", strict=True)).is_success
    assert ask(provider, wire, **declare(SCHEMA | change, name="f", strict=False)).is_success
    assert_refused(provider, ask(provider, wire, **declare(SCHEMA | change, name="f", strict=True)), words)


@pytest.mark.parametrize(
    ("kept", "words"),
    [([0], "following item"), ([0, 2, 3], "following item"), ([1, 2, 3], "'reasoning' item"), ([2, 3], "'reasoning'")],
)
def test_reasoning_stays_with_its_item(provider, kept, words):
    said, results = first_turn(provider, RESPONSES)
    assert_refused(provider, ask(provider, RESPONSES, *(said[index] for index in kept), *results), words)


@pytest.mark.parametrize("start", [0, 1], ids=["with reasoning", "without"])
def test_items_stripped_of_their_ids_are_accepted(provider, start):
    said, results = first_turn(provider, RESPONSES)
    assert ask(provider, RESPONSES, *({**item, "id": None} for item in said[start:]), *results).is_success


@pytest.mark.parametrize("store", [True, False], ids=["forgotten", "never stored"])
def test_reasoning_needs_its_encrypted_content_unless_it_is_stored(provider, store):
    (reasoning, *rest), results = first_turn(provider, RESPONSES, store=store)
    bare = {**reasoning, "encrypted_content": None}
    if store:
        assert ask(provider, RESPONSES, bare, *rest, *results).is_success
        provider.forget()
    assert ask(provider, RESPONSES, reasoning, *rest, *results).is_success
    assert_refused(provider, ask(provider, RESPONSES, bare, *rest, *results), "not found", 404)


def test_encrypted_content_is_streamed_only_when_the_item_is_done(provider):
    lines = ask(provider, RESPONSES, stream=True).text.splitlines()
    carriers = [json.loads(line.removeprefix("data: "))["type"] for line in lines if "encrypted_content" in line]
    assert carriers == ["response.output_item.done", "response.completed"]


def test_previous_response_id_continues_until_it_is_forgotten(provider):
    answer = ask(provider, RESPONSES).json()
    fields = {"input": RESPONSES.turn(answer)[1], "previous_response_id": answer["id"]}
    ask(provider, RESPONSES, **fields)
    assert (provider.answered[1].conversation.prompts, provider.answered[1].conversation.turn) == (["Hi"], 2)
    provider.forget()
    assert_refused(provider, ask(provider, RESPONSES, **fields), "not found", 404)


@pytest.mark.parametrize(
    ("wire", "damage", "words"),
    [
        (RESPONSES, lambda said: said.update(encrypted_content=said["encrypted_content"][:-4]), "verified"),
        (ANTHROPIC, lambda said: said["content"][0].update(thinking="Something else."), "signature"),
        (ANTHROPIC, lambda said: said["content"][0].update(signature=""), "signature"),
        (GEMINI, lambda said: said["parts"][1].pop("thoughtSignature"), "missing"),
        (GEMINI, lambda said: said["parts"][1].update(thoughtSignature="skip_thought_signature_validator"), "missing"),
        (GEMINI, lambda said: said["parts"][1].update(thoughtSignature="77+977+9"), "corrupted"),
        (GEMINI, lambda said: said["parts"][2].update(said["parts"][1]), "not the first"),
        (CHAT, lambda said: said["tool_calls"][0].pop("extra_content"), "missing"),
    ],
)
def test_damaged_signatures_are_refused(provider, wire, damage, words):
    said, results = first_turn(provider, wire, model="gemini-3")
    assert ask(provider, wire, *said, *results, model="gemini-3").is_success
    damage(said[0])
    assert_refused(provider, ask(provider, wire, *said, *results, model="gemini-3"), words)


def test_gemini_signature_is_binary_in_either_alphabet_and_needed_only_in_the_current_turn(provider):
    (said,), results = first_turn(provider, GEMINI)
    signature = base64.b64decode(said["parts"][1]["thoughtSignature"])
    with pytest.raises(UnicodeDecodeError):
        signature.decode()
    said["parts"][1]["thoughtSignature"] = base64.urlsafe_b64encode(signature).decode()
    assert ask(provider, GEMINI, said, *results).is_success
    del said["parts"][1]["thoughtSignature"]
    assert ask(provider, GEMINI, said, *results, GEMINI.user("More")).is_success


def test_output_goes_to_the_output_tool_if_there_is_one(provider):
    provider.script = lambda _: Reply(output={"n": 3})
    assert ask(provider, CHAT).json()["choices"][0]["message"]["content"] == '{"n": 3}'
    (said,), _ = first_turn(provider, CHAT, tool="final_result")
    assert said["tool_calls"][0]["function"] == {"name": "final_result", "arguments": '{"n": 3}'}


def test_broken_calls_are_sent_as_written(provider):
    provider.script = lambda _: Reply(calls=[Call("unknown", '{"q": ')])
    said, results = first_turn(provider, RESPONSES)
    assert (said[1]["name"], said[1]["arguments"]) == ("unknown", '{"q": ')
    assert ask(provider, RESPONSES, *said, *results).is_success


@every_wire
def test_text_arrives_before_the_stream_is_answered(provider, wire):
    seen = threading.Event()
    provider.script = lambda _: Reply(text="AAAABBBBCCCCDDDD", after_first_delta=lambda: seen.wait(10))
    with client() as http:
        lines = http.send(request(provider, wire, stream=True), stream=True).iter_lines()
        assert any("AAAA" in line for line in lines)
        assert provider.answered == []
        seen.set()
        assert any(wire.terminal in line for line in lines)
        assert provider.answered == provider.exchanges


@every_wire
@pytest.mark.parametrize(("ending", "last"), [({"cut": True}, "BBBB"), ({"after_first_delta": hang_up}, "AAAA")])
def test_broken_stream_ends_mid_text_and_is_not_answered(provider, wire, ending, last):
    provider.script = lambda _: Reply(text="AAAABBBBCCCCDDDD", **ending)
    lines = []
    with client() as http, pytest.raises(httpx.RemoteProtocolError):
        lines.extend(filter(None, http.send(request(provider, wire, stream=True), stream=True).iter_lines()))
    assert last in lines[-1]
    assert provider.answered == []


def test_request_whose_client_left_is_not_answered(provider):
    asked, left, threads = threading.Event(), threading.Event(), []

    def slow(_):
        threads.append(threading.current_thread())
        asked.set()
        left.wait(10)
        return Reply(text="Too late.")

    provider.script = slow
    with socket.create_connection(("127.0.0.1", httpx.URL(provider.url).port)) as connection:
        connection.sendall(b'POST /v1/responses HTTP/1.1\r\ncontent-length: 14\r\n\r\n{"input":"Hi"}')
        assert asked.wait(10)
    left.set()
    threads[0].join(10)
    assert (len(provider.exchanges), provider.answered) == (1, [])


@every_wire
def test_scripted_failure_is_not_a_refusal(provider, wire):
    provider.script = lambda _: Failure(429, "Slow down.")
    response = ask(provider, wire, stream=True)
    assert (response.status_code, response.headers["x-should-retry"]) == (429, "false")
    assert response.json()["error"]["message"] == "Slow down."
    assert (provider.refused, provider.answered) == ([], [])


def test_error_in_the_script_is_raised_on_exit():
    with pytest.raises(ZeroDivisionError), ScriptedProvider(lambda _: 1 / 0) as provider:
        status = ask(provider, CHAT).status_code
    assert status == 500


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"messages": [1]}', b'{"model": "m"}'])
def test_malformed_requests_are_refused(provider, body):
    with client() as http:
        assert_refused(provider, http.post(provider.url + CHAT.path, content=body), "request")


def test_one_connection_serves_chunked_bodies_and_unknown_paths(provider):
    with client() as http:
        assert http.head(provider.url).status_code == 404
        assert http.post(provider.url + "/v1/embeddings", json={}).status_code == 404
        assert http.post(provider.url + RESPONSES.path, content=iter([b'{"input"', b': "Hi"}'])).is_success
        assert http.send(request(provider, CHAT)).is_success
    assert (len(provider.exchanges), provider.refused) == (2, [])
