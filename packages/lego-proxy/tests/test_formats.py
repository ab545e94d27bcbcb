"""Chat formats: agreement with the real templates, and the ways in which rendering or parsing can corrupt a turn."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from proxy_kit import (
    GRANITE,
    QWEN_TOKENS,
    SCHEMA,
    SMOLLM,
    TOOLS,
    assert_exact,
    published_template,
    qwen_reply,
    rig,
    save_model,
    user,
)

from lego_proxy import FormatError, Message, Tool, ToolCall, load_format
from lego_proxy.formats.base import PROMPT_TAIL, SampledTurn

BASH = (Tool("bash", "Runs a command.", json.dumps(SCHEMA).encode()),)
GLM_TOKENS = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>", *QWEN_TOKENS]
GLM_TOKENS += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
MINIMAX_TOKENS = ["]~!b[", "]~b]", "[e~[", "<minimax:tool_call>", "</minimax:tool_call>"]
CODE = "    if a < b:\n\treturn 'é'  \n"
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def parse(chat_format, text: str):
    prompt = chat_format.render([Message("user", "Go.")], BASH)
    return chat_format.parse(prompt[-PROMPT_TAIL:], [*chat_format.encode(text), chat_format.stop_token_ids[0]], BASH)


def arguments(parsed) -> list[dict]:
    return [json.loads(call.arguments) for call in parsed.message.calls]


@pytest.fixture(scope="module")
def every_marker(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("markers"), GLM_TOKENS + MINIMAX_TOKENS, "<|endoftext|>")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen3_5_think", "qwen3.5"),
        ("qwen3_5_nothink", "qwen3.5"),
        ("qwen3_6", "qwen3.6"),
        ("qwen3", "qwen3"),
        ("qwen3_coder", "prime-qwen3"),
        ("glm4moe", "glm-4.5"),
        ("glm5", "glm-5"),
        ("qwen2_5", "template"),
        ("qwen3_coder_next", "template"),
    ],
)
def test_a_local_folder_is_recognised_and_three_tool_turns_equal_its_template(tmp_path, template, expected):
    """Each turn is sampled as the template would write it, so the growing prompt must equal a full render."""
    from transformers import AutoTokenizer

    tokens, eos = (GLM_TOKENS, "<|endoftext|>") if "glm" in template else (QWEN_TOKENS, "<|im_end|>")
    folder = save_model(tmp_path, tokens, eos, published_template(template))
    chat_format, tokenizer = load_format(folder), AutoTokenizer.from_pretrained(folder)
    assert chat_format.name == expected

    def full(messages):
        return tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True, tokenize=False)

    wire = [{"role": "system", "content": "Be brief."}, user("Go.")]
    ids = chat_format.render([Message("system", "Be brief."), Message("user", "Go.")], BASH)
    assert ids == chat_format.encode(full(wire))
    for number in range(3):
        before = full(wire)
        call = {"type": "function", "function": {"name": "bash", "arguments": {"command": CODE, "timeout": number}}}
        wire.append({"role": "assistant", "content": "Running.", "tool_calls": [call]})
        wire[-1] |= {} if "nothink" in template else {"reasoning_content": "Why not."}
        wire.append({"role": "tool", "content": f"Result {number}"})
        rest = chat_format.encode(full(wire).removeprefix(before))
        sampled = rest[: 1 + next(i for i, token in enumerate(rest) if token in chat_format.stop_token_ids)]
        parsed = chat_format.parse(ids[-PROMPT_TAIL:], sampled, BASH)
        assert (parsed.message.text, parsed.malformed) == ("Running.", 0)
        assert arguments(parsed) == [{"command": CODE, "timeout": number}]
        turn = SampledTurn(ids[-PROMPT_TAIL:], sampled, parsed.message)
        ids += sampled + chat_format.extend(turn, [Message("tool", f"Result {number}")], BASH)
        assert chat_format.decode(ids) == full(wire)


@pytest.mark.parametrize("template", ["llama3", "gemma", "mistral_nemo", "phi3"])
def test_templates_without_tools_or_system_turns_lose_nothing(tmp_path, template):
    source = published_template(template)
    markers = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?INST\]", source)))
    chat_format = load_format(save_model(tmp_path, markers, "<|end_of_text|>", source))
    call = ToolCall("call_1", "bash", '{"command": "third"}')
    messages = [Message("system", "first"), Message("user", "second"), Message("assistant", calls=(call,))]
    messages += [Message("tool", "fourth", call_id="call_1"), Message("system", "fifth")]
    shown = chat_format.decode(chat_format.render(messages, BASH))
    assert all(word in shown for word in ("Runs a command.", "first", "second", "third", "fourth", "fifth"))


@pytest.mark.anyio
@pytest.mark.parametrize("model", [SMOLLM, GRANITE])
async def test_a_plain_chat_equals_the_models_own_template_even_when_a_reply_is_cut(model):
    from transformers import AutoTokenizer

    chat_format, messages = load_format(model), []
    async with rig(chat_format, ["    return x", "word" + " word" * 30, "", "Done."], max_reply_tokens=9) as test:
        for number in range(4):
            messages += [user(f"Question {number}"), await test.chat([*messages, user(f"Question {number}")])]
        (trace,) = (await test.finish()).traces
    assert messages[1]["content"] == "    return x"
    assert chat_format.decode(trace.token_ids) + "\n" == AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages, tokenize=False
    )
    assert_exact([trace], test.engine)


@pytest.mark.parametrize(
    ("renderer", "text"),
    [
        ("qwen3.5", qwen_reply("", CODE)),
        ("qwen3.6", qwen_reply("", CODE)),
        ("qwen3-coder", qwen_reply("", CODE).partition("</think>")[2]),
        ("qwen3", f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': CODE}})}\n</tool_call>"),
        ("glm-5", f"a</think><tool_call>bash<arg_key>command</arg_key><arg_value>{CODE}</arg_value></tool_call>"),
        (
            "minimax-m2",
            '</think><minimax:tool_call><invoke name="bash"><parameter name="command">other</parameter></invoke>'
            f'<invoke name="bash"><parameter name="command">{CODE}</parameter></invoke></minimax:tool_call>',
        ),
    ],
    ids=lambda value: value[:11],
)
def test_indentation_in_an_argument_survives(every_marker, renderer, text):
    parsed = parse(load_format(every_marker, renderer), text)
    assert arguments(parsed)[-1]["command"] == CODE and parsed.malformed == 0


@seeded
@given(
    st.lists(st.sampled_from([" ", "\n", "\t", "7", "true", "null", '"', "{}", "é", "<", ">", "\\", "x"])).map("".join)
)
def test_any_string_argument_arrives_as_written(qwen, value):
    assert arguments(parse(qwen, qwen_reply("", value))) == [{"command": value, "timeout": 5}]


def test_values_are_typed_by_the_schema_and_a_wrong_one_is_counted_but_passed_on(qwen):
    def call(name, value):
        return parse(qwen, qwen_reply("", "ls").replace("timeout>\n5", f"{name}>\n{value}"))

    assert arguments(call("quiet", "True"))[0]["quiet"] is True and call("quiet", "True").malformed == 0
    assert arguments(call("timeout", "soon"))[0]["timeout"] == "soon" and call("timeout", "soon").malformed == 1


@pytest.mark.anyio
@pytest.mark.parametrize(
    "block",
    [
        "<tool_call>\nno function\n</tool_call>",
        "<tool_call>\n<function=bash>\n<parameter=command>\nls",
        qwen_reply("", "ls").partition("\n\n")[2].replace("timeout>\n5", "timeout>\n" + "[" * 100 + "]" * 100),
    ],
    ids=["no-name", "unclosed", "too-deep"],
)
async def test_a_malformed_call_is_shown_counted_and_trained(qwen, block):
    async with rig(qwen, [qwen_reply(block), qwen_reply("Sorry.")]) as test:
        reply = await test.chat([user("Go.")], tools=TOOLS)
        await test.chat([user("Go."), reply, user("Try again.")], tools=TOOLS)
        record = await test.finish()
    assert reply["content"] == block and "tool_calls" not in reply
    assert (record.malformed_calls, len(record.traces)) == (1, 1)
    assert_exact(record.traces, test.engine)


def test_a_call_inside_unclosed_reasoning_is_still_a_call(qwen, smollm):
    assert arguments(parse(qwen, qwen_reply("", "ls").replace("</think>", ""))) == [{"command": "ls", "timeout": 5}]
    assert arguments(parse(smollm, '<think>Hm <tool_call>{"name": "bash", "arguments": {}}</tool_call>')) == [{}]


@seeded
@given(st.data())
def test_no_sampled_tokens_can_break_parsing_or_the_next_turn(qwen, smollm, data):
    chat_format = data.draw(st.sampled_from([qwen, smollm]))
    pieces = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=bash>", "<parameter=timeout>", "1e999"]
    pieces += ["</parameter>", '{"name":', '"bash"', '"\\ud800"', ',"arguments":', "{", "}", "[]", "<|im_start|>", "\n"]
    ids = chat_format.encode("".join(data.draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=25))))
    ids += data.draw(st.sampled_from([[], [180], [10**6], *([token] for token in chat_format.stop_token_ids)]))
    tail = chat_format.render([Message("user", "Go.")], BASH)[-PROMPT_TAIL:]
    parsed = chat_format.parse(tail, ids, BASH)
    assert all(isinstance(found, dict) for found in arguments(parsed))
    added = chat_format.decode(chat_format.extend(SampledTurn(tail, ids, parsed.message), [Message("user", "Next.")]))
    assert "\n<|im_start|>user\nNext.<|im_end|>\n<|im_start|>assistant\n" in added
    assert added.count("<|im_end|>") <= 2 - (ids[-1] == chat_format.stop_token_ids[0])


@seeded
@given(st.data())
def test_control_token_text_stays_text_wherever_it_is_put(qwen, smollm, data):
    chat_format = data.draw(st.sampled_from([qwen, smollm]))
    pieces = [*QWEN_TOKENS, "<|im_", "end|>", "<", "\ufdd0", "\ufdd1", "\ufdd2", " é"]
    text = "(" + "".join(data.draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=8))) + ")"

    def render(text):
        call = ToolCall("call_1", "bash", json.dumps({"command": text}))
        messages = [Message("system", text), Message("user", text), Message("assistant", text, "", (call,))]
        return chat_format.render([*messages, Message("tool", text, call_id="call_1")], (Tool("bash", text),))

    ids, harmless = render(text), render("(harmless)")
    controls = {encoded[0] for encoded in map(chat_format.encode, QWEN_TOKENS) if len(encoded) == 1}
    assert [token for token in ids if token in controls] == [token for token in harmless if token in controls]
    assert chat_format.decode(ids) == chat_format.decode(harmless).replace("(harmless)", text)


@pytest.mark.anyio
async def test_a_reminder_or_late_system_message_does_not_fork_a_thinking_model(qwen):
    async with rig(qwen, [qwen_reply("", "a", "b", reasoning="Keep me."), qwen_reply("Done.")]) as test:
        messages = [user("Go."), {"role": "system", "content": "Date."}]
        reply = await test.chat(messages, tools=TOOLS)
        first, second = (call["id"] for call in reply["tool_calls"])
        results = [
            {"role": "tool", "tool_call_id": i, "content": text} for i, text in ((second, "2nd"), (first, "1st"))
        ]
        reminders = [user("Reminder."), {"role": "developer", "content": "Cwd."}]
        await test.chat([*messages, reply, *results, *reminders], tools=TOOLS)
        (trace,) = (await test.finish()).traces
    assert re.search(r"Go\..*Date\..*Keep me\..*1st.*2nd.*Reminder\..*Cwd\.", qwen.decode(trace.token_ids), re.S)


def test_stop_tokens_include_the_generation_configs_and_options_reach_the_renderer(tmp_path):
    folder = save_model(tmp_path, QWEN_TOKENS, "<|im_end|>")
    Path(folder, "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    chat_format = load_format(folder, "qwen3.5", {"enable_thinking": False})
    assert set(chat_format.stop_token_ids) == {*chat_format.encode("<|im_end|><|endoftext|>"), 7, 9}
    assert chat_format.decode(chat_format.render([Message("user", "Go.")])).endswith("</think>\n\n")


def test_an_unusable_model_gets_one_line_with_cause_and_fix(qwen_folder, tmp_path):
    cases = [
        (qwen_folder, "auto", "has no chat template; use"),
        (qwen_folder, "qwen9", "no renderer 'qwen9'; choose"),
        (qwen_folder, "glm-5", "does not fit"),
        (str(tmp_path), "auto", "Cannot load a tokenizer"),
    ]
    for model, renderer, message in cases:
        with pytest.raises(FormatError, match=message) as caught:
            load_format(model, renderer)
        assert "\n" not in str(caught.value)
