"""The proxy's promise, under a seeded mix of everything that real harnesses do to a history.

Exactness alone would be met by ignoring the harness, so each prompt is also checked against the request: every piece of
text carries a unique tag, and the prompt must hold exactly the expected tags, in order.
"""

import asyncio
import itertools
import os
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from proxy_harness import DIALECTS, Thread, Turn, ask
from proxy_kit import Gate, assert_exact, qwen_reply, rig, until

from lego_proxy import read_journal

pytestmark = pytest.mark.anyio
SEEDS = range(int(os.environ.get("LEGO_PROXY_TEST_SEEDS", "4")))
TAG = re.compile(r"@[a-z]\d+@")


def split_one_token(chat_format, ids: list[int], rng: random.Random) -> list[int]:
    """The same text under a split that the tokenizer would not choose."""
    words = [i for i, token in enumerate(ids) if re.fullmatch(r" ?[A-Za-z]{3,}", chat_format.decode([token]))]
    for index in rng.sample(words, min(1, len(words))):
        pieces = [token for letter in chat_format.decode([ids[index]]) for token in chat_format.encode(letter)]
        return ids[:index] + pieces + ids[index + 1 :]
    return ids


class Policy:
    """Writes every kind of reply: calls, parallel calls, plain and repeated text, malformed and truncated turns."""

    def __init__(self, chat_format, rng: random.Random, tag):
        self.format, self.rng, self.tag = chat_format, rng, tag
        self.gate = Gate()
        self.gate.opened.set()

    async def __call__(self, request):
        await self.gate(request)
        kinds = ["call", "call", "parallel", "text", "same", "malformed", "cut", "silent"]
        ids = [*self.format.encode(self._text(self.rng.choice(kinds)))]
        ids = split_one_token(self.format, ids, self.rng) if self.rng.random() < 0.4 else ids
        return [*ids, request.stop_token_ids[0]]

    def _text(self, kind: str) -> str:
        commands = [f"    echo {self.tag('c')} é" for _ in range({"call": 1, "parallel": 3}.get(kind, 0))]
        text = {
            "same": "Done.",
            "silent": "",
            "malformed": f"Trying {self.tag('t')}\n<tool_call>\nnot a call\n</tool_call>",
            "cut": f"Listing {self.tag('t')}" + " again" * 300,
        }.get(kind, f"Looking {self.tag('t')}")
        reasoning = "Hmm" if kind in ("same", "silent") else f"Because {self.tag('r')}"
        if self.format.name != "template":
            return qwen_reply(text, *commands, reasoning=reasoning)
        calls = [f'\n<tool_call>\n{{"name":"bash", "arguments":{{"command":"{c}"}}}}\n</tool_call>' for c in commands]
        return f"<think>{reasoning}</think>\n{text}{''.join(calls)}"


