import uuid

import pytest

from kvmem._adapter import shared
from kvmem.langchain import ChatKVMem


@pytest.fixture(scope="module", autouse=True)
def close_engines():
    yield
    shared.close()


@pytest.fixture(scope="session", params=["in-process", "served"])
def location(request, tmp_path_factory):
    """`location(folder)` gives the options that reach that model, here or through a server."""
    known = {}

    def options(folder):
        if folder not in known:
            cache_dir = tmp_path_factory.mktemp("cache")
            if request.param == "served":
                known[folder] = {"base_url": serve(folder, cache_dir)}
            else:
                known[folder] = {"cache_dir": cache_dir}
        return {"model": folder, **known[folder]}

    serve = request.getfixturevalue("serve") if request.param == "served" else None
    return options


@pytest.fixture
def chat(location, tiny):
    """Builds models on one tiny engine. A namespace for each test keeps their caches apart."""
    namespace = uuid.uuid4().hex

    def build(folder=None, **options):
        defaults = {"namespace": namespace, "max_tokens": 4, "temperature": 0}
        return ChatKVMem(**location(folder or tiny()) | defaults | options)

    return build
