import uuid

import pytest

from kvmem.agent_framework import KVMemChatClient


@pytest.fixture
def client(location, tiny):
    """Builds clients, by default of a random model. Each test has a namespace of its own."""
    defaults = {"namespace": uuid.uuid4().hex, "max_tokens": 6, "temperature": 0}
    return lambda folder=None, **options: KVMemChatClient(
        **location(folder or tiny()) | defaults | options
    )


@pytest.fixture(params=["whole", "streamed"])
def run(request):
    """`await run(agent, ...)` gives the final response, by either of the framework's ways."""

    async def finish(agent, *arguments, **options):
        if request.param == "whole":
            return await agent.run(*arguments, **options)
        stream = agent.run(*arguments, stream=True, **options)
        text = "".join([update.text async for update in stream])
        response = await stream.get_final_response()
        assert text == "".join(message.text for message in response.messages)
        return response

    return finish
