import uuid

import pytest

from kvmem.langchain import ChatKVMem


@pytest.fixture
def chat(location, tiny):
    """Builds models on one tiny engine. A namespace for each test keeps their caches apart."""
    namespace = uuid.uuid4().hex

    def build(folder=None, **options):
        defaults = {"namespace": namespace, "max_tokens": 4, "temperature": 0}
        return ChatKVMem(**location(folder or tiny()) | defaults | options)

    return build
