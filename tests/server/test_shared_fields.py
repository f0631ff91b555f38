"""What the three protocols do alike: end users, other APIs' fields, pictures and limits."""

import json
import re

import httpx
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from kvmem import Engine, InvalidRequestError
from kvmem_core.server.protocols.completions.request import Completion
from kvmem_core.server.protocols.messages.request import MessageRequest
from kvmem_core.server.protocols.responses.request import ResponseRequest
from kvmem_core.server.protocols.siblings import SETTINGS
from tests.server.running import in_thread
from tests.server.samples import COMPLETIONS, PNG
from tests.tiny import text

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
REQUESTS = {COMPLETIONS: Completion, RESPONSES: ResponseRequest, MESSAGES: MessageRequest}
QUESTION = [{"role": "user", "content": "Go."}]
URL = f"data:image/png;base64,{PNG}"
PICTURES = {
    COMPLETIONS: {"type": "image_url", "image_url": {"url": URL}},
    RESPONSES: {"type": "input_image", "image_url": URL},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": PNG}},
}
every_protocol = pytest.mark.parametrize("path", REQUESTS)


def body(path, conversation=QUESTION, **fields):
    return {"input" if path == RESPONSES else "messages": conversation} | fields


def translated(path, conversation=QUESTION, **fields):
    asked = REQUESTS[path].parse(body(path, conversation, **fields))
    return asked.arguments(None, {}) if path == RESPONSES else asked.arguments(None)


@every_protocol
def test_callers_that_differ_in_any_field_are_different_agents(http, engine, path):
    callers = [
        {},
        {"user": "a"},
        {"safety_identifier": "a"},
        {"user": "a", "safety_identifier": "b"},
        {"user": "b", "safety_identifier": "a"},
        {"user": "a" * 600},
        {"cache_salt": "a"},
    ]
    answers = [http.post(path, json=body(path, max_tokens=1, **caller)) for caller in callers]
    agents = [answer.json()["kvmem"]["cache"]["agent"] for answer in answers]
    assert len(set(agents)) == len(callers)
    assert agents[0] == engine.chat(QUESTION, max_tokens=1).cache.agent


@pytest.mark.parametrize(
    "spell",
    [
        lambda device, session: f"user_{device}_account__session_{session}",
        lambda device, session: json.dumps(
            {"device_id": device, "account_uuid": "", "session_id": session}
        ),
    ],
)
def test_claude_code_is_one_user_in_all_its_sessions(spell):
    def user(user_id):
        return translated(MESSAGES, metadata={"user_id": user_id}).options["user"]

    assert user(spell("a", "1")) == user(spell("a", "2")) != user(spell("b", "1"))
    assert user("ann") == "ann"


@every_protocol
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"max_tokens": 9, "max_output_tokens": 2}, {"max_tokens": 2}),
        ({"max_completion_tokens": 2, "n_predict": -1}, {"max_tokens": 2}),
        ({"options": {"num_predict": 2, "seed": 4}}, {"max_tokens": 2, "seed": 4}),
        ({"stop": "a", "stop_sequences": ["b", ""]}, {"stop": ["a", "b"]}),
        ({"thinking_budget": 5}, {"reasoning_budget": 5}),
        ({"thinking_token_budget": 0}, {"reasoning_budget": 0}),
        ({"thinking": {"type": "disabled"}}, {"reasoning": False}),
        ({"reasoning": {"effort": "high"}}, {"reasoning_effort": "high"}),
        ({"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        ({"volatile": False}, {"volatile": False}),
        ({"volatile": "Mood: .*"}, {"volatile": "Mood: .*"}),
        ({"n": 1, "echo": False, "response_format": {"type": "text"}, "min_tokens": 0}, {}),
    ],
)
def test_another_apis_field_is_obeyed(path, fields, options):
    assert options.items() <= translated(path, **fields).options.items()


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (COMPLETIONS, {"format": "json"}, "use a JSON schema in response_format"),
        (COMPLETIONS, {"system": "Be brief."}, "use a system message"),
        (COMPLETIONS, {"previous_response_id": "resp_1"}, "use messages"),
        (COMPLETIONS, {"add_generation_prompt": False}, "last message is the assistant's"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "in text.format"),
        (RESPONSES, {"n": 2}, "n is not supported"),
        (MESSAGES, {"instructions": "Be brief."}, "use system"),
        (MESSAGES, {"options": {"min_tokens": 5}}, "min_tokens is not supported"),
    ],
)
def test_another_apis_field_is_refused_with_what_to_use(path, fields, words):
    with pytest.raises(InvalidRequestError, match=words):
        translated(path, **fields)


