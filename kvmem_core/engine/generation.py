"""The part of a request that produces text: its sampler, its constraint and its parser."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvmem_core.types import Chunk, FinishReason, Reply, TokenLogprob

if TYPE_CHECKING:
    from kvmem_core.chat.constraint.compiler import Mask
    from kvmem_core.chat.constraint.constraint import Constraint
    from kvmem_core.chat.prompt.prompt import ChatPrompt
    from kvmem_core.chat.reply.parser import ReplyParser
    from kvmem_core.model.sampling import Sample, Sampler


@dataclass
class Generation:
    """The state of one reply while it is generated."""

    prompt: "ChatPrompt"
    parser: "ReplyParser"
    constraint: "Constraint | None"
    sampler: "Sampler"
    max_tokens: int
    count: int = 0
    logprobs: list[TokenLogprob] = field(default_factory=list)

    @property
    def over(self) -> bool:
        looping = bool(self.constraint and self.constraint.looping)
        return self.parser.done or self.count >= self.max_tokens or looping

    def mask(self) -> "Mask | None":
        """Return the tokens that may come next, or None if any may."""
        return self.constraint.mask() if self.constraint else None

    def accept(self, sample: "Sample") -> Chunk | None:
        """Add a sampled token, and return what it adds to the stream."""
        if not sample.finite:
            raise FloatingPointError("the model's logits are not finite")
        self.count += 1
        if logprob := sample.logprob:
            vocabulary = self.prompt.expectation.markup.vocabulary
            pieces = {token: vocabulary.piece(token) for token in (logprob.token_id, *logprob.top)}
            control = logprob.token_id in vocabulary.symbols
            self.logprobs.append(dataclasses.replace(logprob, pieces=pieces, control=control))
        if self.constraint:
            self.constraint.accept(sample.token)
        return self.parser.feed(sample.token)

    def last_chunk(self, reply: Reply) -> Chunk:
        """Finish parsing, and return `reply` in a chunk, with what was generated filled in."""
        parser = self.parser
        options = self.prompt.options
        ended = parser.done
        rest = parser.finish() or Chunk()
        reason: FinishReason = "tool_calls" if parser.tool_calls else "stop"
        schema_error = parser.schema_error() if ended else ""
        usage = dataclasses.replace(
            reply.usage, completion_tokens=self.count, reasoning_tokens=parser.reasoning_tokens
        )
        wants_logprobs = options.top_logprobs is not None
        reply = dataclasses.replace(
            reply,
            text=parser.text,
            reasoning=parser.reasoning,
            tool_calls=list(parser.tool_calls),
            invalid_tool_calls=list(parser.invalid_tool_calls),
            finish_reason=reason if ended and not schema_error else "length",
            schema_error=schema_error,
            stop_string=parser.stop_string if parser.stop_string in options.stop else None,
            usage=usage,
            logprobs=self.logprobs if wants_logprobs else None,
        )
        return dataclasses.replace(rest, reply=reply)
