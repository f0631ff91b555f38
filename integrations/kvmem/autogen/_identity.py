"""Which agent is calling. AutoGen passes a model client no name."""

import inspect
from collections.abc import Sequence

from autogen_agentchat.base import ChatAgent
from autogen_core import MessageHandlerContext
from autogen_core.models import AssistantMessage, LLMMessage

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def caller(messages: Sequence[LLMMessage]) -> list[str]:
    """Return the parts of the cache id. This reads the stack, so call it in the caller's task."""
    return _awaiting_agent() or _handler() or _last_speaker(messages)


def _awaiting_agent() -> list[str]:
    """Name the innermost agent whose method is awaiting this call.

    Nothing else names a lone agent on its first turn, or the child of an AgentTool, for which
    the runtime reports the parent. A task's stack holds its own awaits only, so agents that
    run at the same time cannot be confused.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_code.co_flags & _ASYNC:
        frame = frame.f_back
    while frame and frame.f_code.co_flags & _ASYNC:  # beyond these lies the event loop
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, ChatAgent):
                return [owner.name]
        frame = frame.f_back
    return []


def _handler() -> list[str]:
    """Name the runtime's current agent: a team's manager, or one written on autogen-core."""
    try:
        agent = MessageHandlerContext.agent_id()
    except RuntimeError:
        return []
    # A team adds its uuid to each type and uses it as the key. It is new in every run.
    name = agent.type.removesuffix(f"_{agent.key}")
    in_team = name != agent.type
    return [name] if in_team or agent.key == "default" else [name, agent.key]


def _last_speaker(messages: Sequence[LLMMessage]) -> list[str]:
    speakers = [message.source for message in messages if isinstance(message, AssistantMessage)]
    return speakers[-1:]
