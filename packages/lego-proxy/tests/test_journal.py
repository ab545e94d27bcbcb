"""The journal: whole entries or none, a format version, and a size that follows new tokens."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from proxy_kit import assert_exact, rig, user

from lego_proxy import JOURNAL_VERSION, JournalError, Proxy, read_journal
from lego_proxy.journal import Journal
from lego_proxy.record import read_transcript

pytestmark = pytest.mark.anyio


async def talk(test, messages: list, turns: int) -> list:
    for _ in range(turns):
        question = user(f"Question {len(messages) % 10}")
        messages += [question, await test.chat([*messages, question])]
    return messages


def restart(test, proxy: Proxy, address) -> None:
    test.proxy = proxy
    object.__setattr__(test.endpoint, "base_url", f"http://{address[0]}:{address[1]}/r/test")


async def test_a_journal_cut_at_any_byte_gives_the_turns_before_the_cut(smollm, tmp_path):
    async with rig(smollm, lambda request: "Answer.", store=tmp_path) as test:
        path = tmp_path / "test.journal"
        sizes, messages = [path.stat().st_size], []
        for _ in range(3):
            await talk(test, messages, 1)
            sizes.append(path.stat().st_size)
    whole = path.read_bytes()
    for size in range(sizes[0], len(whole) + 1):
        path.write_bytes(whole[:size])
        record = read_journal(tmp_path, "test")
        assert record.turns == sum(size >= end for end in sizes[1:]) and not record.finished
        assert_exact(record.traces, test.engine, test.engine.log[: record.turns])


async def test_a_rollout_goes_on_after_a_torn_write_and_finish_can_be_repeated(smollm, tmp_path):
    async with rig(smollm, lambda request: "Answer.", store=tmp_path, seed=3) as test:
        messages = await talk(test, [], 2)
        await test.chat([*messages, user("Torn.")])
        torn, path = test.engine.log.pop(), tmp_path / "test.journal"
        path.write_bytes(path.read_bytes()[:-20])
        proxy = Proxy(test.engine, smollm, tmp_path)
        async with proxy.listen() as address:
            restart(test, proxy, address)
            await talk(test, messages, 2)
            records = [await test.finish(), await test.finish(), read_journal(tmp_path, "test")]
    assert test.engine.log[2][0].seed == torn[0].seed
    for record in records:
        assert record.finished and len(record.traces) == 1
        assert_exact(record.traces, test.engine)


async def test_a_rollout_is_not_resumed_under_another_tokenizer(smollm, qwen, tmp_path):
    async with rig(smollm, lambda request: "Answer.", store=tmp_path) as test:
        messages = await talk(test, [], 1)
        proxy = Proxy(test.engine, qwen, tmp_path)
        async with proxy.listen() as address:
            restart(test, proxy, address)
            status, body = await test.post("chat/completions", {"messages": [*messages, user("More.")]})
            assert status == 403 and "another tokenizer" in body["error"]["message"]
            assert (await test.finish()).turns == 1


async def test_damage_and_other_versions_are_errors_not_shorter_records(smollm, tmp_path):
    async with rig(smollm, lambda request: "Answer.", store=tmp_path) as test:
        await talk(test, [], 2)
        await test.finish()
    path = tmp_path / "test.journal"
    whole = path.read_bytes()
    assert (
        whole.startswith(b"lego-proxy journal %d\n" % JOURNAL_VERSION) and test.endpoint.api_key.encode() not in whole
    )
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 0x40]) + whole[position + 1 :])
        with pytest.raises(JournalError):
            read_journal(tmp_path, "test")
    path.write_bytes(whole.replace(b"journal 1", b"journal 2", 1))
    with pytest.raises(JournalError, match="format version 2"):
        read_journal(tmp_path, "test")
    path.write_bytes(whole)
    (tmp_path / "test.routes").write_bytes(b"")
    with pytest.raises(JournalError, match="shorter"):
        read_journal(tmp_path, "test")


async def test_a_reply_that_cannot_be_journalled_is_not_sent_and_the_record_says_why(smollm, tmp_path):
    store = tmp_path / "store"
    async with rig(smollm, lambda request: "Answer.", store=store, routes=None) as test:
        await talk(test, [], 1)
        shutil.move(store, tmp_path / "away")
        assert (await test.post("chat/completions", {"messages": [user("Other.")]}))[0] == 500
        with pytest.raises(JournalError, match="Cannot write"):
            await test.finish()
        shutil.move(tmp_path / "away", store)
        record = await test.finish()
    assert "Cannot write" in record.engine_error and read_journal(store, "test").engine_error == record.engine_error
    assert_exact(record.traces, test.engine, test.engine.log[:1])


async def test_the_journal_grows_with_new_tokens_only(smollm, tmp_path):
    async with rig(smollm, lambda request: "Answer.", store=tmp_path, max_turns=300) as test:
        sizes, messages = [], []
        for _ in range(10):
            await talk(test, messages, 25)
            sizes.append(sum(file.stat().st_size for file in tmp_path.iterdir()))
    growth = np.diff(sizes)
    assert growth.max() < 1.05 * growth.min()


async def test_a_transcript_has_each_message_once_and_the_calls_in_the_order_of_the_traces(smollm, tmp_path):
    async with rig(smollm, lambda request: "Answer.", store=tmp_path) as test:
        messages = await talk(test, [], 1)
        await test.chat([user("Aside.")])
        await talk(test, messages, 1)
        record = await test.finish()
    transcript = read_transcript(tmp_path, "test")
    added = [(context.after, [m.text for m in context.messages]) for context in transcript.contexts.values()]
    assert added == [(None, ["Question 0"]), (None, ["Aside."]), (0, ["Question 2"])]
    assert transcript.trained == tuple(number for trace in record.traces for number in trace.calls) == (0, 2, 1)


async def test_a_version_1_journal_still_reads(smollm):
    folder = Path(__file__).with_name("data")
    record = read_journal(folder, "version-1")
    (trace,) = record.traces
    assert smollm.decode(trace.token_ids[trace.mask]) == "Second.<|im_end|>Third.<|im_end|>"
    assert (record.turns, record.undelivered, record.limit, trace.routes.shape[1:]) == (2, (0,), "turns", (2, 2))
    assert Journal(folder, "version-1").read_opened().settings.max_turns == 2
    transcript = read_transcript(folder, "version-1")
    assert (transcript.contexts, transcript.trained, transcript.undelivered) == ({}, trace.calls, {0})