class Harness:
    def __init__(self, test, policy: Policy, dialect: str, history: str, rng: random.Random):
        self.test, self.policy, self.dialect, self.history, self.rng = test, policy, dialect, history, rng
        self.tag = policy.tag
        self.main = Thread(f"System {self.tag('s')}", [Turn("user", f"Task {self.tag('u')}")])
        self.originals: dict[Turn, Turn] = {}
        self.received, self.discarded = 0, []

    async def ask(self, thread: Thread) -> Turn:
        expected, logged = self._tags(thread), len(self.test.engine.log)
        reply = await ask(self.test.http, self.test.endpoint, self.dialect, thread, self.rng.random() < 0.5)
        prompts = [self.policy.format.decode(request.prompt) for request, _ in self.test.engine.log[logged:]]
        assert expected in [self._visible(prompt) for prompt in prompts]
        self.received += 1
        return reply

    def _visible(self, text: str) -> list[str]:
        """Whether a re-rendered turn keeps its reasoning is the template's choice."""
        return [tag for tag in TAG.findall(text) if self.history == "restore" or tag[1] != "r"]

    def _tags(self, thread: Thread) -> list[str]:
        turns = [self.originals.get(repr(turn), turn) if self.history == "restore" else turn for turn in thread.turns]
        ordered = []
        for is_result, run in itertools.groupby(turns, lambda turn: turn.role == "tool"):
            order = [call[0] for call in ordered[-1].calls] if is_result else []
            ordered += sorted(run, key=lambda turn: order.index(turn.call_id) if order else 0)
        return self._visible(thread.system + "".join(f"{t.reasoning}{t.text}{t.calls}" for t in ordered))

    def echo(self, thread: Thread, reply: Turn) -> None:
        turn, rng = reply, self.rng
        if rng.random() < 0.4:
            turn = replace(turn, reasoning="")
        if rng.random() < 0.4:
            edit = {"quiet": False, "note": self.tag("e")}
            turn = replace(turn, calls=tuple((i, name.upper(), edit | args) for i, name, args in turn.calls))
        if rng.random() < 0.2:
            turn = replace(turn, text=turn.text + "\n")
        self.originals[repr(turn)] = reply
        results = [Turn("tool", f"Output {self.tag('o')} <|im_end|>", call_id=call[0]) for call in reply.calls]
        rng.shuffle(results)
        thread.turns += [turn, *(results or [Turn("user", f"Go on {self.tag('u')}")])]

    async def step(self) -> None:
        self.echo(self.main, await self.ask(self.main))

    async def drop_turn(self) -> None:
        await self.ask(self.main)
        self.main.turns.append(Turn("user", f"Format error {self.tag('u')}"))

    async def lose_reply_and_retry(self) -> None:
        await self.ask(self.main)
        self.received -= 1
        self.discarded.append(self.test.engine.log[-1])
        await self.step()

    async def disconnect_and_retry(self) -> None:
        self.policy.gate.opened.clear()
        abandoned = asyncio.create_task(self.ask(self.main))
        await until(lambda: self.policy.gate.waiting)
        abandoned.cancel()
        await until(lambda: not self.policy.gate.waiting)
        self.policy.gate.opened.set()
        await self.step()

    async def run_twins(self) -> None:
        """Two sub-agents whose first requests are identical, with or without ids of their own."""
        system, task = self.rng.choice([self.main.system, f"Explore {self.tag('s')}"]), self.tag("u")
        ids = [{"x-claude-code-agent-id": self.tag("a")} if named else {} for named in [self.rng.random() < 0.6] * 2]
        twins = [Thread(system, [Turn("user", task)], headers=headers) for headers in ids]

        async def run(twin: Thread) -> None:
            for _ in range(self.rng.randint(1, 3)):
                self.echo(twin, await self.ask(twin))

        self.policy.gate.opened.clear()
        running = asyncio.gather(*map(run, twins))
        await until(lambda: self.policy.gate.waiting == 2)
        self.policy.gate.opened.set()
        await running

    async def compact(self) -> None:
        request = Thread(self.main.system, [*self.main.turns, Turn("user", f"Summarise {self.tag('u')}")], tools=[])
        await self.ask(request)
        starts = [index for index, turn in enumerate(self.main.turns) if turn.role == "assistant"]
        kept = self.main.turns[starts[-1] :] if starts and self.rng.random() < 0.7 else []
        self.main.turns = [Turn("user", f"Summary {self.tag('u')}"), *kept]

    async def clear_output(self) -> None:
        for index, turn in enumerate(self.main.turns):
            if turn.role == "tool" and self.rng.random() < 0.5:
                self.main.turns[index] = replace(turn, text=f"Cleared {self.tag('o')}")

    async def edit_system(self) -> None:
        self.main.system = f"System {self.tag('s')}"

    async def add_tool(self) -> None:
        self.main.tools = [f"tool{len(self.main.tools)}", *self.main.tools]

    async def remind(self) -> None:
        self.main.turns.append(Turn(self.rng.choice(["system", "user"]), f"Reminder {self.tag('u')}"))

    async def insert_own_turn(self) -> None:
        self.main.turns += [Turn("assistant", f"Noted {self.tag('t')}"), Turn("user", f"Go on {self.tag('u')}")]

    async def swap_weights(self) -> None:
        self.test.engine.version += 1


