"""Tools and schemas with few possible values, so that even a random model completes them."""

import functools
import operator
from typing import Literal

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import tool
from pydantic import BaseModel, ConfigDict

PAGE = 64


@tool
def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Today's weather in a city."""
    return f"Rain in {city}."


class Verdict(BaseModel):
    """Whether to go out."""

    model_config = ConfigDict(extra="forbid")

    go: bool
    wear: Literal["coat", "shirt"]


class Recorder(BaseCallbackHandler):
    """Every reply of a run, those of middleware and sub-agents included."""

    def __init__(self):
        self.replies = []

    def on_llm_end(self, response, **kwargs):
        self.replies.append(response.generations[0][0].message)

    @property
    def agents(self):
        return [agent(reply) for reply in self.replies]


def agent(reply):
    return reply.response_metadata["kvmem"]["agent"]


def reused(reply):
    return reply.usage_metadata["input_token_details"]["cache_read"]


def prompt_tokens(reply):
    return reply.usage_metadata["input_tokens"]


def joined(chunks):
    return functools.reduce(operator.add, chunks)
