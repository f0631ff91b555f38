"""Construction and components. Nothing here may load a model."""

import json
import subprocess
import sys

import pytest
from autogen_core.models import ChatCompletionClient, validate_model_info

from kvmem import UnsupportedModelError
from kvmem.autogen import KVMemChatCompletionClient


def test_a_misspelt_option_is_an_error():
    with pytest.raises(ValueError, match="max_token"):
        KVMemChatCompletionClient(model="any", max_token=5)


def test_the_model_is_loaded_on_first_use(tmp_path):
    client = KVMemChatCompletionClient(tmp_path, model_info={"family": "mine"})
    validate_model_info(client.model_info)
    assert client.model_info["family"] == "mine"
    with pytest.raises(UnsupportedModelError):
        _ = client.engine


def test_a_component_keeps_its_options(tmp_path):
    client = KVMemChatCompletionClient("any", cache_dir=tmp_path, kv_bits=8, stop=["x"])
    saved = json.loads(json.dumps(client.dump_component().model_dump()))
    assert saved["config"] == {
        "model": "any",
        "cache_dir": str(tmp_path),
        "kv_bits": 8,
        "stop": ["x"],
    }
    assert ChatCompletionClient.load_component(saved).dump_component() == client.dump_component()


def test_the_key_is_never_saved_and_its_mask_never_used():
    client = KVMemChatCompletionClient("any", base_url="http://127.0.0.1:1", api_key="sesame")
    component = client.dump_component()
    assert "sesame" not in component.model_dump_json() + repr(component) + repr(vars(client))
    copied = ChatCompletionClient.load_component(component)
    assert copied.dump_component().config["api_key"].get_secret_value() == "sesame"
    loaded = ChatCompletionClient.load_component(json.loads(component.model_dump_json()))
    assert "api_key" not in loaded.dump_component().config


def test_the_import_names_a_missing_extra_and_loads_no_mlx():
    program = """
import sys
sys.modules["autogen_core"] = None
try:
    import kvmem.autogen
except ModuleNotFoundError as error:
    print(error)
del sys.modules["autogen_core"]
from kvmem.autogen import KVMemChatCompletionClient
KVMemChatCompletionClient("any")
assert "mlx" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert 'pip install ".[autogen]"' in output
