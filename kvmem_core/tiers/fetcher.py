"""Asking the shared tier for a turn's history, while the worker goes on decoding."""

import functools
from collections.abc import Callable
from concurrent.futures import Future

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import common_length
from kvmem_core.cache.messages import common_messages, stable_messages
from kvmem_core.cache.prefix import Hit
from kvmem_core.cache.spec import PAGE, CacheSpec
from kvmem_core.remote.download import Fetch
from kvmem_core.remote.tier import SharedTier
from kvmem_core.store.models import ModelRecord
from kvmem_core.threads import Background, Post
from kvmem_core.tiers.agent import ResidentAgent
from kvmem_core.tiers.turn import Turn

_FETCHES = 4  # agents at once


class Fetcher:
    """`on_arrival` gets each turn that has waited. The store may have more for it by then."""

    def __init__(
        self,
        shared: SharedTier,
        spec: CacheSpec,
        tag: str,
        model: ModelRecord,
        post: Post,
        on_arrival: Callable[[Turn], None],
    ) -> None:
        self._shared = shared
        self._spec = spec
        self._tag = tag
        self._model = model
        self._on_arrival = on_arrival
        self._threads = Background("kvmem-fetch", _FETCHES, post)
        self._waiting: dict[ResidentAgent, list[Turn]] = {}  # the first is the one that asked

    def close(self) -> None:
        self._threads.close(wait=False)

    def delays(self, turn: Turn, branches: list[Branch], hit: Hit) -> bool:
        """Whether the turn now waits for the shared tier. It asks at most once."""
        agent = turn.agent
        if turn in self._waiting.get(agent, ()):
            return True
        if turn.asked_shared_tier or turn.cache or turn.background or hit.position >= turn.limit:
            return False
        if agent.erased or any(_holds_history(branch, turn, hit) for branch in branches):
            return False
        if agent not in self._waiting:  # else that fetch may bring what this turn needs too
            turn.asked_shared_tier = True
            fetch = Fetch(
                spec=self._spec,
                tag=self._tag,
                salt=turn.lookup.salt,
                agent_salt=agent.own_salt,
                tokens=turn.prompt.tokens,
                fences=turn.fences,
                limit=turn.limit,
                checkpoints=turn.checkpoints,
                local=hit,
                newcomer=not agent.branches,
                wanted=lambda: not agent.erased,
            )
            task = functools.partial(self._shared.fetch, agent.name, self._model, fetch)
            self._threads.submit(task, functools.partial(self._arrived, agent, fetch))
        self._waiting.setdefault(agent, []).append(turn)
        return True

    def _arrived(self, agent: ResidentAgent, fetch: Fetch, _: "Future[None]") -> None:
        turns = self._waiting.pop(agent)
        turns[0].fetch_problem = fetch.problem
        for turn in turns:
            turn.fetched |= fetch.keys
            self._on_arrival(turn)


def _holds_history(branch: Branch, turn: Turn, hit: Hit) -> bool:
    """Whether the prompt's last reply was made here, and what led to it is still here."""
    roles = [message["role"] for message in turn.messages]
    last_reply = max((index for index, role in enumerate(roles) if role == "assistant"), default=0)
    common = common_length(branch.tokens, turn.prompt.tokens)
    if len(branch.messages) < last_reply or hit.position <= min(common, branch.stem) - PAGE:
        return False
    if common >= branch.stem:
        return True
    earlier = stable_messages(turn.messages, turn.rendering)[:last_reply]
    return last_reply > 0 and common_messages(branch.stable_messages, earlier) == last_reply
