"""`/v1/messages`, through Anthropic's SDK and against its types."""

import typing
from typing import Literal

import anthropic
import httpx
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from anthropic.types.beta.message_create_params import MessageCreateParamsBase

from kvmem import Client
from kvmem_core.server.protocols.messages.request import MessageRequest
from kvmem_core.server.protocols.siblings import SETTINGS
from tests.server.running import serving
from tests.server.samples import DOUBLE, HELLO, at_least, events
from tests.tiny import conversation, text

PATH = "/v1/messages"
PROMPT = {"model": "claude", "system": "Be brief.", "messages": HELLO[1:]}
ASK = PROMPT | {"max_tokens": 6, "extra_body": {"temperature": 0}}
CALLING = {
    "tools": [{"name": "double", "input_schema": DOUBLE["parameters"]}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 100},
    "max_tokens": 200,
}
EVENT = pydantic.TypeAdapter(typing.get_args(RawMessageStreamEvent)[0])


def sdk(url, key="unused"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)


@pytest.fixture
def api(url):
    with sdk(url) as api:
        yield api


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_a_message_is_the_engines_reply(http, api, engine):
    reply = engine.chat(HELLO, max_tokens=6, temperature=0)
    api.messages.create(**ASK)
    body = http.post(PATH, json=PROMPT | {"max_tokens": 6, "temperature": 0}).json()
    message = Message.model_validate(body, strict=True)
    assert ([b.text for b in message.content], message.model) == ([reply.text], engine.model)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 6)
    assert prompt_tokens(message) == reply.usage.prompt_tokens
    assert message.usage.cache_read_input_tokens > 0
    assert api.messages.count_tokens(**PROMPT).input_tokens == reply.usage.prompt_tokens
    assert [model.id for model in api.models.list()] == [engine.model]
    assert ModelInfo.model_validate(http.get("/v1/models/claude").json()).id == engine.model


def test_a_stream_has_the_sdks_events(thinker):
    raw = events(httpx.post(thinker + PATH, json=PROMPT | CALLING | {"stream": True}, timeout=120))
    stream = [EVENT.validate_python(e, strict=True) for e in raw if e["type"] != "ping"]
    outline = [(e.type, getattr(e, "index", None)) for e in stream if "block_delta" not in e.type]
    blocks = [(f"content_block_{edge}", at) for at in range(3) for edge in ("start", "stop")]
    ending = [("message_delta", None), ("message_stop", None)]
    assert outline == [("message_start", None), *blocks, *ending]


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_a_call_and_its_result(thinker, stream):
    ask = ASK | CALLING | {"extra_headers": {"X-Session-ID": "caller"}}
    with sdk(thinker) as api, Client(thinker) as client:
        if stream:
            with api.messages.stream(**ask) as followed:
                first = followed.get_final_message()
        else:
            first = api.messages.create(**ask)
        thought, said, call = first.content
        assert (thought.thinking, said.text, call.input) == ("Easy.", "One moment.", {"n": 21})
        assert thought.signature and first.stop_reason == "tool_use"
        assert first.usage.output_tokens_details.thinking_tokens > 0

        function = {"name": "double", "arguments": call.input}
        reply = {"role": "assistant", "content": "One moment.", "reasoning_content": "Easy."}
        reply["tool_calls"] = [{"id": call.id, "type": "function", "function": function}]
        result = {"role": "tool", "tool_call_id": call.id, "content": "Error: odd"}
        plain = [*HELLO, reply, result, {"role": "user", "content": "So?"}]
        options = {"tools": [{"type": "function", "function": DOUBLE}], "reasoning": True}
        expected = client.chat(plain, agent="caller", max_tokens=1, **options).usage

        result = {"type": "tool_result", "tool_use_id": call.id, "content": "odd", "is_error": True}
        more = {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}}
        turns = [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result, more]},
        ]
        second = api.messages.create(**ask | {"messages": HELLO[1:] + turns, "max_tokens": 1})
        assert prompt_tokens(second) == expected.prompt_tokens
        assert second.kvmem["cache"]["match"] == "exact"


def test_thinking_is_off_unless_asked_for_and_a_stop_sequence_is_named(thinker):
    with sdk(thinker) as api:
        message = api.messages.create(**ASK | {"max_tokens": 20}, stop_sequences=["", " moment"])
    assert [block.type for block in message.content] == ["text"]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " moment")