@every_protocol
def test_no_field_of_any_sdk_that_shapes_a_reply_is_dropped(path):
    sdks = (CompletionCreateParamsBase, ResponseCreateParamsBase, MessageCreateParamsBase)
    names = {name for sdk in sdks for name in sdk.__annotations__}
    ignored = {name for request in REQUESTS.values() for name in request.IGNORED}
    handled = {*REQUESTS[path].known_fields(), *SETTINGS, *ignored}
    assert names - handled <= {"include", "user_profile_id"}


@every_protocol
def test_a_picture_is_refused_in_the_question_and_a_note_before_it(http, engine, path):
    texts = [{"type": "text", "text": text} for text in ("Look:", "Nice?")]
    asked = [{"role": "user", "content": [texts[0], PICTURES[path], texts[1]]}]
    refusal = http.post(path, json=body(path, asked))
    assert refusal.status_code == 400 and PICTURES[path]["type"] in refusal.text

    answer = http.post(path, json=body(path, asked + QUESTION, max_tokens=1)).json()
    assert answer["kvmem"]["left_out_attachments"] == 1
    prompt = engine.render(translated(path, asked + QUESTION).messages)
    assert re.search(r"Look:\n\[A picture was left out.*\]\nNice\?", prompt)


def test_a_picture_from_a_tool_is_a_note_wherever_the_client_puts_it(engine):
    call = {"id": "c1", "type": "function", "function": {"name": "open", "arguments": "{}"}}
    opened = [*QUESTION, {"role": "assistant", "tool_calls": [call]}]
    picture = {"role": "user", "content": [PICTURES[COMPLETIONS]]}
    result = {"role": "tool", "tool_call_id": "c1", "content": "See below."}
    for ending in ([result | {"content": picture["content"]}], [result, picture]):
        assert engine.render(opened + ending).count("A picture was left out") == 1


def test_documents_and_search_results_are_read_as_text(engine):
    text = [{"type": "text", "text": "Rain."}]
    blocks = [
        {"type": "document", "title": "Oslo", "source": {"type": "content", "content": text}},
        {"type": "search_result", "title": "Bergen", "source": "b.html", "content": text},
    ]
    messages = translated(MESSAGES, [{"role": "user", "content": blocks}]).messages
    assert "Oslo\nRain.\nBergen\nb.html\nRain." in engine.render(messages)


@pytest.fixture(scope="module")
def cramped(tiny):
    """A server whose memory budget holds fewer tokens than its model's context."""
    engine = Engine(tiny(), disk_budget=0, memory_budget="1MiB")
    with engine, in_thread(engine) as url, httpx.Client(base_url=url, timeout=120) as http:
        assert engine.capacity < 7000 < engine.context_length
        yield engine, http


@every_protocol
def test_a_prompt_beyond_the_memory_budget_is_too_long(cramped, path):
    engine, http = cramped
    conversation = [{"role": "user", "content": text(7000)}]
    refusal = http.post(path, json=body(path, conversation))
    assert refusal.status_code == 400 and "context_length_exceeded" in refusal.text
    error = refusal.json()["error"]
    counts = f"{engine.count_tokens(conversation)} tokens > {engine.capacity - 1} maximum"
    assert f"prompt is too long: {counts}" in error["message"]
    assert error.get("param") == {COMPLETIONS: "messages", RESPONSES: "input"}.get(path)


@pytest.mark.parametrize(
    ("max_tokens", "reason"), [(3, "max_tokens"), (4, "model_context_window_exceeded")]
)
def test_a_reply_that_fills_the_context_says_so(cramped, max_tokens, reason):
    engine, http = cramped
    spare = engine.capacity - engine.count_tokens(QUESTION) - 3
    conversation = [{"role": "user", "content": "Go." + text(spare)}]
    ask = body(MESSAGES, conversation, max_tokens=max_tokens, logit_bias={"70": 100})
    message = http.post(MESSAGES, json=ask).json()
    assert (message["usage"]["output_tokens"], message["stop_reason"]) == (3, reason)
