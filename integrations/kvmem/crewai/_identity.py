"""Which agent is calling, also where CrewAI does not say."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from crewai.context import get_current_task_id
from crewai.utilities.i18n import I18N_DEFAULT

_REMEMBERED = 4096

# Roles by task id and by first message. It belongs to the process, because CrewAI copies LLMs.
_roles: OrderedDict[Hashable, str] = OrderedDict()
_lock = threading.Lock()


def caller(messages: Sequence[Mapping[str, Any]], agent: Any, task: Any) -> list[str]:
    """The parts of the cache id."""
    first = str(messages[0].get("content")) if messages else ""
    if first == I18N_DEFAULT.slice("summarizer_system_message"):
        return ["summarizer"]  # a long history's many chunks would push out the agent's branches
    agent = agent or getattr(task, "agent", None)
    with _lock:
        if agent is None:
            # A forced last answer repeats the agent's prompt. A conversion runs inside its task.
            role = _roles.get(hash(first)) or _roles.get(get_current_task_id())
            return [role] if role else []
        # The role before interpolation, so that other inputs do not make other agents.
        role = getattr(agent, "_original_role", None) or agent.role
        for key in (hash(first), str(getattr(task, "id", ""))):
            _roles[key] = role
            _roles.move_to_end(key)
        while len(_roles) > _REMEMBERED:
            _roles.popitem(last=False)
        return [role]
