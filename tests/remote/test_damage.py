"""A shared tier that is damaged, slow, gone or newer costs a recompute, and heals."""

import copy
import random
import threading

import pytest

from kvmem_core.errors import DamageError
from kvmem_core.remote import bucket, entry, trouble, upload
from tests.helpers import ROUNDING, check, page_files
from tests.remote.helpers import Tap, entries, objects, turn, until, warnings
from tests.tiny import ask, conversation, text


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def swap(folder):
    first, second = page_files(folder)[:2]
    second.write_bytes(first.read_bytes())


DAMAGE = {
    "a page": lambda folder: flip(page_files(folder)[0], -100),
    "a header": lambda folder: flip(page_files(folder)[-1], 40),
    "all cut short": lambda folder: [
        p.write_bytes(p.read_bytes()[:-9]) for p in page_files(folder)
    ],
    "a file missing": lambda folder: page_files(folder)[0].unlink(),
    "another file": swap,
    "the entry": lambda folder: flip(entries(folder)[0], 200),
}


@pytest.mark.parametrize(
    ("model_type", "damage"), [*(("llama", name) for name in DAMAGE), ("lfm2", "a page")]
)
def test_damage_costs_a_recompute_and_heals(
    machine, tiny, stock, shared, caplog, model_type, damage
):
    a, b, c = (machine(model=tiny(model_type), kv_bits=16) for _ in range(3))
    first, messages = turn(a)
    DAMAGE[damage](shared)
    reply, later = turn(b, messages)
    assert stock(tiny(model_type)).error(messages, reply) < ROUNDING
    assert reply.usage.cached_tokens < first.usage.prompt_tokens
    healed = ask(c, later, agent="a")
    assert healed.cache.source == "remote"
    assert healed.usage.cached_tokens >= reply.usage.prompt_tokens
    assert stock(tiny(model_type)).error(later, healed) < ROUNDING
    (warning,) = warnings(caplog)
    assert "is damaged" in warning
    check(b)


def mutated(value, rng):
    """With one value, at any depth, replaced or removed."""
    value = parent = copy.deepcopy(value)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85):
            break
        parent = parent[key]
    odd = [None, True, -1, 0, 1, 64, 255, 2**70, 0.5, float("nan"), "", "../x", "\ud800", [], {}]
    if rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = rng.choice([*odd, [[]], [1], {"role": 1}])
    return value


def test_the_entry_parser_raises_only_its_own_error(machine, shared):
    turn(machine())
    data, rng, accepted = entries(shared)[0].read_bytes(), random.Random(0), 0
    for _ in range(300):
        changed = bytearray(data)
        changed[rng.randrange(len(data))] ^= rng.randrange(1, 256)
        for broken in (changed, data[: rng.randrange(len(data))]):
            with pytest.raises(DamageError):
                entry.decode(memoryview(broken))
    stored = entry.unseal(data)
    for _ in range(1000):  # these have a right checksum
        try:
            entry.decode(entry.encode(entry.decode(entry.seal(mutated(stored, rng)))))
            accepted += 1
        except DamageError:
            pass
    assert 0 < accepted < 500


def test_an_entry_that_lies_never_changes_a_reply(machine, tiny, stock, shared):
    _, messages = turn(machine(kv_bits=16, share_prefixes=False), conversation(text(130), "Go."))
    (path,) = entries(shared)
    stored, rng, sources = entry.unseal(path.read_bytes()), random.Random(1), set()
    engine = machine(kv_bits=16, share_prefixes=False)
    tier, engine._worker.shared, engine._worker.store.upload_to = engine._worker.shared, None, None
    try:  # without its tier, the engine deletes only here
        for _ in range(15):
            path.write_bytes(entry.seal(stored | mutated({"branches": stored["branches"]}, rng)))
            reply = ask(engine, messages, agent="a", max_tokens=1)
            assert stock(tiny()).error(messages, reply) < ROUNDING
            sources.add(reply.cache.source)
            engine.agents.delete("a")
            tier.trouble.bad_files.clear()
    finally:
        engine._worker.shared = tier
    assert sources == {"remote", "none"}


