import pytest

from kvmem import Client, Engine
from tests.controls import THINKS_AND_CALLS
from tests.server.running import as_owner, in_thread, serving


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    """Other libraries' clients would send even loopback requests to a proxy."""
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    for name in ("KVMEM_API_KEY", "KVMEM_API_KEY_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def engine(tiny, tmp_path_factory):
    with Engine(tiny(), cache_dir=tmp_path_factory.mktemp("cache")) as engine:
        yield engine


@pytest.fixture(scope="module")
def url(engine):
    with in_thread(engine) as url:
        yield url


@pytest.fixture
def client(url):
    with Client(url) as client:
        yield client


@pytest.fixture
def http(url):
    with as_owner(url) as http:
        yield http


@pytest.fixture
def fresh(tiny, tmp_path):
    """A server with no agents, and its client."""
    with serving(tiny(), tmp_path) as url, Client(url) as client:
        yield url, client


@pytest.fixture(scope="module")
def browser():
    from tests.server.browser import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    from tests.server.browser import tab

    with tab(browser) as page:
        yield page


@pytest.fixture(scope="session")
def thinker(serve, saying, tmp_path_factory):
    """The URL of a model that reasons, says a few words, and calls a tool."""
    return serve(saying(*THINKS_AND_CALLS), tmp_path_factory.mktemp("cache"))
