"""Bad requests are refused with a 4xx and change nothing; odd but honest ones are served."""

import asyncio
import json
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from proxy_harness import DIALECTS, Thread, Turn
from proxy_kit import assert_exact, rig, until, user

from lego_proxy.dialects.anthropic import AnthropicMessages
from lego_proxy.dialects.chat import ChatCompletions
from lego_proxy.dialects.responses import Responses
from lego_proxy.errors import RequestError

pytestmark = pytest.mark.anyio
ROUTES = ["chat/completions", "messages", "messages/count_tokens", "responses"]
GOOD = {"messages": [user("Go.")], "input": "Go."}


def with_schema(schema: str) -> bytes:
    tool = {"type": "function", "name": "f", "parameters": "S", "input_schema": "S"}
    return json.dumps(GOOD | {"tools": [tool | {"function": tool}]}).replace('"S"', schema).encode()


def both(messages) -> dict:
    return {"messages": messages, "input": messages}


BAD = [
    (b"", 400),
    (b"{", 400),
    (b"[]", 400),
    (b'{"messages": [{"role": "user", "content": "\xff"}], "input": "\xff"}', 400),
    (b'{"ignored": ' + b"[" * 200_000, 400),
    (with_schema('{"a":' * 100 + "1" + "}" * 100), 400),
    ({}, 400),
    (both([]), 400),
    (both([{"role": "nonsense", "content": "x"}]), 400),
    (both([{"role": "user", "content": 5}]), 400),
    (GOOD | {"max_tokens": 0, "max_output_tokens": 0}, 400),
    (both([user("x")] * 20_001), 413),
]


@pytest.mark.parametrize("route", ROUTES)
async def test_bad_requests_change_nothing(smollm, tmp_path, route):
    async with rig(smollm, ["First.", "Second."], store=tmp_path) as test:
        reply = await test.chat([user("Go.")])
        before = (tmp_path / "test.journal").read_bytes()
        for body, expected in BAD:
            status, answer = await test.post(route, body)
            assert status == expected and answer["error"]["message"], body
        other = test.proxy.open("other")
        for key in ("", "wrong", other.api_key):
            assert (await test.post(route, GOOD, {"Authorization": f"Bearer {key}"}))[0] == 401
        assert (await test.post(route, GOOD, {"Content-Encoding": "gzip"}))[0] == 400
        assert (tmp_path / "test.journal").read_bytes() == before
        await test.chat([user("Go."), reply, user("More.")])
        assert_exact((await test.finish()).traces, test.engine)


async def test_an_oversized_body_is_refused_before_it_is_sent(smollm):
    async with rig(smollm, []) as test:
        url = urlsplit(test.endpoint.base_url)
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        head = f"POST {url.path}/v1/messages HTTP/1.1\r\nHost: x\r\nx-api-key: {test.endpoint.api_key}\r\n"
        writer.write(f"{head}Content-Length: {64 * 2**20 + 1}\r\n\r\n".encode())
        assert b" 413 " in await asyncio.wait_for(reader.readline(), 10)
        writer.close()


async def test_the_body_limit_is_64_mib_also_without_a_declared_length(smollm):
    async def chunks(size):
        yield (head := json.dumps(GOOD).encode())
        for start in range(len(head), size, 2**20):
            yield b" " * min(2**20, size - start)

    async with rig(smollm, ["Fits."]) as test:
        assert (await test.post("chat/completions", chunks(64 * 2**20)))[0] == 200
        assert (await test.post("chat/completions", chunks(64 * 2**20 + 1)))[0] == 413


