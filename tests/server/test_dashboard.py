import functools
import signal
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from kvmem import Client, ContextLengthError, Engine, InvalidRequestError
from kvmem_core.engine import scheduler
from kvmem_core.server.models import Models
from kvmem_core.server.routes import status as status_routes
from tests.server import browser as browsing
from tests.server.browser import act, enter, row, try_every_action, visit
from tests.server.running import (
    as_owner,
    in_process,
    in_thread,
    sent,
    serving,
    token_of,
    wait_until,
)
from tests.server.samples import COMPLETIONS, HELLO, ODD_NAMES, at_least, metrics
from tests.tiny import conversation, text

pytestmark = browsing.needs_chromium
RED, AMBER, GREY = "rgb(185, 52, 37)", "rgb(143, 95, 0)", "rgb(93, 102, 115)"


def test_it_shows_tiers_budgets_and_turns(page, tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        engine.chat(HELLO, agent="sleeper", max_tokens=1)
    problems, fetched = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: fetched.append(request.url))
    budgets = {"memory_budget": "64MiB", "disk_budget": "1GiB"}
    with serving(tiny(), tmp_path, **budgets) as url, Client(url) as client:
        assert "default-src 'none'" in visit(page, url).headers["content-security-policy"]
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
    visit(page, url)
    for table in ("#agents", "#turns"):
        expect(page.locator(f"{table} .name")).to_have_text(names[::-1])
    expect(page.locator("main img, main script")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    for table in ("#agents", "#turns"):
        name, why = (page.locator(f"{table} .{x}").last.bounding_box() for x in ("name", "why"))
        assert 0 <= why["y"] - name["y"] - name["height"] < 10
        assert why["x"] == name["x"] and why["x"] + why["width"] < 380
    for scheme, colour in (("light", "rgb(245, 246, 248)"), ("dark", "rgb(18, 21, 26)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_it_asks_for_the_key_and_shows_only_its_namespace(page, tiny, tmp_path):
    with serving(tiny(), tmp_path, keys=["one:red", "two:blue"]) as url:
        for key, agent in (("one", "mine"), ("two", "theirs")):
            with Client(url, api_key=key) as client:
                client.chat(HELLO, agent=agent, max_tokens=1)
        page.goto(url)
        enter(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("refused")
        expect(page.locator("main")).to_be_hidden()
        enter(page, "one")
        expect(page.locator(".name")).to_have_text(["mine", "mine"])
        page.reload()
        expect(page.locator("main")).to_be_visible()
        assert "theirs" not in page.content() and page.url == f"{url}/"
        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_label("API key")).to_be_visible()
        assert "mine" not in page.content()


@pytest.mark.parametrize("key", ["", "$secret'%s"])
def test_an_empty_server_offers_a_request_that_works(page, tiny, tmp_path, key):
    model = tmp_path / "Bob's $(model)"
    model.symlink_to(tiny())
    with serving(model, tmp_path / "cache", keys=[key] if key else []) as url:
        visit(page, url)
        if key:
            enter(page, key)
        expect(page.locator("#address")).to_have_text(f"{url}/v1")
        page.get_by_role("button", name="Copy").click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        command = page.evaluate("navigator.clipboard.readText()")
        if key:
            expect(page.locator(".secret")).to_have_css("color", "rgba(0, 0, 0, 0)")
            assert "secret" not in command.partition("curl")[2]
        else:
            assert token_of(url) not in command
        subprocess.run(command, shell=True, check=True)
        expect(page.locator("#agents .name")).to_have_text(["my-agent"])
        expect(page.locator("#start")).to_be_hidden()


def test_it_pins_evicts_forks_and_deletes(page, fresh):
    url, client = fresh
    agent = '../<b>"研究员"</b>'
    client.chat(conversation(text(200), "Hello"), agent=agent, max_tokens=1)
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, url)
    try_every_action(page, client, agent)


def test_an_action_reaches_only_the_namespace_of_its_row(page, fresh):
    url, client = fresh
    for namespace in ("red", "blue"):
        client.chat(HELLO, agent="twin", namespace=namespace, max_tokens=1)
    visit(page, url)
    act(page, "red", "Delete")
    expect(page.locator("#agents tr")).to_have_count(1)
    assert [len(client.agents.list(namespace=name)) for name in ("red", "blue")] == [0, 1]


def test_a_page_from_another_origin_cannot_act(page, fresh, tmp_path_factory):
    url, client = fresh
    client.chat(HELLO, agent="kept", max_tokens=1)
    files = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}")
        site.shutdown()
    request = {"method": "POST", "mode": "no-cors", "body": '{"id": "kept"}'}
    page.evaluate("args => fetch(...args).catch(String)", [f"{url}/v1/agents/delete", request])
    assert metrics(url)["kvmem_failures_total", "403"] == 1
    assert client.agents.get("kept")


def test_search_and_paging_reach_every_agent(page, fresh, monkeypatch):
    url, client = fresh
    monkeypatch.setattr(status_routes, "SHOWN_AGENTS", 2)
    for agent in ("Ölsucher 50% & co", "second", "third"):
        client.chat(HELLO, agent=agent, max_tokens=1)
    visit(page, url)
    names, search = page.locator("#agents .name"), page.get_by_label("Search agents")
    expect(page.locator("#agents-note")).to_have_text("The 2 most recent of 3.")
    search.fill("ölsucher 50% &")
    expect(names).to_have_text(["Ölsucher 50% & co"])
    search.fill(".*")
    expect(page.locator("#agents-note")).to_have_text("No agent matches.")
    search.clear()
    page.get_by_role("button", name="Show more").click()
    expect(names).to_have_count(3)
    expect(page.get_by_role("button", name="Show more")).to_be_hidden()
    with as_owner(url) as http:
        refusal = http.get("/v1/dashboard?pages=-1")
    assert refusal.status_code == 400 and "pages must be" in refusal.text


def test_a_turn_is_coloured_by_what_it_lost(page, fresh):
    url, client = fresh
    system = text(400)
    for prompt in (system, system, system[:-100] + text(100, 1), text(400, 2)):
        reply = client.chat(conversation(prompt, "Hello"), agent="drifting", max_tokens=1)
    visit(page, url)
    expect(page.locator("#turns tr")).to_have_count(4)
    for index, colour in enumerate((RED, AMBER, GREY, GREY)):
        expect(page.locator("#turns .why").nth(index)).to_have_css("color", colour)
    lost = page.locator("#turns .lost").all_inner_texts()
    assert int(lost[0]) == reply.cache.lost_tokens > reply.usage.prompt_tokens / 2
    assert lost[2:] == ["0", "0"]


def test_accepted_drafts_are_shown_and_counted(page, saying, tmp_path, monkeypatch):
    # An idle prefill would store the reply in other tokens than this model says it in.
    monkeypatch.setattr(scheduler, "IDLE_AFTER_SECONDS", 3600)
    pieces = ("One", " two", " three", " four", " five", " six", " seven", " eight")
    with serving(saying(*pieces), tmp_path) as url, Client(url) as client:
        say = functools.partial(client.chat, conversation("Count.", "Go"), agent="a", temperature=0)
        said = say(top_logprobs=0).logprobs
        usage = say(logit_bias={said[3].token_id: -100}, max_tokens=8).usage  # which spoils a draft
        assert 0 < usage.accepted_tokens < usage.drafted_tokens
        visit(page, url)
        share = f"{usage.accepted_tokens} of {usage.drafted_tokens}"
        expect(page.locator("#turns .drafts").first).to_have_text(share)
        expect(page.locator("#drafts")).to_contain_text(share)
        counted = metrics(url)
        assert counted["kvmem_accepted_tokens_total",] == usage.accepted_tokens
        assert counted["kvmem_drafted_tokens_total",] == usage.drafted_tokens


def test_refused_and_cancelled_requests_get_a_row(page, tiny, tmp_path):
    model = tiny(max_position_embeddings=20_000)
    with serving(model, tmp_path) as url, Client(url) as client:
        with pytest.raises(ContextLengthError):
            client.chat(conversation("private " * 30_000, "Hello"), agent="wordy")
        body = {"messages": HELLO, "prompt_cache_key": "impatient", **at_least(18_000)}
        with sent(url, COMPLETIONS, body):
            wait_until(lambda: client.stats().running)
        visit(page, url)
        expect(page.locator("#turns .name")).to_have_text(["impatient", "wordy"])
        cancelled, refused = page.locator("#turns tr").all()
        expect(cancelled).to_contain_text(f"Cancelled: POST {COMPLETIONS}")
        expect(refused).to_contain_text("Refused with 400")
        expect(refused.locator(".why")).to_contain_text("too long")
        assert "private" not in page.content()


def test_a_selection_survives_new_and_moving_rows(page, fresh):
    url, client = fresh
    for agent in ("chosen", "other"):
        client.chat(HELLO, agent=agent, max_tokens=1)
    visit(page, url)
    row(page, "chosen").locator(".name bdi").dblclick()
    for order in (["chosen", "other"], ["other", "chosen"]):
        client.chat(HELLO, agent=order[0], max_tokens=1)
        expect(page.locator("#agents .name")).to_have_text(order)
        assert page.evaluate("String(getSelection())") == "chosen"
    reason = page.locator("#turns .why").last
    reason.select_text()
    client.chat(HELLO, agent="third", max_tokens=1)
    expect(page.locator("#turns tr")).to_have_count(5)
    assert page.evaluate("String(getSelection())").strip() == reason.inner_text()


@pytest.mark.slow
def test_a_suspended_server_is_not_shown_as_live(page, tiny, tmp_path):
    with in_process(tiny(), tmp_path) as server:
        page.goto(server.dashboard)
        expect(page.locator("#status")).to_have_text("Live")
        server.send_signal(signal.SIGSTOP)
        expect(page.locator("#status")).to_contain_text("does not answer", timeout=30_000)
        server.send_signal(signal.SIGCONT)
        expect(page.locator("#status")).to_have_text("Live")


@pytest.mark.slow
def test_several_models_are_told_apart(page, tiny, tmp_path):
    first, second = (tmp_path / team / "Tiny" for team in ("team-a", "team-b"))
    for link, model in ((first, tiny()), (second, tiny("qwen3"))):
        link.parent.mkdir()
        link.symlink_to(model)
    models = Models.open([str(first), f"{second}/"], None, cache_dir=tmp_path / "cache")
    with in_thread(models) as url, Client(url, model="team-b/Tiny") as client:
        visit(page, url)
        expect(page.locator("#model")).to_have_text(f"{first} · {second}/ (not loaded)")
        client.chat(HELLO, agent="late", max_tokens=1)
        with pytest.raises(InvalidRequestError):
            client.chat([], agent="careless")
        expect(page.locator("#model")).to_have_text(f"{first} · {second}/")
        expect(page.locator("#turns .name small")).to_have_text(["team-b/Tiny"] * 2)
        copy = try_every_action(page, client, "late")
        expect(row(page, copy)).to_contain_text("team-b/Tiny")
