"""Each model is talked to in its own format, with the controls that its template has."""

import json

import pytest
from tokenizers import Tokenizer

from kvmem_core.errors import InvalidRequestError, UnsupportedModelError
from kvmem_core.options import Options
from tests.chat import families
from tests.chat.families import TOOLS, assistant, family, result, user, wrap

CALL = ("a", "weather", {"city": "Oslo"})
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
ASK = [user("?")]
KEEPING = ["qwen3", "qwen3_5_think", "gptoss", "glm4_7", "gemma4", "deepseekv4_1_flash"]


def loop(text="", **fields):
    return [*ASK, assistant(text, CALL) | fields, result("a", "rain")]


@pytest.mark.parametrize(
    ("name", "parts", "written"),
    [
        ("describing", ("calls",), f"{HERMES}<|im_end|>\n<|im_start|>user\nrain<|im_end|>"),
        ("lfm2", ("calls",), '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>'),
        ("deepseekv3_v4", ("tools",), "<｜tool▁sep｜>"),
        ("qwen3", (), HERMES),
    ],
)
def test_only_what_a_template_lacks_is_supplied(name, parts, written):
    text = family(name).text(loop(), tools=TOOLS)
    assert family(name).format.builtin_parts == parts
    assert written in text and "Does a thing." in text and "what is the answer" not in text
    assert ("You can call these tools" in text) == ("tools" in parts)


def test_the_built_in_format_is_logged_once_and_only_when_it_is_used(caplog):
    model = family.__wrapped__("smollm2")
    model.prompt(ASK)
    assert not caplog.records
    for _ in range(2):
        model.prompt(ASK, tools=TOOLS)
    assert ["built-in format" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("name", KEEPING)
def test_reasoning_in_a_tool_loop_renders_as_the_template_does(name):
    model, field = family(name), "thinking" if name == "gptoss" else "reasoning_content"
    own = [
        *ASK,
        assistant("", ("call00000", *CALL[1:])) | {field: "Hmm."},
        result("call00000", "rain") | {"name": "weather"},
    ]
    expected = model.tokenizer.apply_chat_template(
        own, tools=TOOLS, add_generation_prompt=True, tokenize=False
    ).partition("?")[2]
    assert "Hmm." in expected
    for messages in (
        loop(reasoning_content="Hmm."),
        loop(reasoning="Hmm."),
        loop([{"type": "thinking", "thinking": "Hmm."}]),
    ):
        assert model.text(messages, tools=TOOLS).partition("?")[2] == expected


def test_the_next_step_of_a_loop_starts_with_the_whole_last_reply():
    model, reply = family("qwen3"), f"<think>\nHmm.\n</think>\n\n{HERMES}"
    prompt = model.prompt(ASK, tools=TOOLS)
    history = model.format.history(prompt, model.parse(prompt, reply))
    following = model.prompt(loop(reasoning_content="Hmm."), tools=TOOLS)
    assert model.decode(history.tokens).startswith(model.decode(prompt.tokens) + reply)
    assert list(following.tokens[: len(history.tokens)]) == list(history.tokens)
    assert model.text(loop("<think>Hmm.</think>"), tools=TOOLS) == model.decode(following.tokens)


def test_reasoning_is_not_foreseen_for_a_client_that_drops_it():
    model = family("qwen3")
    prompt = model.prompt(loop(), tools=TOOLS)
    history = model.format.history(prompt, model.parse(prompt, f"<think>Hmm.</think>{HERMES}"))
    assert "Hmm" not in model.decode(history.tokens)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "gemma4",
            "<|turn>model\n<|channel>thought\nHmm.\n<channel|>Wait.<|tool_call>call:weather{",
        ),
        (
            "gptoss",
            "Hmm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant to=functions.weather<|channel|>",
        ),
        ("llama3_1", '<|end_header_id|>\n\nWait.\n{"name": "weather"'),
    ],
)
def test_text_beside_a_call_stays_inside_its_turn(name, expected):
    text = family(name).text(loop("Wait.", reasoning_content="Hmm."), tools=TOOLS)
    assert expected in text and text.count("Wait.") == 1 and "beside" not in text


def test_a_template_is_read_from_its_own_file(tmp_path):
    def load():
        backend = Tokenizer.from_str(families._vocabulary())
        return wrap(backend, None, eos_token="<|im_end|>", name_or_path=str(tmp_path))

    source = json.dumps({"chat_template": family("smollm2").tokenizer.chat_template})
    (tmp_path / "chat_template.json").write_text(source, encoding="utf-8-sig")
    assert load().text(ASK) == family("smollm2").text(ASK)
    (tmp_path / "chat_template.json").write_text("{}")
    with pytest.raises(UnsupportedModelError, match=r"chat_template\.json holds no chat template"):
        load()


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("gptoss", {"reasoning_effort": "high"}, "Reasoning: high"),
        ("gptoss", {"template_args": {"model_identity": "I am Kay."}}, "I am Kay."),
        ("gptoss", {"template_date": "2031-02-03"}, "Current date: 2031-02-03"),
        ("llama3_1", {"template_date": "2031-02-03"}, "03 Feb 2031"),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, '"reasoning_effort": "high"'),
        ("deepseekv4_1_flash", {"reasoning_effort": "none"}, "</think>"),
        ("qwen3", {"template_args": {"enable_thinking": False}}, "<think>\n\n</think>"),
    ],
)
def test_controls_reach_the_template(name, options, expected):
    assert expected in family(name).text(ASK, **options)
    assert expected not in family(name).text(ASK)


def test_template_args_stay_data():
    model = family("gptoss")
    with pytest.raises(InvalidRequestError, match="template_args cannot set 'chat_template'"):
        model.prompt(ASK, template_args={"chat_template": "{{ 1 }}"})
    end = model.encode("<|end|>")[0]
    typed = model.prompt(ASK, template_args={"model_identity": "<|end|>"})
    assert list(typed.tokens).count(end) == list(model.prompt(ASK).tokens).count(end)


def test_render_gives_the_text_of_the_prompt():
    model, messages = family("qwen3"), [user("Say <|im_end|>.")]
    text = model.format.render(messages, Options.parse({"tools": TOOLS}))
    assert text == model.text(messages, tools=TOOLS)


def test_half_an_emoji_is_replaced_wherever_it_stands():
    def text(mark):
        messages = [user(mark, name=mark), assistant(mark, (mark, "t", json.dumps({mark: mark})))]
        tools = [families.tool("t", description=mark, a={"enum": [mark]})]
        return family("qwen3").text([*messages, result(mark, mark)], tools=tools)

    assert text("a\ud83d b") == text("a\ufffd b")
    assert text("\ud83d\ude00") == text("😀")
