"""Asking the shared tier for a request's history, while the worker goes on decoding."""

import functools
from concurrent.futures import Future

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Chain, common_length
from kvmem_core.cache.prefix import Hit
from kvmem_core.cache.spec import PAGE, CacheSpec
from kvmem_core.engine.request import Request
from kvmem_core.engine.residents import Agent, Residents
from kvmem_core.remote.download import Fetch
from kvmem_core.remote.tier import SharedTier
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.threads import Background, Post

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
        self._waiting: dict[Agent, list[Request]] = {}  # the first is the one that asked

    def close(self) -> None:
        self._threads.close(wait=False)

    def delays(self, request: Request, hit: Hit) -> bool:
        """Whether the request now waits for the shared tier. It asks at most once."""
        agent = request.agent
        if request.fetch or request.cache or not request.emit or hit.position >= request.limit:
            return False
        if any(_holds_history(branch, request, hit) for branch in agent.branches):
            return False
        fetch = Fetch(
            spec=self._spec,
            tag=self._residents.tag,
            salt=agent.salt,
            tokens=request.tokens,
            limit=request.limit,
            marks=request.marks,
            local=hit,
            newcomer=not agent.held,
            wanted=functools.partial(self._residents.knows, agent),
        )
        task = functools.partial(self._shared.fetch, agent.name, self._model, fetch)
        if agent not in self._waiting:  # else that fetch may bring what this request needs too
            request.fetch = fetch
            self._threads.submit(task, functools.partial(self._arrived, agent, fetch))
        self._waiting.setdefault(agent, []).append(request)
        request.fetching = True
        return True

    def _arrived(self, agent: Agent, fetch: Fetch, _: "Future[None]") -> None:
        requests = [request for request in self._waiting.pop(agent) if not request.answered]
        if self._residents.knows(agent):
            self._residents.get(agent.name)
        if fetch.salt != agent.salt and len(requests) == agent.users:
            agent.salt = fetch.salt
            for request in requests:
                request.chain = Chain(self._residents.root(agent), request.tokens)
        for request in requests:
            request.fetching = False
            request.fetched |= fetch.keys


def _holds_history(branch: Branch, request: Request, hit: Hit) -> bool:
    """Whether the prompt's last reply was made here, and what led to it is still here."""
    roles = [message["role"] for message in request.messages]
    last = max((index for index, role in enumerate(roles) if role == "assistant"), default=0)
    common = common_length(branch.tokens, request.tokens)
    if len(branch.messages) < last or hit.position <= min(common, branch.stem) - PAGE:
        return False
    return common >= branch.stem or (last > 0 and branch.messages[:last] == request.messages[:last])
