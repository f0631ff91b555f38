"""Drives a constraint and a parser with no model."""

import re
from functools import cache

import numpy as np

from tests.chat.families import check_deltas, family, user

ASK = [user("?")]


@cache
def _pieces(name):
    pieces = family(name).format._vocabulary.pieces()
    return pieces, {piece: token for token, piece in enumerate(pieces)}


class Run:
    """A constraint and a parser, fed as the engine feeds them."""

    def __init__(self, name, **options):
        self.model = family(name)
        self.prompt = self.model.prompt(ASK, **options)
        self.constraint = self.model.format.constraint(self.prompt)
        self.parser = self.model.format.parser(self.prompt)
        self.pieces, self.by_piece = _pieces(name)
        self.controls = re.compile(self.model.format._vocabulary.control_pattern.pattern.encode())
        self.chunks = []

    def allowed(self):
        mask = self.constraint.mask()
        return np.arange(len(self.pieces)) if mask is None else np.flatnonzero(mask)

    def take(self, token):
        self.constraint.accept(int(token))
        self.chunks.append(self.parser.feed(int(token)))

    def write(self, text):
        """Spells the text in the longest tokens allowed. Returns the part that was refused."""
        rest = text.encode()
        while rest:
            mask = self.constraint.mask()
            control = self.controls.search(rest, 1)
            longest = min(control.start() if control else len(rest), 32)
            known = (self.by_piece.get(rest[:n]) for n in range(longest, 0, -1))
            token = next((t for t in known if t is not None and (mask is None or mask[t])), None)
            if token is None:
                break
            self.take(token)
            rest = rest[len(self.pieces[token]) :]
        return rest.decode()

    def may_end(self):
        return self.model.tokenizer.eos_token_id in self.allowed()

    def must_end(self):
        texts = {
            self.pieces[t] for t in self.allowed() if t not in self.model.format._markup.end_tokens
        }
        return self.may_end() and texts <= {b"\n"}

    def end(self):
        assert self.may_end()
        self.take(self.model.tokenizer.eos_token_id)
        self.chunks.append(self.parser.finish())
        check_deltas(self.parser, filter(None, self.chunks))
        return self.parser

    def wander(self, rng):
        """Random allowed tokens, with a taste for those that close something."""
        closers = [
            t for t, p in enumerate(self.pieces) if p[:1] in b"'\"]},<)" or p.startswith(b"[T")
        ]
        for _ in range(1500):
            allowed = self.allowed()
            if self.parser.done:
                self.parser.finish()
                return self.parser
            closing = np.intersect1d(allowed, closers)
            self.take(rng.choice(closing if len(closing) and rng.random() < 0.7 else allowed))
        raise AssertionError("the reply never ended")
