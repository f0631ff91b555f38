"""`Prompt`: what the cache knows a prompt by, what the model reads, and at which positions."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

from kvmem_core.cache.keys import Tokens, image_pages
from kvmem_core.cache.spec import PAGE

# The layers in which the tokens of an image also see its later tokens.
BothWays = Literal["all", "windowed"] | None


@dataclass(frozen=True)
class Placeholder:
    """A run of tokens that stands for something other than text, such as an image.

    Its ids in `Prompt.tokens` must be negative, so that they never equal text. They must be
    derived from its content and from these fields, since the cache goes by them alone.
    """

    start: int
    end: int
    input_id: int  # what the model is fed for each of its tokens
    positions: int  # how far it moves the position of what follows
    grid: tuple[int, int] = (1, 1)  # its tokens, in rows and columns
    source: Any = field(default=None, compare=False)  # where the tower gets its pixels
    both_ways: BothWays = None


@dataclass
class Prompt:
    """`tokens` is the identity: cache keys hash it, prefixes are compared by it, and it is stored.

    For text, each token is also the model's input, and its index is its position. Placeholders
    make these differ. The methods take an index into `tokens`, or into the reply that follows.
    """

    tokens: Tokens
    placeholders: tuple[Placeholder, ...] = field(default=(), kw_only=True)  # in order

    @property
    def text_tokens(self) -> Tokens:
        """The tokens outside the placeholders."""
        return self.tokens[self.tokens >= 0] if self.placeholders else self.tokens

    @functools.cached_property
    def image_pages(self) -> int:
        """How many pages have tokens of a placeholder. They may take more memory than text's."""
        return image_pages(self.tokens) if self.placeholders else 0

    def inputs(self, start: int, tokens: Tokens) -> Tokens:
        """Return what the model is fed for `tokens`, which stand at `start`."""
        if not self.placeholders:
            return tokens
        inputs = tokens.copy()
        for each in self.placeholders:
            inputs[max(0, each.start - start) : max(0, each.end - start)] = each.input_id
        return inputs

    def shift(self, index: int) -> int:
        """Return a token's position minus its index."""
        return sum(p.positions - (p.end - p.start) for p in self.placeholders if p.end <= index)

    def run_length(self, start: int, wanted: int) -> int:
        """Return how many tokens to feed from `start` in one chunk, given the length wanted.

        A chunk's positions are consecutive. A placeholder that attends both ways is a chunk of
        its own, however long it is. That chunk may start inside it, where the rest is cached.
        """
        for each in self.placeholders:
            if each.end <= start:
                continue
            if each.both_ways:
                return each.end - start if each.start <= start else min(wanted, each.start - start)
            if each.positions != each.end - each.start:
                return min(wanted, each.end - start)
        return wanted

    def longest_chunk(self, usual: int) -> int:
        """Return how many tokens' worth of pages a chunk may write, if most write `usual`."""
        whole = [each for each in self.placeholders if each.both_ways]
        spans = [-(-each.end // PAGE) - each.start // PAGE for each in whole]
        return max([usual, *(PAGE * pages for pages in spans)])
