"""What needs no cluster: the options, the routing keys, and answers when a replica is lost."""

import json
import subprocess
import sys

import pytest

from kvmem import Engine, EngineClosedError, InvalidRequestError
from kvmem_core.server.replicas.affinity import routing_key
from kvmem_core.server.replicas.merge import merged
from kvmem_core.server.replicas.relay import Answer
from kvmem_core.server.replicas.settings import Settings
from tests.server.samples import COMPLETIONS, HELLO, ODD_NAMES
from tests.tiny import conversation

DELETE = "POST /v1/agents/delete"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("KVMEM_MODEL", "KVMEM_API_KEY", "KVMEM_API_KEY_FILE"):
        monkeypatch.delenv(name, raising=False)


def key(path, session=None, **fields):
    return routing_key(path, fields, session, "default")


def answer(body, status=200):
    return Answer("replica", status, json.dumps(body).encode())


def test_only_kvmem_ray_needs_ray():
    code = "import sys; sys.modules['ray'] = None\n"
    code += "import kvmem_core.cli.serve, kvmem_core.server.replicas.front; import kvmem.ray"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[ray]"' in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"num_replica": 2}, "did you mean 'num_replicas'"),
        ({"memory_budgt": "1GiB"}, "did you mean 'memory_budget'"),
        ({"kv_bits": "5"}, "kv_bits must be one of"),
        ({"num_replicas": "two"}, "num_replicas must be a whole number"),
        ({"num_gpus": -1}, "num_gpus must be at least 0"),
        ({"max_requests": 2000}, "max_requests must be between"),
        ({"model": None}, "give model"),
        ({"api_key": 1234}, "api_key must be a string"),
        ({"api_key_file": "/nowhere/keys"}, "cannot read the keys"),
        ({"allow_host": "kvmem.example"}, "needs an API key"),
    ],
)
def test_a_wrong_option_is_an_error(args, message):
    with pytest.raises(InvalidRequestError, match=message):
        Settings.parse({"model": "any"} | args)


def test_options_may_be_text_as_on_a_command_line():
    given = {"model": "any", "num_replicas": "3", "num_gpus": "0.5", "api_key": "one,two:team"}
    settings = Settings.parse(given)
    assert (settings.num_replicas, settings.num_gpus) == (3, 0.5)
    assert len(settings.access.keys) == 2 and settings.access.namespaces == {"team"}


def test_any_address_but_loopback_needs_a_key():
    with pytest.raises(InvalidRequestError, match="needs an API key"):
        Settings.parse({"model": "any"}).access.listening_on("0.0.0.0")
    assert Settings.parse({"model": "any", "api_key": "k"}).access.listening_on("::").hosts is None


@pytest.mark.parametrize("name", ODD_NAMES)
def test_an_agent_has_one_key_on_every_route(name):
    keys = {
        key(COMPLETIONS, "ignored", prompt_cache_key=name, messages=HELLO),
        key(COMPLETIONS, name.encode().decode("latin-1"), prompt_cache_key=None, messages=HELLO),
        key("/v1/engine/stream", "ignored", agent=name, messages=HELLO),
        key("/v1/agents/prefetch", id=name, namespace="default"),
        key("/v1/responses", prompt_cache_key=name, input="Hello"),
        key("/v1/messages", name.encode().decode("latin-1"), messages=HELLO),
    }
    assert len(keys) == 1
    assert key("/v1/agents/prefetch", id=name, namespace="other") not in keys


@pytest.mark.parametrize("scope", [{}, {"user": "ann"}, {"cache_salt": "pepper"}])
def test_an_unnamed_agent_is_routed_by_the_id_that_the_engine_gives_it(tiny, scope):
    def system(ticket):
        return f"Be brief. Ticket {ticket}."

    options = {"volatile": r"Ticket \d+", **scope}
    with Engine(tiny(), disk_budget=0) as engine:
        id = engine.chat(conversation(system(0), "Hi"), max_tokens=1, **options).cache.agent
    anthropic = {k: v for k, v in options.items() if k != "user"}
    anthropic["metadata"] = {"user_id": scope.get("user")}
    blocks = [{"role": "developer", "content": [{"type": "text", "text": system(1)}]}]
    keys = {
        key("/v1/engine/chat", messages=blocks, **options),
        key(COMPLETIONS, messages=conversation(system(2), "Hello"), **options),
        key("/v1/responses", instructions=system(3), input="Hello", **options),
        key("/v1/messages", system=system(4), messages=HELLO[1:], **anthropic),
    }
    assert keys == {key("/v1/agents/prefetch", id=id)}
    assert key(COMPLETIONS, messages=HELLO, **options) not in keys


@pytest.mark.parametrize("messages", [None, 3, [], [3], [{"role": "robot"}], {"a": 1}])
def test_wrong_messages_are_left_for_a_replica_to_refuse(messages):
    assert key(COMPLETIONS, messages=messages) == ""


def test_a_delete_succeeds_only_if_it_reached_every_replica():
    done, unknown, broken = answer({}), answer({"error": 1}, 404), answer({"error": 2}, 507)
    assert merged(DELETE, [unknown, done]).status_code == 200
    assert merged(DELETE, [unknown, unknown]).status_code == 404
    assert merged(DELETE, [done, broken]).status_code == 507
    with pytest.raises(EngineClosedError, match="1 of 2 replicas"):
        merged(DELETE, [done, None])


def test_a_read_makes_do_with_the_replicas_that_answer():
    def overview(time, tier):
        agent = {"namespace": "n", "id": "moved", "last_used": time, "memory_bytes": 0}
        parts = {"stats": {"running": time}, "tiers": {tier: 1}, "turns": [{"time": time}]}
        return answer({"model": "m", "agents": [agent | {"tier": tier}]} | parts)

    answers = [overview(1, "cold"), None, overview(2, "hot")]
    whole = json.loads(merged("GET /v1/dashboard", answers).body)
    assert [agent["tier"] for agent in whole["agents"]] == ["hot"]
    assert (whole["stats"], whole["turns"]) == ({"running": 3}, [{"time": 2}, {"time": 1}])