def test_a_newer_format_is_left_untouched(machine, shared, caplog, monkeypatch):
    _, messages = turn(machine())
    entries(shared)[0].write_bytes(entry.seal({"unknown": "layout"}, version=2))
    before = {path: path.read_bytes() for path in objects(shared)}
    engine = machine()
    reply, _ = turn(engine, messages)
    assert reply.cache.source == "none" and "newer format" in reply.cache.reason
    monkeypatch.setattr("kvmem_core.remote.garbage.GRACE_SECONDS", -10)
    assert engine._worker.shared.collect_garbage(0) == 0
    assert {path: path.read_bytes() for path in objects(shared)} == before
    assert engine.stats().pending_uploads == 0
    (warning,) = warnings(caplog)
    assert "format 2" in warning


def test_uploads_outlive_an_outage_and_their_process(machine, shared, tmp_path, caplog):
    engine = machine("a")
    shared.rename(tmp_path / "away")
    _, messages = turn(engine)
    assert engine.stats().pending_uploads == 1
    engine.close()
    assert not shared.exists()  # nothing was written below the lost mount
    (tmp_path / "away").rename(shared)
    engine = machine("a")
    until(lambda: not engine.stats().pending_uploads)
    assert ask(machine(), messages, agent="a").cache.source == "remote"
    assert len(warnings(caplog)) == 1


def test_a_late_upload_does_not_replace_later_turns(machine, shared):
    a, b = machine(), machine()
    tap = Tap(a, lambda *_: 1 / 0)
    _, messages = turn(a)
    _, messages = turn(b, messages)
    before = entries(shared)[0].read_bytes()
    tap.before = lambda *_: None
    a.flush()
    assert not a.stats().pending_uploads and entries(shared)[0].read_bytes() == before


def test_no_entry_appears_without_its_files_and_reads_go_on(machine, shared):
    _, messages = turn(machine())
    engine = machine()
    Tap(engine, lambda method, path: method == "put" and ".safe" in path and 1 / 0)
    turn(engine, conversation(text(100, 1), "Go."), "b")
    assert len(entries(shared)) == 1 and engine.stats().pending_uploads == 1
    assert ask(engine, messages, agent="a").cache.source == "remote"


def test_slow_pages_are_waited_for_once_and_tried_again_later(machine, monkeypatch, caplog):
    monkeypatch.setattr(upload, "FILE_BYTES", 1)
    a, b, go_on = machine(), machine(), threading.Event()
    histories = [turn(a, conversation(text(700, n), "Go."), str(n))[1] for n in range(3)]

    def stall(method, path):
        if method == "get" and ".safe" in path and not go_on.is_set():
            go_on.wait(60)

    tap = Tap(b, stall)
    with monkeypatch.context() as patch:
        patch.setattr(bucket, "PATIENCE_SECONDS", 0.5)
        patch.setattr(trouble, "_REST", 1e6)
        assert ask(b, histories[0], agent="0").cache.source == "none"
    until(lambda: b._worker.shared.trouble.reachable)  # it answers everything but pages
    asked = [path for method, path in tap.calls if method == "get" and ".safe" in path]
    assert len(asked) > 1  # in parallel
    go_on.set()
    assert ask(b, histories[1], agent="1").cache.source == "none"
    b._worker.shared.trouble._resting_until = 0
    assert ask(b, histories[2], agent="2").cache.source == "remote"
    assert len(warnings(caplog)) == 1


def test_a_small_disk_takes_no_more_than_its_budget(machine, tiny, stock):
    _, messages = turn(machine(kv_bits=16))
    engine = machine(kv_bits=16, disk_budget="300KiB")
    reply = ask(engine, messages, agent="a")
    assert "disk_budget" in reply.cache.reason
    assert stock(tiny()).error(messages, reply) < ROUNDING
    assert engine.stats().disk_bytes <= 300 << 10
