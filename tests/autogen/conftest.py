import functools
import logging
import uuid

import pytest
from autogen_core import EVENT_LOGGER_NAME
from autogen_core.logging import LLMCallEvent, LLMStreamEndEvent

from kvmem._adapter import shared
from kvmem.autogen import KVMemChatCompletionClient
from tests import parrot


@pytest.fixture(scope="module", autouse=True)
def close_engines():
    yield
    shared.close()


@pytest.fixture(scope="session")
def saying(tmp_path_factory):
    """`saying("Hello", " there")` gives the folder of a model that always says so."""
    return functools.cache(lambda *pieces: parrot.build(tmp_path_factory.mktemp("parrot"), *pieces))


@pytest.fixture(scope="session", params=["in-process", "served"])
def location(request, serve, tmp_path_factory):
    """`location(folder)` gives the options that reach that model, here or through a server."""

    @functools.cache
    def options(folder):
        cache_dir = tmp_path_factory.mktemp("cache")
        if request.param == "served":
            return {"model": folder, "base_url": serve(folder, cache_dir)}
        return {"model": folder, "cache_dir": cache_dir}

    return options


@pytest.fixture
def client(location, tiny):
    """Builds clients, by default of a random model. Each test has a namespace of its own."""
    defaults = {"namespace": uuid.uuid4().hex, "max_tokens": 6, "temperature": 0}
    return lambda folder=None, **options: KVMemChatCompletionClient(
        **location(folder or tiny()) | defaults | options
    )


@pytest.fixture
def turns(caplog):
    """`turns()` gives the finished calls so far, from AutoGen's own event log."""
    caplog.set_level(logging.INFO, EVENT_LOGGER_NAME)
    kinds = (LLMCallEvent, LLMStreamEndEvent)
    return lambda: [r.msg.kwargs for r in caplog.records if isinstance(r.msg, kinds)]
