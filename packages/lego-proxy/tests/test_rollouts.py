"""One rollout: sampling, budgets, deadlines, delivery and labels."""

import asyncio
import itertools
from dataclasses import replace

import numpy as np
import pytest
from proxy_kit import TOOLS, Gate, assert_exact, qwen_reply, rig, until, user

from lego_proxy import ContextOverflowError, RolloutError, RolloutSettings, ScriptedEngine, read_journal

pytestmark = pytest.mark.anyio
CHAT = "chat/completions"


def counting():
    numbers = itertools.count()
    return lambda request: f"Reply {next(numbers)}"


async def test_the_harness_cannot_change_sampling_and_seeds_repeat(smollm):
    async def requests(seed):
        async with rig(smollm, counting(), temperature=0.6, seed=seed, max_reply_tokens=50) as test:
            for text in "ab":
                await test.chat([user(text)], temperature=0, top_p=0.8, seed=9, max_tokens=10**6, stop=["Reply"])
        return [(request.temperature, request.max_tokens, request.seed) for request, _ in test.engine.log]

    first, again, other, unseeded = [await requests(seed) for seed in (1, 1, 2, None)]
    assert first == again and len({seed for *_, seed in first + other}) == 4
    assert unseeded == [(0.6, 50, None)] * 2


async def test_routes_are_fetched_once_for_each_position(smollm):
    async with rig(smollm, counting()) as test:
        messages = []
        for number in range(5):
            messages += [user(str(number)), await test.chat([*messages, user(str(number))])]
        (trace,) = (await test.finish()).traces
    assert sum(len(reply.routes) for _, reply in test.engine.log) == len(trace.routes) == len(trace.token_ids) - 1


async def test_a_reply_is_cut_to_the_context_and_a_recovered_overflow_is_no_limit(smollm):
    async with rig(smollm, lambda request: " word" * 99, max_context_tokens=60) as test:
        reply = await test.chat([user("Go.")])
        assert (await test.post(CHAT, {"messages": [user("Go."), reply, user("More.")]}))[0] == 400
        await test.chat([user("Summary.")])
        record = await test.finish()
    assert [len(trace.token_ids) for trace in record.traces] == [60, 60] and record.limit is None


async def test_the_engines_own_overflow_is_passed_on_as_one(smollm):
    def script(request):
        raise ContextOverflowError(20)

    async with rig(smollm, script) as test:
        status, body = await test.post("messages", {"messages": [user("Go.")]})
        record = await test.finish()
    assert status == 400 and body["error"]["message"].endswith("tokens > 20 maximum")
    assert (record.limit, record.engine_error) == ("context", None)


@pytest.mark.parametrize(("budget", "limit"), [({"max_turns": 2}, "turns"), ({"max_sampled_tokens": 10}, "tokens")])
async def test_parallel_calls_cannot_overrun_a_budget_together(smollm, budget, limit):
    async with rig(smollm, gate := Gate(), max_reply_tokens=5, **budget) as test:
        calls = [asyncio.create_task(test.post(CHAT, {"messages": [user(str(n))]})) for n in range(6)]
        await until(lambda: sum(call.done() for call in calls) == 4)
        gate.opened.set()
        assert sum(status == 200 for status, _ in await asyncio.gather(*calls)) == 2
        assert (await test.post(CHAT, {"messages": [user("last")]}))[0] == 403
        record = await test.finish()
    assert (record.limit, sum(trace.mask.sum() for trace in record.traces)) == (limit, 10)


async def test_retries_are_not_turns_but_cannot_go_on_for_ever(smollm):
    async with rig(smollm, counting(), max_turns=1) as test:
        statuses = [(await test.post(CHAT, {"messages": [user("Go.")]}))[0] for _ in range(6)]
        record = await test.finish()
    assert statuses == [200] * 4 + [403] * 2
    # A refusal must not withdraw the last reply, or an agent could ask its way out of being trained.
    assert_exact(record.traces, test.engine, test.engine.log[-1:])


