import logging
import uuid

import pytest
from autogen_core import EVENT_LOGGER_NAME
from autogen_core.logging import LLMCallEvent, LLMStreamEndEvent

from kvmem.autogen import KVMemChatCompletionClient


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
