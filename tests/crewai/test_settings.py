"""Construction, copies and dumps. Nothing here may load a model."""

import json
import subprocess
import sys

import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.utilities.converter import Converter, ConverterError
from pydantic import BaseModel

from kvmem import UnsupportedModelError
from kvmem.crewai import KVMemLLM


def agent(llm):
    return Agent(role="Clerk", goal="Help.", backstory="None.", llm=llm)


def test_a_misspelt_option_is_an_error():
    with pytest.raises(ValueError, match="did you mean 'max_tokens'"):
        KVMemLLM(model="any", max_token=5)
    with pytest.raises(ValueError, match="unknown option 'colour'"):
        KVMemLLM(model="any", additional_params={"colour": 5})
    with pytest.raises(ValueError, match="provider"):
        KVMemLLM(model="any", provider="openai")


def test_the_model_is_loaded_on_first_use(tmp_path):
    llm = agent(KVMemLLM(tmp_path)).llm
    with pytest.raises(UnsupportedModelError):
        _ = llm.engine


def test_a_copied_crew_keeps_every_llms_options():
    llm = KVMemLLM("any", kv_bits=8, native_tools=False, temperature=0.5)
    clerk = agent(llm)
    task = Task(description="Help.", expected_output="Help.", agent=clerk)
    crew = Crew(agents=[clerk], tasks=[task], planning_llm=llm).copy()
    assert crew.planning_llm.to_config_dict() == llm.to_config_dict()
    assert crew.agents[0].llm.to_config_dict() == llm.to_config_dict()


def test_the_key_is_never_saved_and_its_mask_never_used():
    llm = KVMemLLM("any", base_url="http://127.0.0.1:1", api_key="sesame")
    saved = agent(llm).model_dump_json()
    assert "sesame" not in saved + repr(llm) + json.dumps(llm.to_config_dict())
    assert agent(llm).copy().llm.api_key.get_secret_value() == "sesame"
    assert agent(json.loads(saved)["llm"]).llm.api_key is None


def test_a_saved_config_never_becomes_an_openai_model():
    config = KVMemLLM("openai/gpt-oss-20b", base_url="http://127.0.0.1:1").to_config_dict()
    restored = agent(config).llm
    assert (type(restored), restored.model) == (KVMemLLM, "openai/gpt-oss-20b")
    assert not config["model"].startswith("openai/")
    assert LLM._resolve_route(config["model"], config).provider == "kvmem"


def test_another_llms_conversion_still_reaches_the_recording_server(openai_requests):
    """Also shows that the server, whose silence every other test asserts, can hear."""

    class Answer(BaseModel):
        good: bool

    converter = Converter(
        llm=LLM(model="gpt-4o"), text="Good.", model=Answer, instructions="", max_attempts=1
    )
    assert isinstance(converter.to_json(), ConverterError)
    assert set(openai_requests) == {"/v1/chat/completions"}
    openai_requests.clear()


def test_the_import_names_a_missing_extra_and_loads_no_mlx():
    program = """
import sys
sys.modules["crewai"] = None
try:
    import kvmem.crewai
except ModuleNotFoundError as error:
    print(error)
del sys.modules["crewai"]
from kvmem.crewai import KVMemLLM
KVMemLLM("any")
assert "mlx" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert 'pip install ".[crewai]"' in output
