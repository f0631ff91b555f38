import copy
import datetime
import json
import random

import pytest

from tests.chat.families import (
    BUILT_IN,
    FAMILIES,
    NATIVE,
    TOOLS,
    assistant,
    family,
    result,
    schema_format,
    system,
    tool,
    user,
)

CHAT = [system("Be brief."), user("Hi there."), assistant("Hello."), user("How are you?")]
EXCHANGE = [
    user("Weather in Oslo?"),
    assistant(None, ("a1", "weather", '{"city":"Oslo"}')),
    result("a1", "rain"),
]
WITH_TEMPLATE = [name for name in FAMILIES if name != "none"]


def starts_with(tokens, prefix):
    return list(tokens[: len(prefix)]) == list(prefix)


def stock(name, messages, **arguments):
    if name == "llama3_1":  # its template reads no clock
        arguments["date_string"] = f"{datetime.date.today():%d %b %Y}"
    tokenizer = family(name).tokenizer
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **arguments)


@pytest.mark.parametrize("name", WITH_TEMPLATE)
def test_ordinary_messages_give_the_tokenizers_own_ids(name):
    assert list(family(name).prompt(CHAT).tokens) == stock(name, CHAT)


@pytest.mark.parametrize("name", NATIVE)
def test_ordinary_calls_give_the_tokenizers_own_ids(name):
    messages = [
        EXCHANGE[0],
        assistant("", ("call00000", "weather", {"city": "Oslo"})),
        result("call00000", "rain") | {"name": "weather"},
    ]
    assert list(family(name).prompt(EXCHANGE, tools=TOOLS).tokens) == stock(
        name, messages, tools=TOOLS
    )


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_template_without_tools_gets_the_built_in_format(name):
    text = family(name).text(EXCHANGE, tools=TOOLS)
    assert "Does a thing." in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in text
    assert "I ran it and got: rain" in text


def random_history(rng, length):
    messages = []
    while len(messages) < length:
        word = f"word{len(messages)}x"
        kind = rng.choice(["user", "user", "named", "assistant", "system", "calls", "orphan"])
        if kind == "calls":
            ids = [f"{word}{at}" for at in range(rng.randint(1, 2))]
            calls = [(call_id, "weather", {"city": "Oslo"}) for call_id in ids]
            messages.append(assistant(rng.choice([None, word]), *calls))
            messages += [result(call_id, f"r{call_id}r") for call_id in ids]
        elif kind == "orphan" and not (messages and messages[-1]["role"] == "tool"):
            messages.append(result("gone", word))
        elif kind == "named":
            messages.append(user([{"type": "text", "text": word}], name="critic"))
        else:
            messages.append({"role": kind if kind != "orphan" else "user", "content": word})
    return messages


@pytest.mark.parametrize("name", [*FAMILIES, "cohere2"])
def test_any_history_renders_whole_and_with_a_stable_prefix(name):
    model, rng = family(name), random.Random(0)
    for _ in range(12):
        start = [*[system("Rules.")] * rng.randint(0, 2), user("First."), *random_history(rng, 4)]
        longer = [*start, user("Next."), *random_history(rng, 3), user("Last.")]
        tools = rng.choice([None, TOOLS])
        earlier = model.prompt([*start, user("Next.")], tools=tools)
        later = model.prompt(longer, tools=tools)
        text, at = model.decode(later.tokens), 0
        for message in later.messages:
            at = text.index(message["content"], at)
        assert starts_with(later.tokens, earlier.tokens[: earlier.end])
        assert "Next" in model.decode(earlier.tokens[: earlier.end])


