import copy
import pickle
import subprocess
import sys

import pytest
from langchain_core.runnables import ConfigurableField
from pydantic import ValidationError

import kvmem
from kvmem.langchain import ChatKVMem
from tests.langchain.helpers import Verdict, agent, weather


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_nothing_is_loaded_before_the_first_call():
    result = python(
        "import sys\n"
        "from langchain.agents import create_agent\n"
        "from kvmem.langchain import ChatKVMem\n"
        "model = ChatKVMem(model='./nowhere')\n"
        "create_agent(model, response_format={'title': 'A', 'type': 'object'}), repr(model)\n"
        "print('mlx' in sys.modules)"
    )
    assert result.stdout.strip() == "False", result.stderr


def test_a_missing_extra_gives_the_install_line():
    result = python("import sys; sys.modules['langchain_core'] = None; import kvmem.langchain")
    assert 'pip install ".[langchain]"' in result.stderr


def test_a_misspelt_option_is_an_error():
    with pytest.raises(ValidationError, match="kv_bit"):
        ChatKVMem(model="any", kv_bit=8)


def test_a_folder_without_a_model_is_a_typed_error(tmp_path):
    with pytest.raises(kvmem.UnsupportedModelError, match="not a model"):
        ChatKVMem(model=str(tmp_path)).invoke("Hi")


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "num_predict"])
def test_other_models_names_for_the_token_limit(tiny, name):
    model = ChatKVMem(model=tiny(), temperature=0, timeout=60, max_retries=2, **{name: 2})
    assert model.invoke("Hi").usage_metadata["output_tokens"] == 2
    assert model.invoke("Hi", **{name: 1}).usage_metadata["output_tokens"] == 1


def test_the_key_stays_out_of_traces():
    model = ChatKVMem(model="any", base_url="http://127.0.0.1:8000", api_key="sesame")
    assert "sesame" not in f"{model!r} {model.asdict()} {model.to_json()}"


def test_copies_share_the_engine(chat):
    model = chat()
    expected = model.invoke("Hi").text
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.engine is model.engine
        assert twin.invoke("Hi").text == expected
        assert twin.profile["max_input_tokens"] == 8192
    assert chat(temperature=1, agent="other").engine is model.engine
    assert isinstance(model.engine, kvmem.Client if model.base_url else kvmem.Engine)


def test_a_given_profile_wins(chat):
    profile = chat(profile={"max_input_tokens": 100}).profile
    assert profile.get("max_input_tokens") == 100
    assert profile.get("structured_output") is True


def test_bound_options_survive_binding_tools_and_schemas(chat):
    model = chat().bind(agent="bound", max_tokens=200)
    call = model.bind_tools([weather], tool_choice="weather").invoke("Hi")
    assert call.tool_calls and agent(call) == "bound"
    result = model.with_structured_output(Verdict, include_raw=True).invoke("Hi")
    assert result["parsed"] and agent(result["raw"]) == "bound"


def test_configurable_fields(chat):
    model = chat().configurable_fields(agent=ConfigurableField(id="who"))
    assert agent(model.invoke("Hi")) == agent(chat().invoke("Hi"))
    assert agent(model.invoke("Hi", {"configurable": {"who": "chosen"}})) == "chosen"


def test_what_chat_ollama_and_chat_openai_take(tiny):
    model = ChatKVMem(tiny(), num_ctx=300, num_predict=-1, model_kwargs={"top_k": 1})
    assert (model.engine.context_length, model.max_tokens, model.top_k) == (300, None, 1)
    with pytest.raises(kvmem.ContextLengthError):
        model.bind(num_ctx=20).invoke("x" * 30)
    assert ChatKVMem(model_name="any").model == "any"
    with pytest.raises(ValueError, match="top_k is given twice"):
        ChatKVMem("any", top_k=2, model_kwargs={"top_k": 1})
    with pytest.raises(ValidationError, match="top_kk"):
        ChatKVMem("any", model_kwargs={"top_kk": 1})


@pytest.mark.parametrize(
    "options",
    [{"format": Verdict.model_json_schema()}, {"model_kwargs": {"response_format": Verdict}}],
)
def test_a_format_given_to_the_model_holds_for_every_reply(chat, options):
    assert Verdict.model_validate_json(chat(max_tokens=200, **options).invoke("Hi").text)
