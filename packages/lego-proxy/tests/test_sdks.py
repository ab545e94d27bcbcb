"""The official SDKs against the proxy, validating every response against their own types."""

import json

import anthropic
import numpy as np
import openai
import pytest
from proxy_kit import SCHEMA, TOOLS, assert_exact, qwen_reply, rig, user

from lego_proxy import EngineError, ScriptedEngine

pytestmark = pytest.mark.anyio
SCRIPT = [qwen_reply("Let me look.", "  ls é\n", "pwd", reasoning="Two calls."), qwen_reply("All done.")]
EXPECTED = [
    ("Two calls.", "Let me look.", [{"command": "  ls é\n", "timeout": 5}, {"command": "pwd", "timeout": 5}], "tools"),
    ("Thinking.", "All done.", [], "stop"),
]


def client(sdk, test, key=None):
    kind, suffix = (openai.AsyncOpenAI, "/v1") if sdk is openai else (anthropic.AsyncAnthropic, "")
    url, key = test.endpoint.base_url + suffix, key or test.endpoint.api_key
    return kind(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


async def chat_turn(api, history, stream):
    """Ask once, extend the history as a harness would, and return the reply in neutral terms with its usage."""
    request = {"model": "m", "messages": [{"role": "developer", "content": "Be brief."}, *history], "tools": TOOLS}
    if stream:
        async with api.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            await events.until_done()
            response = events.current_completion_snapshot
    else:
        response = await api.chat.completions.create(**request)
    message, reason = response.choices[0].message, response.choices[0].finish_reason
    calls = message.tool_calls or []
    history += [message.model_dump(), *({"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in calls)]
    arguments = [json.loads(call.function.arguments) for call in calls]
    reply = (message.reasoning_content, message.content, arguments, reason.replace("tool_calls", "tools"))
    return reply, (response.usage.prompt_tokens, response.usage.completion_tokens)


async def anthropic_turn(api, history, stream):
    tools = [{"name": "bash", "description": "Runs a command.", "input_schema": SCHEMA}]
    request = {"model": "m", "system": "Be brief.", "messages": history, "tools": tools}
    counted = await api.messages.count_tokens(**request)
    if stream:
        async with api.messages.stream(**request, max_tokens=4096) as events:
            response = await events.get_final_message()
    else:
        response = await api.messages.create(**request, max_tokens=4096)
    assert counted.input_tokens == response.usage.input_tokens
    thinking, text, *calls = response.content
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    history += [{"role": "assistant", "content": response.content}, {"role": "user", "content": results}]
    reason = {"tool_use": "tools", "end_turn": "stop"}[response.stop_reason]
    reply = (thinking.thinking, text.text, [call.input for call in calls], reason)
    return reply, (response.usage.input_tokens, response.usage.output_tokens)


async def responses_turn(api, history, stream):
    tools = [{"type": "function", **TOOLS[0]["function"]}]
    request = {"model": "m", "instructions": "Be brief.", "input": history, "tools": tools, "store": False}
    if stream:
        async with api.responses.stream(**request) as events:
            deltas = [event.delta async for event in events if event.type == "response.output_text.delta"]
            response = await events.get_final_response()
        assert "".join(deltas) == response.output_text
    else:
        response = await api.responses.create(**request)
    reasoning, _, *calls = response.output
    history += [item.model_dump() for item in response.output]
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
    arguments = [json.loads(call.arguments) for call in calls]
    reply = (reasoning.content[0].text, response.output_text, arguments, "tools" if calls else "stop")
    return reply, (response.usage.input_tokens, response.usage.output_tokens)


CASES = [(openai, chat_turn), (anthropic, anthropic_turn), (openai, responses_turn)]
every_dialect = pytest.mark.parametrize(("sdk", "turn"), CASES, ids=["chat", "anthropic", "responses"])
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])


@pytest.mark.parametrize("history", ["restore", "literal"])
async def test_every_dialect_streaming_or_not_records_the_same_tokens(qwen, history):
    traces = []
    for sdk, turn in CASES:
        for stream, delay in ((False, 0), (True, 0), (True, 0.03)):  # the delay outlasts several keep-alives
            engine = ScriptedEngine(SCRIPT, qwen, route_shape=(2, 2), delay=delay)
            async with rig(qwen, engine, keep_alive=0.01, history=history) as test, client(sdk, test) as api:
                messages = [user("List the files.")]
                replies, usages = zip(*[await turn(api, messages, stream) for _ in SCRIPT], strict=True)
                (trace,) = (await test.finish()).traces
            assert list(replies) == EXPECTED
            assert list(usages) == [(len(request.prompt), len(reply.token_ids)) for request, reply in engine.log]
            assert_exact([trace], engine)
            traces.append(trace)
    assert all(np.array_equal(trace.token_ids, traces[0].token_ids) for trace in traces)


@every_dialect
@both_ways
async def test_overflow_has_the_wording_that_makes_a_harness_compact(qwen, sdk, turn, stream):
    async with rig(qwen, SCRIPT, max_context_tokens=100) as test, client(sdk, test) as api:
        with pytest.raises(sdk.BadRequestError) as caught:
            await turn(api, [user("Hello.")], stream)
        assert (await test.finish()).limit == "context"
    if sdk is anthropic:
        assert caught.match(r"prompt is too long: \d+ tokens > 100 maximum")
        assert caught.value.body["error"]["type"] == "invalid_request_error"
    else:
        assert caught.match(r"maximum context length is 100 tokens. However, your messages resulted in \d+ tokens")
        assert caught.value.code == "context_length_exceeded"


@every_dialect
async def test_the_turn_budget_ends_with_the_status_that_stops_each_harness(qwen, sdk, turn):
    async with rig(qwen, SCRIPT, max_turns=1) as test, client(sdk, test) as api:
        await turn(api, messages := [user("Hello.")], False)
        with pytest.raises(sdk.BadRequestError if turn is responses_turn else sdk.PermissionDeniedError):
            await turn(api, messages, True)
        record = await test.finish()
    assert (record.limit, record.turns) == ("turns", 1)


@every_dialect
async def test_a_wrong_key_is_an_authentication_error(qwen, sdk, turn):
    async with rig(qwen, SCRIPT) as test, client(sdk, test, "wrong") as api:
        with pytest.raises(sdk.AuthenticationError):
            await turn(api, [user("Hello.")], False)


@every_dialect
async def test_a_failure_after_the_stream_began_reaches_the_client(qwen, sdk, turn):
    class Failing:
        async def generate(self, request):
            await ScriptedEngine([[1]], delay=0.05).generate(request)
            raise EngineError("replica at secret-address is on fire")

    async with rig(qwen, Failing(), keep_alive=0.01) as test, client(sdk, test) as api:
        with pytest.raises((sdk.APIError, RuntimeError), match=r"failed to answer|response\.completed") as caught:
            await turn(api, [user("Hello.")], True)
        record = await test.finish()
    assert "secret-address" not in str(caught.value) and "secret-address" in record.engine_error
    assert record.traces == []


async def test_a_truncated_reply_says_so_in_each_dialect(smollm):
    async with (
        rig(smollm, lambda request: "one two three four", max_reply_tokens=3) as test,
        client(openai, test) as api,
        client(anthropic, test) as claude,
    ):
        chat = await api.chat.completions.create(model="m", messages=[user("a")], max_tokens=10**6)
        message = await claude.messages.create(model="m", messages=[user("b")], max_tokens=2)
        events = [event async for event in await api.responses.create(model="m", input="c", stream=True)]
    assert (chat.choices[0].finish_reason, chat.choices[0].message.content) == ("length", "one two three")
    assert (message.stop_reason, message.content[0].text) == ("max_tokens", "one two")
    assert (events[-1].type, events[-1].response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))


async def test_namespaced_and_custom_tools_come_back_as_they_were_offered(qwen):
    tools = [
        {"type": "namespace", "name": "shell", "description": "", "tools": [{"type": "function", "name": "bash"}]},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]
    patch = "\n<tool_call>\n<function=patch>\n<parameter=input>\n 12\n</parameter>\n</function>\n</tool_call>"
    script = [qwen_reply("", "ls").replace("=bash", "=shell.bash") + patch, qwen_reply("Done.")]
    async with rig(qwen, script, history="literal") as test, client(openai, test) as api:
        stream = await api.responses.create(model="m", input="Go.", tools=tools, stream=True)
        _, call, custom = output = [event async for event in stream][-1].response.output
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "a"},
            {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "b"},
        ]
        await api.responses.create(model="m", input=[user("Go."), *output, *results], tools=tools)
        record = await test.finish()
    assert (call.namespace, call.name, custom.type, custom.input) == ("shell", "bash", "custom_tool_call", " 12")
    assert len(record.traces) == 1 and record.malformed_calls == 0
