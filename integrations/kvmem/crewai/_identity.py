"""Which agent is calling, also where CrewAI does not say."""

import re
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


def caller(messages: Sequence[Mapping[str, Any]], agent: Any, task: Any) -> str | None:
    """Return the name for the cache id, which is as a rule the agent's role."""
    first = str(messages[0].get("content")) if messages else ""
    if first == I18N_DEFAULT.slice("summarizer_system_message"):
        return "summarizer"  # a long history's many chunks are not the agent's conversations
    agent = agent or getattr(task, "agent", None)
    with _lock:
        if agent is None:
            # A forced last answer repeats the agent's prompt. A conversion runs inside its task.
            return _roles.get(hash(first)) or _roles.get(get_current_task_id())
        role = role_of(agent)
        for key in (hash(first), str(getattr(task, "id", ""))):
            _roles[key] = role
            _roles.move_to_end(key)
        while len(_roles) > _REMEMBERED:
            _roles.popitem(last=False)
        return role


def role_of(agent: Any) -> str:
    """Return the role as a template. The inputs are the user's text, and stay out of an id."""
    role = getattr(agent, "_original_role", None) or agent.role
    # A checkpoint keeps only the filled-in role, so there the inputs are taken out again.
    inputs = getattr(getattr(agent, "crew", None), "checkpoint_inputs", None) or {}
    names = {str(value): name for name, value in inputs.items() if str(value).strip()}
    if not names or "{" in role:
        return role
    values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{values})(?!\w)", lambda match: f"{{{names[match[0]]}}}", role)
