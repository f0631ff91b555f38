import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from kvmem import Client, Engine
from tests.server.running import serving
from tests.server.samples import HELLO, ODD_NAMES
from tests.tiny import conversation, text

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
FLAGS += ["--disable-component-update", "--no-proxy-server"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        yield context.new_page()


def test_it_shows_tiers_budgets_and_turns(page, tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        engine.chat(HELLO, agent="sleeper", max_tokens=1)
    problems, fetched = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: fetched.append(request.url))
    budgets = {"memory_budget": "64MiB", "disk_budget": "1GiB"}
    with serving(tiny(), tmp_path, **budgets) as url, Client(url) as client:
        assert "default-src 'none'" in page.goto(url).headers["content-security-policy"]
        expect(page.locator("#turns-note")).to_contain_text("No turns")
        client.chat(conversation(text(200, 1), "hi"), agent="resting", max_tokens=1)
        client.agents.evict("resting")
        for question in ("first", "second"):
            reply = client.chat(conversation(text(200), question), agent="busy", max_tokens=1)

        expect(page.locator("#turns tr")).to_have_count(3)
        expect(page.locator("#agents td:nth-child(1)")).to_have_text(["hot", "warm", "cold"])
        expect(page.locator("#agents .name")).to_have_text(["busy", "resting", "sleeper"])
        reused = reply.usage.cached_tokens
        *figures, first_token = page.locator("#turns tr").first.locator(".number").all_inner_texts()
        assert figures == [str(reused), str(reply.usage.prompt_tokens - reused)]
        assert first_token.endswith("s")
        expect(page.locator("#turns .why").first).to_have_text(reply.cache.reason)
        expect(page.locator("#turns .miss").first).to_contain_text("first turn")
        expect(page.locator("#memory")).to_contain_text("of a 64.0 MiB budget")
        expect(page.locator("#disk")).to_contain_text("of a 1.0 GiB budget")
        assert page.locator("#reuse i").bounding_box()["width"] > 0
        assert not problems and all(address.startswith(f"{url}/") for address in fetched)
    expect(page.locator("#status")).to_contain_text("does not answer")


def test_names_stay_text_on_any_screen(page, url, client):
    names = [*ODD_NAMES[:-1], '<img src=x onerror="alert(1)">', "w" * 500]
    for name in names:
        client.chat(HELLO, agent=name, max_tokens=1)
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto(url)
    for table in ("#agents", "#turns"):
        expect(page.locator(f"{table} .name")).to_have_text(names[::-1])
    expect(page.locator("main img, main script")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    for scheme, colour in (("light", "rgb(245, 246, 248)"), ("dark", "rgb(18, 21, 26)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_it_asks_for_the_key_and_shows_only_its_namespace(page, tiny, tmp_path):
    def enter(key):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Open").click()

    with serving(tiny(), tmp_path, keys=["one:red", "two:blue"]) as url:
        for key, agent in (("one", "mine"), ("two", "theirs")):
            with Client(url, api_key=key) as client:
                client.chat(HELLO, agent=agent, max_tokens=1)
        page.goto(url)
        enter("wrong")
        expect(page.get_by_role("alert")).to_contain_text("refused")
        expect(page.locator("main")).to_be_hidden()
        enter("one")
        expect(page.locator(".name")).to_have_text(["mine", "mine"])
        page.reload()
        expect(page.locator("main")).to_be_visible()
        assert "theirs" not in page.content() and page.url == f"{url}/"
        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_label("API key")).to_be_visible()
        assert "mine" not in page.content()
