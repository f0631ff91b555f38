"""LangChain's own conformance suites, on a real model.

They skip the cases for audio and PDF, for recorded HTTP traffic, for keys read from the
environment, and for LangChain's JSON form of a model.
"""

import re

import httpx
import pytest
from langchain_core.exceptions import OutputParserException
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from kvmem.langchain import ChatKVMem
from tests.langchain.helpers import joined
from tests.vision.pictures import noise, saved


class Suite:
    chat_model_class = ChatKVMem
    supports_anthropic_inputs = True
    supports_json_mode = True

    @pytest.fixture
    def folder(self, smol):
        return smol

    @pytest.fixture(autouse=True)
    def _models(self, folder, tiny):
        self._folder, self._other = folder, tiny(max_position_embeddings=64)

    @property
    def chat_model_params(self):
        return {"model": self._folder, "temperature": 0}

    @property
    def model_override_value(self):
        return self._other


class TestUnit(Suite, ChatModelUnitTests):
    pass


class Integration(Suite):
    @pytest.fixture(autouse=True)
    def _token_limit(self, request):
        """Most cases accept any text, so only those that parse a reply wait for all of it."""
        parsing = "structured_output|tool_call|tool_choice|as_tools|json_mode|agent_loop"
        self._max_tokens = 128 if re.search(parsing, request.node.name) else 8

    @property
    def chat_model_params(self):
        return super().chat_model_params | {"max_tokens": self._max_tokens}

    @property
    def supported_usage_metadata_details(self):
        details = ["cache_read_input", "cache_creation_input"]
        return {"invoke": details, "stream": details}

    def invoke_with_cache_creation_input(self, *, stream=False):
        model = ChatKVMem(**self.chat_model_params | {"max_tokens": 1})
        prompt = "Count along. " + " ".join(map(str, range(40)))
        return joined(model.stream(prompt)) if stream else model.invoke(prompt)

    def invoke_with_cache_read_input(self, *, stream=False):
        self.invoke_with_cache_creation_input()
        return self.invoke_with_cache_creation_input(stream=stream)


class TestIntegration(Integration, ChatModelIntegrationTests):
    supports_image_inputs = True
    supports_image_tool_message = True

    @pytest.fixture
    def folder(self, smol, request, monkeypatch):
        """The cases for images get a model that sees, and a picture that needs no download."""
        monkeypatch.setattr(
            httpx, "get", lambda *_, **__: httpx.Response(200, content=saved(noise(1)))
        )
        has_image = re.search("image|anthropic_inputs", request.node.name)
        return request.getfixturevalue("seeing") if has_image else smol

    @property
    def chat_model_params(self):
        # Without a penalty, greedy decoding on so small a model repeats one phrase for ever.
        return super().chat_model_params | {"frequency_penalty": 0.5}

    @pytest.mark.xfail(
        reason="Left to choose, a 135M model answers in prose and calls no tool.",
        raises=AssertionError,
    )
    @pytest.mark.parametrize("model", [{}, {"output_version": "v1"}], indirect=True)
    def test_agent_loop(self, model):
        super().test_agent_loop(model)

    @pytest.mark.xfail(
        reason="JSON mode has no schema, and a 135M model leaves out a key that was asked for.",
        raises=(OutputParserException, AssertionError),
    )
    def test_json_mode(self, model):
        super().test_json_mode(model)