async def test_a_reply_that_was_asked_for_again_is_trained_if_it_comes_back(qwen):
    """OpenCode runs the tool from a stream that then breaks, resends the old request, and keeps both turns."""
    async with rig(qwen, [qwen_reply("", "first"), qwen_reply("", "second"), qwen_reply("Done.")]) as test:
        messages = [user("Go.")]
        for reply in [await test.chat(messages, tools=TOOLS) for _ in range(2)]:
            messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "ok"}]
        await test.chat(messages, tools=TOOLS)
        record = await test.finish()
    assert record.undelivered == ()
    assert_exact(record.traces, test.engine)


async def test_identical_requests_from_different_agents_are_both_trained(smollm):
    async with rig(smollm, lambda request: "Same.") as test:
        for agent in "ab":
            await test.chat([user("Go.")], {"x-claude-code-agent-id": agent})
        record = await test.finish()
    assert len(record.traces) == 2
    assert_exact(record.traces, test.engine)


async def test_a_reply_that_cannot_be_written_is_not_trained(smollm):
    """The connection dies at the moment that the engine answers, before the server has noticed."""

    class Cutting(ScriptedEngine):
        async def generate(self, request):
            generation = await super().generate(request)
            transports[0].abort()
            return generation

    async with rig(smollm, Cutting(["Lost."], smollm)) as test:
        server, transports = test.proxy._server, []
        answer = server._answer
        server._answer = lambda exchange, *rest: (
            transports.append(exchange.request.transport) or answer(exchange, *rest)
        )
        with pytest.raises(Exception, match=r"disconnected|reset"):
            await test.chat([user("Go.")])
        record = await test.finish()
    assert (record.traces, record.turns, record.undelivered) == ([], 0, (0,))


async def test_a_missed_deadline_is_the_engines_fault(smollm):
    async with rig(smollm, gate := Gate(), request_timeout=0.05) as test:
        assert (await test.post(CHAT, {"messages": [user("Go.")]}))[0] == 502
        record = await test.finish()
    assert "request_timeout" in record.engine_error and gate.waiting == 0 and record.engine_seconds >= 0.05


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: replace(g, logprobs=g.logprobs[:-1]), "logprobs"),
        (lambda g: replace(g, logprobs=np.full_like(g.logprobs, -9999)), "missing"),
        (lambda g: replace(g, logprobs=g.logprobs * np.nan), "not finite"),
        (lambda g: replace(g, token_ids=g.token_ids[:0]), "0 tokens"),
        (lambda g: replace(g, routes=g.routes[1:]), "rows"),
        (lambda g: replace(g, routes=g.routes * 0), "all-zero"),
        (lambda g: replace(g, routes=-g.routes.astype(np.int16)), "negative"),
        (lambda g: replace(g, routes=None), "Routes changed"),
        (lambda g: 1 / 0, "ZeroDivisionError"),
    ],
)
async def test_a_generation_that_cannot_be_trained_on_is_never_recorded(smollm, damage, message):
    class Faulty(ScriptedEngine):
        async def generate(self, request):
            generation = await super().generate(request)
            return damage(generation) if len(self.log) == 2 else generation

    async with rig(smollm, Faulty(counting(), smollm, route_shape=(2, 2))) as test:
        await test.chat([user("a")])
        assert (await test.post(CHAT, {"messages": [user("b")]}))[0] == 502
        record = await test.finish()
    assert message in record.engine_error
    assert_exact(record.traces, test.engine, test.engine.log[:1])


async def test_engine_time_is_live_and_counts_overlapping_calls_once(smollm):
    async with rig(smollm, gate := Gate()) as test:
        clock = asyncio.get_running_loop().time
        began, calls = clock(), asyncio.gather(*(test.chat([user(str(n))]) for n in range(8)))
        await until(lambda: gate.waiting == 8)
        await asyncio.sleep(0.1)
        assert test.proxy.engine_seconds("test") >= 0.1
        gate.opened.set()
        await calls
        waited = test.proxy.engine_seconds("test")
        assert waited <= clock() - began
        await asyncio.sleep(0.02)
        assert (await test.finish()).engine_seconds == waited