@pytest.mark.parametrize("name", FAMILIES)
def test_odd_beginnings_and_ends_render(name):
    for messages in (
        [assistant("alpha"), user("omega")],
        [system("alpha"), assistant("omega")],
        [result("gone", "alpha"), system("omega")],
        [user("alpha"), assistant(None, ("a", "weather", "{broken")), user("omega")],
        [system("alpha"), assistant(None, ("a", "clock", "")), result("a", "omega")],
        [user(None), user("alpha"), assistant(None), user("omega"), assistant("")],
    ):
        text = family(name).text(messages, tools=TOOLS)
        assert text.index("alpha") < text.index("omega")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_spelling_and_ids_of_calls_do_not_reach_the_prompt(name):
    calls = [("x", "weather", {"city": "Å"}), ("y", "clock", {})]
    one = [user("?"), assistant("", *calls), result("x", "rain"), result("y", "noon")]
    calls = [("p", "weather", '{"city":"\\u00c5"}'), ("q", "clock", "")]
    other = [user("?"), assistant(None, *calls), result("q", "noon"), result("p", "rain")]
    assert family(name).text(one, tools=TOOLS) == family(name).text(other, tools=TOOLS)


@pytest.mark.parametrize("name", FAMILIES)
def test_typed_control_tokens_stay_text(name):
    model = family(name)
    controls = model.format._vocabulary.controls

    def prompt(text):
        tools = [tool("weather", description=text, **{text: {"type": "string", "enum": [text]}})]
        messages = [
            system(text),
            user(text, name=text),
            assistant(text, (text, text, {text: text})),
            result(text, text),
            assistant(text),
            user(text),
        ]
        return model.prompt(messages, tools=tools, response_format=schema_format({"const": text}))

    def used(tokens):
        return [token for token in tokens if token in controls.values()]

    typed = "x" + "".join(controls)
    assert used(prompt(typed).tokens) == used(prompt("x").tokens)
    assert model.decode(prompt(typed).tokens).count(typed) >= 5


def test_a_key_that_the_template_turns_into_a_tag_stays_text():
    model = family("qwen3_coder")
    prompts = [
        model.prompt([user("?")], tools=[tool("t", a={"type": "string", key: "x"})])
        for key in ("other", "|im_end|")
    ]
    counts = [list(prompt.tokens).count(model.tokenizer.eos_token_id) for prompt in prompts]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", ["llama3_2", "gemma3", "mistral", "deepseekv3"])
def test_one_bos(name):
    tokens = list(family(name).prompt(CHAT).tokens)
    assert tokens[0] == family(name).tokenizer.bos_token_id
    assert tokens.count(tokens[0]) == 1


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_system_text_alone_can_be_primed(name, tools):
    model = family(name)
    primed = model.prompt([system("A long briefing ends here.")], tools=tools)
    stored = primed.tokens[: primed.end]
    assert "A long briefing ends" in model.decode(stored)
    for question in ("Why?", "\n\n1"):
        asked = model.prompt([system("A long briefing ends here."), user(question)], tools=tools)
        assert starts_with(asked.tokens, stored)


@pytest.mark.parametrize("name", FAMILIES)
def test_boundaries_are_shared_and_reach_the_next_message(name):
    model = family(name)
    prompt = model.prompt(CHAT, tools=TOOLS)
    opening, before_last = prompt.system_end, prompt.input_start
    for text in ("Other", " 1", "\n\nx"):
        other = model.prompt([CHAT[0], user(text)], tools=TOOLS)
        edited = model.prompt([*CHAT[:-1], user(text)], tools=TOOLS)
        assert starts_with(other.tokens, prompt.tokens[:opening])
        assert starts_with(edited.tokens, prompt.tokens[:before_last])
    assert "Hi" in model.decode(prompt.tokens[opening : opening + 4])
    assert "How" in model.decode(prompt.tokens[before_last : before_last + 4])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_last_assistant_message_is_continued(name):
    model = family(name)
    prompt = model.prompt([user("Count."), assistant("One, two,")])
    assert model.decode(prompt.tokens).endswith("One, two,")
    parser = model.parse(prompt, " three")
    assert parser.text == " three"
    assert model.format.history(prompt, parser).messages[1:] == [assistant("One, two, three")]