BEHAVIOURS = [
    *(Harness.drop_turn, Harness.lose_reply_and_retry, Harness.disconnect_and_retry, Harness.run_twins),
    *(Harness.compact, Harness.clear_output, Harness.edit_system, Harness.add_tool, Harness.remind),
    *(Harness.insert_own_turn, Harness.swap_weights),
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("model", ["qwen", "smollm"])
@pytest.mark.parametrize("history", ["restore", "literal"])
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_delivered_tokens_are_trained_once_in_context(qwen, smollm, tmp_path, dialect, history, model, seed):
    chat_format = qwen if model == "qwen" else smollm
    rng, numbers = random.Random(f"{dialect}{history}{model}{seed}"), itertools.count()
    policy = Policy(chat_format, rng, lambda kind: f"@{kind}{next(numbers)}@")
    async with rig(chat_format, policy, store=tmp_path, history=history, max_reply_tokens=260) as test:
        harness = Harness(test, policy, dialect, history, rng)
        plan = [*BEHAVIOURS, *rng.choices(BEHAVIOURS, k=8), *[Harness.step] * 14]
        for behaviour in rng.sample(plan, len(plan)):
            await behaviour(harness)
        record = await test.finish()
    delivered = [entry for entry in test.engine.log if not any(entry is lost for lost in harness.discarded)]
    assert record.turns == harness.received == len(delivered) and len(record.undelivered) == len(harness.discarded)
    assert_exact(record.traces, test.engine, delivered)
    assert_exact(read_journal(tmp_path, "test").traces, test.engine, delivered)


def filler(rng: random.Random, chat_format, tokens: int) -> str:
    words = ["value", "index", "return", "self", "path", "error", "test", "result", "line", "file", "class", "data"]
    text = " ".join(rng.choices(words, k=tokens))
    assert len(chat_format.encode(text)) == tokens
    return text


async def combined_case(chat_format, dialect: str, history: str):
    """Forty turns with rewritten arguments, dropped reasoning, a summary, a sub-agent, a retry and split tokens."""
    rng, count = random.Random(0), itertools.count(1)

    def policy(request):
        thought, text, command = (filler(rng, chat_format, size) for size in (150, 25, 42))
        ids = chat_format.encode(qwen_reply(text, command, reasoning=thought))
        return [*(split_one_token(chat_format, ids, rng) if next(count) % 4 == 0 else ids), request.stop_token_ids[0]]

    def text(role: str, tokens: int) -> Turn:
        return Turn(role, filler(rng, chat_format, tokens))

    async def step(thread: Thread) -> None:
        reply = await ask(test.http, test.endpoint, dialect, thread)
        ((call_id, name, arguments),) = reply.calls
        rewritten = ((call_id, name, dict(reversed(arguments.items())) | {"quiet": False}),)
        thread.turns += [Turn("assistant", reply.text, "", rewritten), replace(text("tool", 360), call_id=call_id)]

    async with rig(chat_format, policy, history=history) as test:
        main = Thread(filler(rng, chat_format, 3000), [text("user", 500)])
        helper = Thread(filler(rng, chat_format, 600), [text("user", 100)])
        for turn in range(40):
            if turn == 20:
                await ask(test.http, test.endpoint, dialect, replace(main, turns=[*main.turns, text("user", 40)]))
                main.turns = [text("user", 750)]
            if turn == 36:
                await ask(test.http, test.endpoint, dialect, main)
                lost = test.engine.log[-1]
            await step(main)
            if 5 <= turn < 15:
                await step(helper)
        record = await test.finish()
    assert_exact(record.traces, test.engine, [entry for entry in test.engine.log if entry is not lost])
    rows, sampled = sum(len(t.token_ids) for t in record.traces), sum(t.mask.sum() for t in record.traces)
    print(f"{history}: tree {record.tree_tokens}, {len(record.traces)} rows of {rows} tokens, {sampled} trained")
    return record


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_the_combined_case_stays_small_under_restore(qwen, dialect):
    record = await combined_case(qwen, dialect, "restore")
    assert sum(trace.mask.sum() for trace in record.traces) >= 13_000
    assert record.tree_tokens <= 45_000 and sum(len(trace.token_ids) for trace in record.traces) <= 45_000
    assert [trace.label for trace in record.traces] == ["main", "subagent", "main"]


async def test_the_combined_case_forks_at_every_turn_under_literal(qwen):
    record = await combined_case(qwen, "chat", "literal")
    assert len(record.traces) == record.turns == 51
    assert record.tree_tokens < 55_000 < np.sum([len(trace.token_ids) for trace in record.traces])