async def test_finishing_cancels_running_calls_and_closes_the_endpoint(smollm, tmp_path):
    async with rig(smollm, gate := Gate(), store=tmp_path) as test:
        call = asyncio.create_task(test.post(CHAT, {"messages": [user("Go.")]}))
        await until(lambda: gate.waiting)
        record = await test.finish()
        assert (await call)[0] == (await test.post(CHAT, {"messages": [user("Go.")]}))[0] == 403
    assert (record.traces, record.engine_error, gate.waiting) == ([], None, 0)
    assert read_journal(tmp_path, "test").finished


CODEX_COMPACTION = {"thread-id": "t", "x-codex-turn-metadata": '{"request_kind":"compaction"}'}


@pytest.mark.parametrize(
    ("main", "other", "system", "tools", "label"),
    [
        ({}, {"x-claude-code-agent-id": "a"}, "Main", TOOLS, "subagent"),
        ({}, {"x-claude-code-request-class": "compaction"}, "Main", TOOLS, "compaction"),
        ({"x-session-id": "s"}, {"x-session-id": "t", "x-parent-session-id": "s"}, "Main", TOOLS, "subagent"),
        ({"x-session-id": "s"}, {"x-session-id": "s"}, "Summarise", [], "compaction"),
        ({"thread-id": "t"}, CODEX_COMPACTION, "Main", TOOLS, "compaction"),
        ({"x-litellm-session-id": "s"}, {"x-litellm-session-id": "t"}, "Main", TOOLS, "subagent"),
        ({}, {}, "Explore", TOOLS, "subagent"),
        ({}, {}, "Main", TOOLS, "main"),
    ],
)
async def test_branches_are_labelled_and_trained_unless_left_out(smollm, main, other, system, tools, label):
    async def labels(**settings):
        async with rig(smollm, counting(), **settings) as test:
            await test.chat([{"role": "system", "content": "Main"}, user("Task.")], main, tools=TOOLS)
            await test.chat([{"role": "system", "content": system}, user("Other.")], other, tools=tools)
            return [trace.label for trace in (await test.finish()).traces]

    assert await labels() == ["main", label]
    assert await labels(train_on=("main",)) == ["main"] * (1 + (label == "main"))


async def test_a_billing_nonce_does_not_fork(smollm):
    def body(nonce, *messages):
        lines = [f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};", "You are an agent."]
        return {"system": [{"type": "text", "text": line} for line in lines], "messages": [user("Go."), *messages]}

    async with rig(smollm, counting()) as test:
        _, reply = await test.post("messages", body("a1"))
        await test.post("messages", body("b2", {"role": "assistant", "content": reply["content"]}, user("More.")))
        (trace,) = (await test.finish()).traces
    assert smollm.decode(trace.token_ids).startswith("<|im_start|>system\nYou are an agent.")


async def test_an_image_becomes_a_visible_placeholder_and_is_counted_once(smollm):
    source = {"type": "image", "source": {"type": "base64", "data": "SECRETPIXELS"}}
    chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:SECRETPIXELS"}}]}]
    output = [{"type": "input_image", "image_url": "data:SECRETPIXELS"}]
    async with rig(smollm, counting()) as test:
        await test.chat([*chat, await test.chat(chat), user("Again.")])
        result = {"type": "tool_result", "tool_use_id": "t", "content": [source]}
        await test.post("messages", {"messages": [{"role": "user", "content": [result, source]}]})
        await test.post("responses", {"input": [{"type": "function_call_output", "call_id": "t", "output": output}]})
        record = await test.finish()
    shown = "".join(smollm.decode(trace.token_ids) for trace in record.traces)
    assert record.attachments == shown.count("[image omitted") == 4 and "SECRET" not in shown


async def test_ids_and_settings_are_checked(smollm, tmp_path):
    async with rig(smollm, [], store=tmp_path) as test:
        for bad in ("", "..", "../escape", "a b", "a\n", "x" * 129, "test"):
            with pytest.raises(RolloutError):
                test.proxy.open(bad)
        await test.finish()
        with pytest.raises(RolloutError, match="exists"):
            test.proxy.open("test")
        with pytest.raises(RolloutError, match="no rollout"):
            await test.proxy.finish("other")
    assert [path.name for path in tmp_path.iterdir()] == ["test.journal"]
    for settings in ({"temperature": -1}, {"temperature": np.nan}, {"max_turns": 0}, {"train_on": ("sub",)}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            RolloutSettings(**settings)
