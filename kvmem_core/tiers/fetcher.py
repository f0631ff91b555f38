"""Asking the shared tier for a turn's history, while the worker goes on decoding."""

import functools
from concurrent.futures import Future

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Chain, common_length
from kvmem_core.cache.prefix import Hit
from kvmem_core.cache.spec import PAGE, CacheSpec
from kvmem_core.remote.download import Fetch
from kvmem_core.remote.tier import SharedTier
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.threads import Background, Post
from kvmem_core.tiers.agent import Agent
from kvmem_core.tiers.residents import Residents
from kvmem_core.tiers.turn import Conversation, Turn

_FETCHES = 4  # agents at once


class Fetcher:
    def __init__(
        self,
        shared: SharedTier,
        spec: CacheSpec,
        residents: Residents,
        model: ModelRecord,
        post: Post,
    ) -> None:
        self._shared = shared
        self._spec = spec
        self._residents = residents
        self._model = model
        self._threads = Background("kvmem-fetch", _FETCHES, post)
        self._waiting: dict[Agent, list[Turn]] = {}  # the first is the one that asked

    def close(self) -> None:
        self._threads.close(wait=False)

    def delays(self, turn: Turn, branches: list[Branch], hit: Hit) -> bool:
        """Whether the turn now waits for the shared tier. It asks at most once."""
        agent = turn.agent
        if turn.fetch or turn.cache or turn.background or hit.position >= turn.limit:
            return False
        if agent.erased or any(_holds_history(branch, turn.prompt, hit) for branch in branches):
            return False
        fetch = Fetch(
            spec=self._spec,
            tag=self._residents.tag,
            salt=agent.salt,
            tokens=turn.prompt.tokens,
            fences=turn.prompt.fences,
            limit=turn.limit,
            marks=turn.prompt.marks,
            local=hit,
            newcomer=not agent.held,
            wanted=lambda: not agent.erased,
        )
        task = functools.partial(self._shared.fetch, agent.name, self._model, fetch)
        if agent not in self._waiting:  # else that fetch may bring what this turn needs too
            turn.fetch = fetch
            self._threads.submit(task, functools.partial(self._arrived, agent, fetch))
        self._waiting.setdefault(agent, []).append(turn)
        turn.fetching = True
        return True

    def _arrived(self, agent: Agent, fetch: Fetch, _: "Future[None]") -> None:
        turns = [turn for turn in self._waiting.pop(agent) if turn.opened]
        if not agent.erased:
            self._residents.get(agent.name)
        if fetch.salt != agent.salt and len(turns) == agent.users:
            agent.salt = fetch.salt
            for turn in turns:
                turn.chain = Chain(
                    self._residents.root(agent), turn.prompt.tokens, turn.prompt.fences
                )
        for turn in turns:
            turn.fetching = False
            turn.fetched |= fetch.keys


def _holds_history(branch: Branch, prompt: Conversation, hit: Hit) -> bool:
    """Whether the prompt's last reply was made here, and what led to it is still here."""
    roles = [message["role"] for message in prompt.messages]
    last = max((index for index, role in enumerate(roles) if role == "assistant"), default=0)
    common = common_length(branch.tokens, prompt.tokens)
    if len(branch.messages) < last or hit.position <= min(common, branch.stem) - PAGE:
        return False
    return common >= branch.stem or (last > 0 and branch.messages[:last] == prompt.messages[:last])