def test_the_tool_runner_sends_its_whole_history(thinker):
    """It tries a thread first, and then sends only the new turn."""

    @anthropic.beta_tool
    def double(n: int) -> str:
        """Double it."""
        return str(2 * n)

    with sdk(thinker) as api:
        ask = ASK | CALLING | {"tools": [double], "max_iterations": 4}
        lengths = [prompt_tokens(reply) for reply in api.beta.messages.tool_runner(**ask)]
    assert len(lengths) == 4 and lengths == sorted(set(lengths))


def test_every_field_of_the_sdk_is_known():
    """One that carries part of the conversation must not be ignored as unknown."""
    known = {*MessageRequest.known_fields(), *SETTINGS}
    assert MessageCreateParamsBase.__annotations__.keys() <= known


def test_structured_output(api):
    class Verdict(pydantic.BaseModel):
        colour: Literal["red", "green"]

    message = api.messages.parse(**ASK | {"max_tokens": 200}, output_format=Verdict)
    assert isinstance(message.parsed_output, Verdict) and message.stop_reason == "end_turn"


def test_a_call_that_is_cut_short_is_no_tool_use(api):
    schema = at_least(400)["response_format"]["json_schema"]["schema"]
    tools = {"tools": [{"name": "count", "input_schema": schema}], "tool_choice": {"type": "any"}}
    message = api.messages.create(**ASK | tools | {"max_tokens": 90})
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    assert message.kvmem["invalid_tool_calls"]


def test_priming_and_a_changing_billing_line(api):
    def system(stamp):
        lines = (f"x-anthropic-billing-header: cch={stamp};", text(300, 5))
        return [{"type": "text", "text": line} for line in lines]

    primed = api.messages.create(**ASK | {"system": system(1), "max_tokens": 0})
    message = api.messages.create(**ASK | {"system": system(2)})
    assert primed.content == [] and message.usage.cache_read_input_tokens >= 300


def test_conversations_with_no_id_resume_after_a_restart(tiny, tmp_path):
    """More of them than an agent once had branches."""
    system = "You are the help desk of Acme's bicycle shop in Oslo."
    asks = [
        ASK | {"system": system, "messages": conversation("", text(200, n))[1:]} for n in range(6)
    ]
    with serving(tiny(), tmp_path) as url, sdk(url) as api:
        firsts = [api.messages.create(**ask) for ask in asks]
    with serving(tiny(), tmp_path) as url, sdk(url) as api, Client(url) as client:
        for ask, first in zip(asks, firsts, strict=True):
            turns = [{"role": "assistant", "content": first.content}, HELLO[1]]
            second = api.messages.create(**ask | {"messages": ask["messages"] + turns})
            assert second.usage.cache_read_input_tokens >= prompt_tokens(first)
        (agent,) = client.agents.list()
    assert agent.id.startswith("system/")


def test_keys_and_errors_have_anthropics_shape(tiny, tmp_path):
    with serving(tiny(), tmp_path, keys=["secret"]) as url:
        with sdk(url, "wrong") as api, pytest.raises(anthropic.AuthenticationError) as raised:
            api.messages.create(**ASK)
        assert ErrorResponse.model_validate(raised.value.body).error.type == "authentication_error"
        for key, headers in (("secret", {}), ("other", {"Authorization": "Bearer secret"})):
            with sdk(url, key) as api:
                assert api.beta.messages.create(**ASK, extra_headers=headers).content


def user(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "costum", "name": "f", "input_schema": {"a": 1}}]}, "costum"),
        (user({"type": "image"}), "image"),
        (user({"type": "document", "source": {"type": "base64"}}), "document"),
        (user({"type": "tool_result"}), r"messages\[0\].content\[0\].tool_use_id is required"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"system": text(9000)}, "prompt is too long"),
    ],
)
def test_what_is_refused_is_named(api, stream, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as raised:
        api.messages.create(**ASK | {"extra_body": fields}, stream=stream)
    assert ErrorResponse.model_validate(raised.value.body).error.type == "invalid_request_error"


@pytest.mark.parametrize("stream", [False, True])
def test_omitted_thinking_is_not_shown_and_still_returns(thinker, stream):
    ask = ASK | CALLING | {"thinking": {"type": "adaptive", "display": "omitted"}}
    with sdk(thinker) as api:
        if stream:
            with api.messages.stream(**ask) as followed:
                message = followed.get_final_message()
        else:
            message = api.messages.create(**ask)
    assert message.content[0].thinking == "" and "Easy" not in message.model_dump_json()
    reply = {"role": "assistant", "content": [block.model_dump() for block in message.content]}
    returned = MessageRequest.parse({"messages": [reply]}).arguments(None).messages
    assert returned[0]["reasoning_content"] == "Easy."
