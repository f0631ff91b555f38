"""The dashboard when the server is slow, the screen is small or the user has only a keyboard."""

import datetime

import pytest
from playwright.sync_api import expect

from kvmem import Client, Engine
from tests.server.browser import act, needs_chromium, row, visit
from tests.server.running import serving, token_of, wait_until
from tests.server.samples import HELLO
from tests.tiny import conversation, text

pytestmark = [needs_chromium, pytest.mark.slow]


def open_with(page, fresh, *agents):
    url, client = fresh
    for agent in agents:
        client.chat(HELLO, agent=agent, max_tokens=1)
    visit(page, url)
    expect(page.locator("#agents tr")).to_have_count(len(agents))
    return client


def refresh(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def hold(page, path):
    """Keep requests from the server. The list gets each one, to let it go on later."""
    held = []
    page.route(f"**/{path}*", lambda route: held.append(route))
    return held


def test_it_asks_for_the_token_and_keeps_it_off_the_screen(page, fresh):
    url, client = fresh
    client.chat(HELLO, agent="private", max_tokens=1)
    page.goto(f"{url}/?token=of-an-earlier-run")
    expect(page.get_by_role("alert")).to_contain_text("makes a new one")
    assert "private" not in page.content() and page.url == f"{url}/"
    page.get_by_label("its token").fill(token_of(url))
    page.keyboard.press("Enter")
    expect(row(page, "private")).to_be_visible()


def test_a_waiting_action_offers_no_cancel_and_its_late_failure_is_reported(page, fresh):
    client = open_with(page, fresh, "doomed")
    held = hold(page, "v1/agents/delete")
    act(page, "doomed", "Delete")
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("can no longer be cancelled")
    expect(dialog.get_by_role("button", name="Cancel")).to_have_count(0)
    page.keyboard.press("Escape")
    expect(page.locator("#notices")).to_contain_text("Delete “doomed”: The server has the request")

    client.agents.delete("doomed")
    wait_until(lambda: page.wait_for_timeout(10) or held)
    held[0].continue_()
    expect(page.get_by_role("alert")).to_contain_text("Delete “doomed” failed: there is no agent")
    page.get_by_role("button", name="Dismiss").click()
    expect(page.locator("#start")).to_be_visible()
    assert "doomed" not in page.content()


def test_it_goes_on_updating_under_a_selection(page, fresh):
    client = open_with(page, fresh, "growing")
    page.keyboard.press("ControlOrMeta+a")
    assert "growing" in page.evaluate("String(getSelection())")
    client.chat(conversation(text(300), "Hello"), agent="growing", max_tokens=1)
    refresh(page)
    tokens = row(page, "growing").locator("[data-label=Tokens]")
    expect(tokens).to_have_text(str(client.agents.get("growing").tokens))


def test_a_forks_name_is_trimmed(page, fresh):
    client = open_with(page, fresh, "original")
    act(page, "original", "Fork", new_id="   ")
    expect(page.get_by_role("alert")).to_have_text("Give the copy a name.")
    page.get_by_label("Name of the copy").fill("  twin ")
    page.keyboard.press("Enter")
    expect(page.locator("#agents tr")).to_have_count(2)
    assert {agent.id for agent in client.agents.list()} == {"original", "twin"}


def test_search_matches_only_what_is_shown(page, fresh):
    client = open_with(page, fresh, "anna", "bob")
    client.chat(HELLO, agent="eve", namespace="team", max_tokens=1)
    page.get_by_label("Search agents").fill("a")  # which is also in "default"
    expect(page.locator("#agents .name")).to_have_text(["eveteam", "anna"])


def test_a_cold_agent_stays_cold_when_pinned_or_forked(page, tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        engine.chat(HELLO, agent="sleeper", max_tokens=1)
    with serving(tiny(), tmp_path) as url:
        visit(page, url)
        act(page, "sleeper", "Pin")
        expect(row(page, "sleeper")).to_contain_text("pinned")
        act(page, "sleeper", "Fork")
        expect(page.locator("#agents tr")).to_have_count(2)
        assert page.locator("#agents td:first-child").all_inner_texts() == ["cold", "cold"]


def test_an_unnamed_agent_has_a_label_until_it_is_deleted(page, fresh):
    client = open_with(page, fresh, "named")
    id = client.chat(conversation("You are a <b>nurse</b>.", "Hi"), max_tokens=1).cache.agent
    page.get_by_label("Search agents").fill("NURSE")
    expect(page.locator("#agents .name")).to_have_text([f"{id}You are a <b>nurse</b>."])
    act(page, id, "Delete")
    expect(page.locator("#turns .name")).to_have_text(["named"])
    assert "nurse" not in page.content() and id not in page.content()


def test_advice_is_shown_on_its_agent_as_text_to_select(page, fresh):
    advice = r'Pass volatile=r"<b>Ticket \d+" to show that text last.'

    def advise(route):
        data = route.fetch().json()
        for agent in data["agents"]:
            agent["advice"] = advice if agent["id"] == "drifting" else ""
        route.fulfill(json=data)

    page.route("**/v1/dashboard*", advise)
    open_with(page, fresh, "steady", "drifting")
    expect(page.locator(".advice")).to_have_count(1)
    row(page, "drifting").locator(".advice").select_text()
    assert page.evaluate("String(getSelection())").strip() == advice
    page.unroute_all(behavior="ignoreErrors")


def test_the_focus_stays_in_the_list(page, fresh):
    open_with(page, fresh, "lower", "upper")
    act(page, "upper", "Evict")
    expect(page.locator("#agents .name")).to_have_text(["lower", "upper"])
    expect(row(page, "upper").locator(":focus")).to_be_enabled()
    act(page, "upper", "Delete")
    expect(row(page, "lower").locator(":focus")).to_be_enabled()
    act(page, "lower", "Delete")
    expect(page.get_by_role("button", name="Copy")).to_be_focused()


def test_nothing_is_cut_off_and_yesterday_has_a_time(page, fresh):
    url, client = fresh
    for seed in (0, 1):
        client.chat(conversation(text(1200, seed), "Hello"), agent="w" * 60, max_tokens=1)
    page.clock.set_fixed_time(datetime.datetime.now() + datetime.timedelta(days=1))
    visit(page, url)
    expect(page.locator("#turns tr")).to_have_count(2)
    for moment in page.locator(".time").all_inner_texts():
        assert moment.count("/") == moment.count(":") == 2
    overflow = "nodes => nodes.map(node => node.scrollWidth - node.clientWidth)"
    for width in (768, 1001, 1024, 1281, 1440):
        page.set_viewport_size({"width": width, "height": 768})
        assert not any(page.locator(".scroll, .card, html").evaluate_all(overflow)), width


def test_a_phone_shows_that_the_server_is_down_wherever_it_has_scrolled(page, tiny, tmp_path):
    page.set_viewport_size({"width": 390, "height": 500})
    with serving(tiny(), tmp_path) as url, Client(url) as client:
        open_with(page, (url, client), "one", "two")
        page.locator("#turns tr").last.scroll_into_view_if_needed()
        expect(page.locator("h1")).not_to_be_in_viewport()
    refresh(page)
    expect(page.locator("#status")).to_contain_text("does not answer")
    expect(page.locator("#status")).to_be_in_viewport(ratio=1)


def test_a_server_that_is_slow_to_list_is_busy_and_not_down(page, fresh):
    open_with(page, fresh, "one")
    hold(page, "v1/dashboard")
    expect(page.locator("#status")).to_contain_text("The server is busy")