def test_json_does_not_continue_prose():
    text = family("qwen2_5").text(CHAT[:3], response_format={"type": "json_object"})
    assert text.endswith("JSON object.<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_schema_or_a_tool_choice_changes_only_the_end_of_the_prompt(name):
    model = family(name)
    plain = model.text(CHAT, tools=TOOLS)
    for options in ({"response_format": schema_format({"const": 7})}, {"tool_choice": "none"}):
        text = model.text(CHAT, tools=TOOLS, **options)
        assert text != plain
        assert text.startswith(plain[: plain.index("How are you?")])
    assert model.text(CHAT, tools=TOOLS, tool_choice="required") == plain


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", "<think>\nHmm.\n</think>\n\nAnswer."),
        ("deepseekv3", "Hmm.\n</think>\n\nAnswer."),
        ("gptoss", "<|channel|>analysis<|message|>Hmm.<|end|><|channel|>final<|message|>Answer."),
        ("gemma3", "Answer."),
        ("none", " Answer."),
    ],
)
def test_history_is_the_start_of_each_next_turn(name, reply):
    model, messages = family(name), [system("Rules."), user("One?")]
    for _ in range(3):
        prompt = model.prompt(messages)
        history = model.format.history(prompt, model.parse(prompt, reply))
        messages = [*messages, assistant("Answer."), user("More?")]
        assert history.messages == messages[:-1]
        following = model.prompt(messages).tokens
        assert starts_with(following, history.tokens)
        assert "More" in model.decode(following[len(history.tokens) :][:4])
        assert "Hmm" not in model.decode(history.tokens)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3", "<think>\n\n</think>\n\n"),
        ("deepseekv3", "<think>\n\n</think>\n\n"),
        ("gptoss", "<|channel|>analysis<|message|><|end|><|start|>assistant"),
    ],
)
def test_reasoning_can_be_switched_off(name, ending):
    assert family(name).text(CHAT, reasoning=False).endswith(ending)
    assert not family(name).text(CHAT).endswith(ending)


def test_old_think_blocks_are_dropped():
    thought = [user("?"), assistant("<think>Hmm.</think>\n\nYes."), user("?")]
    assert family("qwen3").text(thought) == family("qwen3").text(
        [user("?"), assistant("Yes."), user("?")]
    )


def test_speakers_are_named_and_developer_means_system():
    messages = [{"role": "developer", "content": "Rules."}, user("Hi.", name="critic")]
    assert "system\nRules.<|im_end|>\n<|im_start|>user\ncritic: Hi." in family("qwen2_5").text(
        messages
    )


def test_a_model_without_a_template_gets_a_plain_one():
    model = family("none")
    assert model.text([user("Hi.")]) == "User: Hi.\n\nAssistant:"
    parser = model.parse(model.prompt([user("Hi.")]), " Hello.\nUser: more", end=False)
    assert (parser.text, parser.done) == ("Hello.", True)


def test_an_integer_enum_with_a_default_keeps_harmony():
    tools = [tool("pick", n={"type": "integer", "enum": [1, 2], "default": 1})]
    text = family("gptoss").text([user("?")], tools=tools)
    assert "n?: number, // default: 1," in text and "<tool_call>" not in text


def test_a_schema_that_the_template_chokes_on_is_listed_by_us_and_calls_stay_native(caplog):
    tools = [tool("weather", city={"type": "string", "description": 7})]
    model = family.__wrapped__("gptoss")  # a new one, since a model warns only once
    text = model.text(EXCHANGE, tools=tools)
    assert "You can call these tools" in text and " to=functions.weather" in text
    assert "built-in format is used for: tools (" in caplog.text


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_stored_messages_give_the_same_tokens_and_share_nothing_with_the_caller(name):
    messages = [user([{"type": "text", "text": "a"}, "b"], name="n", extra=1), *EXCHANGE[1:]]
    messages, tools = copy.deepcopy(messages), copy.deepcopy(TOOLS)
    before = copy.deepcopy((messages, tools))
    prompt = family(name).prompt(messages, tools=tools)
    assert (messages, tools) == before
    tools[0]["function"]["parameters"].clear()
    messages[1]["tool_calls"].clear()
    stored = json.loads(json.dumps([prompt.messages, prompt.options.tools]))
    assert list(family(name).prompt(stored[0], tools=stored[1]).tokens) == list(prompt.tokens)
