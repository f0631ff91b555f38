"""The dashboard in Chromium, in front of two replicas that each have their own folder."""

import importlib.util

import httpx
import pytest
from playwright.sync_api import expect

from kvmem import Client, InvalidRequestError
from tests.remote.s3 import free_ports
from tests.replicas.cluster import CPUS, Cluster
from tests.server import browser
from tests.server.samples import HELLO, metrics
from tests.tiny import conversation, text

pytestmark = [
    pytest.mark.slow,
    browser.needs_chromium,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra"),
]


def test_it_lists_searches_and_changes_the_agents_of_every_replica(tiny, tmp_path):
    args = {"model": tiny(), "num_replicas": CPUS}
    with (
        Cluster(tmp_path, *free_ports(1), args, {}) as cluster,
        Client(cluster.url) as client,
        browser.chromium() as chromium,
        browser.tab(chromium) as page,
    ):
        # Ray draws the replicas' places on its ring by lot.
        names, first_of_replica = [], {}
        while len(first_of_replica) < CPUS:
            names.append(name := f"agent-{len(names):02}")
            client.chat(conversation(text(200, name), "Hello"), agent=name, max_tokens=1)
            for sample in metrics(cluster.url):
                if sample[0] == "kvmem_turns_total":
                    [replica] = set(sample[1:]) - {"none", "memory", "miss", "diverge"}
                    first_of_replica.setdefault(replica, name)
        with pytest.raises(InvalidRequestError):
            client.chat([*HELLO, {"role": "nobody"}], agent="careless")

        for path in ("/v1/agents", "/v1/dashboard"):
            assert httpx.get(cluster.url + path, trust_env=False).status_code == 401
        browser.visit(page, cluster.url)
        expect(page.locator("#agents .name")).to_have_text(names[::-1])
        expect(page.locator("#turns .name")).to_have_text(["careless", *names[::-1]])
        for name in first_of_replica.values():
            page.get_by_label("Search agents").fill(name)
            expect(page.locator("#agents .name")).to_have_text([name])
            copy = browser.try_every_action(page, client, name)
            # A copy lies beside its original, which may not be where its own name is routed.
            for _ in range(3):
                browser.act(page, copy, "Fork", new_id=(copy := f"{copy}I"))
                expect(browser.row(page, copy)).to_be_visible()