@pytest.mark.parametrize("size", [100_000, 20_000_000], ids=["encoded", "estimated"])
async def test_a_huge_message_is_an_overflow(smollm, size):
    async with rig(smollm, [], max_context_tokens=8192) as test:
        body = json.dumps({"messages": [user("word " * (size // 5))]}).encode()
        status, answer = await test.post("chat/completions", body)
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert (await test.post("messages/count_tokens", body))[1]["input_tokens"] > size // 6


async def test_one_rollout_cannot_hold_more_than_64_requests(smollm):
    opened = asyncio.Event()

    async def script(request):
        await opened.wait()
        return "Done."

    async with rig(smollm, script) as test:
        calls = [asyncio.create_task(test.post("messages", {"messages": [user(str(n))]})) for n in range(70)]
        await until(lambda: sum(call.done() for call in calls) == 6)
        opened.set()
        assert sorted(status for status, _ in await asyncio.gather(*calls)) == [200] * 64 + [429] * 6


async def test_one_rollout_cannot_hold_more_than_256_mib_of_bodies(smollm):
    async with rig(smollm, ["Served."]) as test:
        url = urlsplit(test.endpoint.base_url)
        head = f"POST {url.path}/v1/messages HTTP/1.1\r\nHost: x\r\nx-api-key: {test.endpoint.api_key}\r\n"
        connections = [await asyncio.open_connection(url.hostname, url.port) for _ in range(4)]
        for reader, writer in connections:
            writer.write(f"{head}Expect: 100-continue\r\nContent-Length: {64 * 2**20}\r\n\r\n".encode())
            assert b" 100 " in await reader.readline()
        assert (await test.post("messages", GOOD))[0] == 429
        test.endpoint = test.proxy.open("other")
        assert (await test.post("messages", GOOD))[0] == 200
        for _, writer in connections:
            writer.close()


async def test_the_rollout_listener_has_no_other_routes(smollm):
    async with rig(smollm, []) as test:
        root, headers = test.endpoint.base_url.removesuffix("/r/test"), {"x-api-key": test.endpoint.api_key}
        for path in ("/rollouts", "/rollouts/test/finish", "/metrics", "/r/test/finish", "/r/test/v1/embeddings"):
            async with test.http.post(root + path, headers=headers) as response:
                assert response.status == 404


async def test_what_cannot_be_honoured_is_refused_with_the_fix(smollm):
    async with rig(smollm, []) as test:
        _, several = await test.post("chat/completions", GOOD | {"n": 2})
        _, stored = await test.post("responses", GOOD | {"previous_response_id": "resp_1"})
    assert "one request for each" in several["error"]["message"] and "whole history" in stored["error"]["message"]


async def test_half_a_surrogate_pair_and_unknown_fields_are_served(smollm):
    async with rig(smollm, ["Fine."]) as test:
        await test.chat([user("cut \ud83d") | {"name": "x"}], metadata={"a": 1}, reasoning_effort="high")
    assert "cut ?" in smollm.decode(test.engine.log[0][0].prompt)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.data())
def test_a_damaged_request_is_rendered_or_refused_but_never_crashes(qwen, smollm, data):
    dialect = data.draw(st.sampled_from([ChatCompletions, AnthropicMessages, Responses]))
    call = Turn("assistant", "Text", "Why", (("c1", "bash", {"command": "ls"}),))
    thread = Thread("System", [Turn("user", "Go"), call, Turn("tool", "Out", call_id="c1"), Turn("system", "Late")])
    body = json.loads(json.dumps(DIALECTS[dialect.name].request(thread)))
    junk = [
        None,
        "",
        "\ud800",
        "tool",
        "assistant",
        "tool_use",
        "reasoning",
        -1,
        1e400,
        True,
        [],
        [1],
        {},
        {"type": "x"},
    ]
    for _ in range(data.draw(st.integers(1, 3))):
        owner, key = data.draw(st.sampled_from(list(places(body))))
        owner[key] = json.loads(json.dumps(data.draw(st.sampled_from(junk))))
    try:
        conversation = dialect().parse(json.dumps(body).encode())
        assert data.draw(st.sampled_from([qwen, smollm])).render(conversation.messages, conversation.tools)
    except RequestError as error:
        assert error.kind == "invalid"
