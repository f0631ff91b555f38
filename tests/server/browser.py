"""Chromium on loopback, and the dashboard's actions as a person performs them."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from kvmem import InvalidRequestError
from tests.server.running import token_of

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
FLAGS += ["--disable-component-update", "--no-proxy-server"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@contextlib.contextmanager
def tab(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(60_000)
        yield context.new_page()


def visit(page, url):
    """Open the dashboard at the address that `kvmem serve` would print."""
    return page.goto(f"{url}/?token={token_of(url)}")


def enter(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open").click()


def row(page, agent):
    return page.locator("#agents tr").filter(has=page.get_by_text(agent, exact=True))


def act(page, agent, verb, *, new_id=None, answer=None):
    row(page, agent).get_by_role("button", name=verb, exact=True).click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(agent)
    if new_id:
        dialog.get_by_label("Name of the copy").fill(new_id)
    dialog.get_by_role("button", name=answer or verb, exact=True).click()


def try_every_action(page, client, agent):
    """On a hot agent. Each step is checked on the page, and then with the server."""
    copy = f"{agent} II"
    act(page, agent, "Delete", answer="Cancel")
    act(page, agent, "Pin")
    expect(row(page, agent)).to_contain_text("pinned")
    assert client.agents.get(agent).pinned
    act(page, agent, "Unpin")
    expect(row(page, agent)).not_to_contain_text("pinned")
    assert not client.agents.get(agent).pinned
    act(page, agent, "Evict")
    expect(row(page, agent).get_by_role("button", name="Evict")).to_be_disabled()
    assert client.agents.get(agent).tier == "warm"

    act(page, agent, "Fork", new_id=agent)
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("already exists")
    page.keyboard.press("Escape")
    act(page, agent, "Fork", new_id=copy)
    expect(row(page, copy)).to_contain_text("Forked")
    act(page, agent, "Delete")
    expect(row(page, agent)).to_have_count(0)
    with pytest.raises(InvalidRequestError, match="no agent"):
        client.agents.get(agent)
    assert client.agents.get(copy).tokens > 0
    return copy
