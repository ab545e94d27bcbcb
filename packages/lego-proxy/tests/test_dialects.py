"""Forms that the SDKs' request types allow and no harness of ours sends."""

import json

import pytest
from proxy_kit import SCHEMA, user

from lego_proxy import Message
from lego_proxy.dialects.anthropic import AnthropicMessages
from lego_proxy.dialects.chat import ChatCompletions
from lego_proxy.dialects.responses import Responses
from lego_proxy.errors import RequestError

TEXT = [{"type": "text", "text": "the log"}]


def parse(dialect, **request):
    return dialect().parse(json.dumps({"messages": [user("Go.")]} | request).encode())


@pytest.mark.parametrize(
    ("block", "text"),
    [
        ({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "the log"}}, "the log"),
        ({"type": "document", "source": {"type": "content", "content": TEXT}}, "the log"),
        ({"type": "search_result", "source": "a.log", "title": "A", "content": TEXT}, "the log"),
        ({"type": "document", "source": {"type": "base64", "data": "AA=="}}, "[document omitted"),
        ({"type": "web_fetch_tool_result", "content": {"type": "web_fetch_result"}}, "[web_fetch_tool_result omitted"),
    ],
)
def test_an_anthropic_block_that_holds_text_reaches_the_model(block, text):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    conversation = parse(AnthropicMessages, messages=[user([block]), user([result])])
    assert [message.text.partition(":")[0] for message in conversation.messages] == [text, text]
    assert conversation.attachments == ((0, 1) if "omitted" in text else ())


def test_anthropics_hosted_tools_are_left_out():
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {"name": "bash", "input_schema": SCHEMA}]
    assert [tool.name for tool in parse(AnthropicMessages, tools=tools).tools] == ["bash"]


@pytest.mark.parametrize(
    ("dialect", "request_", "message"),
    [
        (AnthropicMessages, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "input_schema.*bash_20250124"),
        (ChatCompletions, {"functions": [{"name": "bash"}]}, "Offer each tool in `tools`"),
        (ChatCompletions, {"tools": [{"type": "custom", "custom": {"name": "patch"}}]}, 'the type "function"'),
        (Responses, {"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference'; leave it out"),
    ],
)
def test_what_the_model_could_not_use_is_refused_with_the_fix(dialect, request_, message):
    with pytest.raises(RequestError, match=message):
        parse(dialect, **request_)


def test_responses_takes_tools_among_its_input_and_an_output_with_no_call_id():
    added = {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "late"}]}
    output = {"type": "function_call_output", "call_id": None, "output": "ok"}
    conversation = parse(Responses, input=[added, user("Go."), output], tools=[{"type": "function", "name": "first"}])
    assert [tool.name for tool in conversation.tools] == ["first", "late"]
    assert conversation.messages == [Message("user", "Go."), Message("tool", "ok")]
