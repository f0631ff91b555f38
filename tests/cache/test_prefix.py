"""The prefix index, with no model."""

import numpy as np
import pytest

from kvmem_core.cache import keys
from kvmem_core.cache.branch import Branch, message_digests
from kvmem_core.cache.keys import Chain, Fence
from kvmem_core.cache.naming import Name
from kvmem_core.cache.prefix import longest_prefix
from kvmem_core.cache.spec import PAGE
from tests.cache.fake import DENSE, RECURRENT, WINDOWED

TOKENS = np.arange(1000, dtype=np.int32)
NAME = Name("default", "a")


def stored(spec, length, checkpoints=()):
    chain, entries = Chain(b"root", TOKENS[:length]), {}
    for position in (*checkpoints, length):
        entries |= chain.entries(spec, position)
    return Branch(NAME, "tag", "", chain.tokens, length, checkpoints, entries, [], {}, 0)


def resumes_at(spec, branch, common, *, own=True, without=(), root=b"root"):
    chain = Chain(root, np.concatenate([TOKENS[:common], -TOKENS[1:51]]))
    keys = {key for key, end in branch.entries.items() if end not in without}
    hit = longest_prefix(spec, chain, len(chain) - 1, [branch] * own, (), keys.intersection)
    assert hit.entries.keys() <= keys
    return hit.position


@pytest.mark.parametrize(
    "common, own, expected",
    [
        (300, False, 300),  # anyone finds a partial page that ends inside its prompt
        (290, True, 290),  # an exact page can be cut anywhere, by its owner
        (290, False, 256),
        (250, True, 192),  # a packed one cannot
        (30, True, 30),  # the first page is exact
        (0, True, 0),
    ],
)
def test_a_dense_model_resumes_at_any_page(common, own, expected):
    assert resumes_at(DENSE, stored(DENSE, 300), common, own=own) == expected


def test_a_missing_page_ends_the_prefix():
    assert resumes_at(DENSE, stored(DENSE, 300), 300, without=[192]) == 128


def test_another_root_shares_nothing():
    assert resumes_at(DENSE, stored(DENSE, 300), 300, root=b"other") == 0


@pytest.mark.parametrize("common, expected", [(600, 600), (599, 130), (130, 130), (129, 0)])
def test_a_recurrent_model_resumes_only_at_a_checkpoint(common, expected):
    assert resumes_at(RECURRENT, stored(RECURRENT, 600, (130,)), common) == expected


@pytest.mark.parametrize("common, expected", [(590, 590), (500, 256), (200, 0)])
def test_a_window_resumes_only_where_its_pages_were_kept(common, expected):
    assert resumes_at(WINDOWED, stored(WINDOWED, 600, (256,)), common) == expected


def test_digests_follow_the_messages_up_to_the_reply():
    def digests(*texts, name=NAME):
        roles = ["user", "assistant"] * 2
        pairs = zip(roles, texts, strict=False)
        return message_digests(name, "tag", [{"role": r, "content": t} for r, t in pairs], {})

    assert digests("a", "b") == digests("a") == digests("a", "b", "c")[:1]
    assert digests("a", "b", "c")[2] != digests("a", "x", "c")[2]
    assert digests("a") != digests("a", name=Name("other", "a"))


@pytest.mark.parametrize("seed", range(40))
def test_borrowed_ids_are_those_that_hashing_gives(seed):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(-1, 300, 7 * PAGE + 9, dtype=np.int32)
    edited = tokens[: rng.integers(PAGE, len(tokens))].copy()
    edited[rng.integers(len(edited)) :] += rng.integers(2)

    def chain(tokens):
        fences = [Fence(int(rng.integers(4)) * PAGE + 63, "user")] if rng.random() < 0.3 else []
        return b"a" if rng.random() < 0.9 else b"b", tokens, tuple(fences)

    other, arguments = Chain(*chain(edited)), chain(tokens)
    other.page_keys(0, 0, rng.integers(len(edited) // PAGE + 1))
    borrowing, hashing = Chain(*arguments), Chain(*arguments)
    borrowing.borrow(other)
    for part in (0, 1):
        assert borrowing.page_keys(part, 0, 7) == hashing.page_keys(part, 0, 7)


def test_a_chain_that_borrows_hashes_only_its_new_pages(monkeypatch):
    tokens = np.arange(9 * PAGE, dtype=np.int32)
    earlier, later = Chain(b"root", tokens[: 7 * PAGE + 5]), Chain(b"root", tokens)
    earlier.page_keys(0, 0, 7)
    hashed, digest = [], keys._digest
    monkeypatch.setattr(keys, "_digest", lambda *args: hashed.append(args) or digest(*args))
    later.borrow(earlier)
    later.page_keys(0, 0, 9)
    assert len(hashed) == 2
