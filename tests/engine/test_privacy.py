"""What one caller can learn from the cache about another's text."""

import pytest

from kvmem import Engine
from tests.helpers import follow_up
from tests.tiny import ask, conversation, text

SYSTEM = text(150)
STORY = text(200, 1)


def told(reply):
    return reply.usage.cached_tokens, reply.cache.reason, reply.cache.lost_tokens


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
@pytest.mark.parametrize("agent", [None, "support"])
def test_end_users_share_the_system_prompt_alone(tiny, tmp_path, architecture, agent):
    messages = conversation(SYSTEM, STORY)
    with Engine(tiny(architecture), cache_dir=tmp_path) as engine:
        system = engine.count_tokens(conversation(SYSTEM, ""))
        first = ask(engine, messages, agent=agent, user="one")
        second = ask(engine, messages, agent=agent, user="two")
        assert first.cache.agent != second.cache.agent
        assert system - 64 < second.usage.cached_tokens < system
        assert ask(engine, messages, agent=agent).usage.cached_tokens < system
    with Engine(tiny(architecture), cache_dir=tmp_path) as engine:
        later = ask(engine, follow_up(messages, first, "and?"), agent=agent, user="one")
        assert later.cache.agent == first.cache.agent and later.cache.match == "extend"
        assert later.usage.cached_tokens >= first.usage.prompt_tokens


def test_a_salt_shares_nothing(tiny, tmp_path):
    messages = conversation(SYSTEM, STORY)
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        counts = [
            ask(engine, messages, cache_salt=salt, user=user).usage.cached_tokens
            for salt, user in [(None, None), ("a", None), ("b", None), ("b", "one"), ("b", None)]
        ]
        assert counts == [0, 0, 0, 128, engine.count_tokens(messages) - 1]


def test_an_end_users_cache_survives_an_export_and_a_rebuild(tiny, tmp_path):
    messages = conversation(SYSTEM, STORY)
    with Engine(tiny(), cache_dir=tmp_path / "a") as engine:
        first = ask(engine, messages, agent="support", user="one")
        engine.agents.export(first.cache.agent, tmp_path / "export")
    with Engine(tiny(), cache_dir=tmp_path / "b") as engine:
        engine.agents.import_(tmp_path / "export")
        again = ask(engine, messages, agent="support", user="one")
        assert again.usage.cached_tokens >= 320
    with Engine(tiny(), cache_dir=tmp_path / "a", kv_bits=8) as engine:
        engine.agents.rebuild(first.cache.agent)
        assert ask(engine, messages, agent="other").usage.cached_tokens == 128
        assert ask(engine, messages, agent="support", user="one").usage.cached_tokens >= 320


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_default_id_does_not_tell_where_two_conversations_part(tiny, tmp_path, architecture):
    def probe(secret, guess):
        with Engine(tiny(architecture), disk_budget=0) as engine:
            ask(engine, conversation(text(120), *secret))
            return told(ask(engine, conversation(text(120), *guess)))

    guess = ["pin 739100"]
    assert probe(["pin 739104"], guess) == probe(["pin 152866 and more"], guess)
    guess = ["pin?", "739104", "thanks"]
    assert probe(["pin?", "739104", "ok"], guess) == probe(["pin?", "152866", "ok"], guess)


def test_a_default_id_holds_no_text(tiny):
    with Engine(tiny(), disk_budget=0) as engine:
        reply = ask(engine, [{"role": "user", "content": "hunter2"}], user="me@example.com")
    assert "hunter2" not in reply.cache.agent and "example" not in reply.cache.agent
