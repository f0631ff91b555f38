"""The engine's step: schedule, run, sample. Everything here runs on the worker thread."""

import bisect
import contextlib
import logging
import time
from concurrent.futures import Future

from kvmem_core.cache.branch import Name
from kvmem_core.cache.keys import Chain, Tokens, common_length
from kvmem_core.cache.sequence import CHECKPOINT_GAP, peak_bytes
from kvmem_core.cache.spec import PAGE
from kvmem_core.chat.format import ChatFormat
from kvmem_core.config import Config
from kvmem_core.engine.fetcher import Fetcher
from kvmem_core.engine.loader import Loader
from kvmem_core.engine.lookahead import Lookahead
from kvmem_core.engine.progress import Progress
from kvmem_core.engine.request import Request
from kvmem_core.engine.residents import Residents
from kvmem_core.engine.runner import Runner, Work
from kvmem_core.engine.saver import Saver
from kvmem_core.engine.scheduler import Batch, Scheduler
from kvmem_core.engine.tiers import Tiers
from kvmem_core.engine.turns import TurnOrder
from kvmem_core.errors import KVMemError, StorageError
from kvmem_core.kernels import device
from kvmem_core.model.model import Model
from kvmem_core.model.sampling import Sample
from kvmem_core.remote.tier import SharedTier
from kvmem_core.store import models
from kvmem_core.store.store import Store
from kvmem_core.store.threads import Post

log = logging.getLogger("kvmem")

# Large enough to keep the device busy, small enough that running decodes barely notice.
_CHUNKS = {"cpu": 256, "metal": 512, "cuda": 2048}


class Core:
    def __init__(
        self, name: str, config: Config, store: Store, shared: SharedTier | None, post: Post
    ) -> None:
        self.config = config
        self.store = store
        self.model = Model(name, config, store.memo)
        self.chat = ChatFormat(self.model.tokenizer, self.model.vocab_size)
        # With no disk, no tag outlives the process, so the weights need not be read again.
        content = self.model.content_hash() if store.folder else "unsaved"
        label = name.encode(errors="replace").decode()
        self.record = models.ModelRecord(label, content, self.model.signature)
        tag = self.record.own_tag
        with contextlib.suppress(StorageError), store.database.reading() as sql:
            tag = models.find_tag(sql, self.record)
        budget = self.model.spare_memory if config.memory_budget is None else config.memory_budget
        self.runner = Runner(self.model.network(config.kv_bits), budget)
        # The portable kernels update pools through MLX, which copies an array that is in use.
        self.lookahead = Lookahead(self.runner, enabled=self.model.kernels == "cuda")
        self.pages = pages = self.runner.pages
        self.residents = Residents(pages, store, tag, config.share_prefixes)
        self.saver = Saver(pages, store, self.residents, self.record, post)
        fetcher = Fetcher(shared, pages.spec, self.residents, self.record, post) if shared else None
        self.tiers = Tiers(pages, self.residents, Loader(pages, store, post), self.saver, fetcher)
        self.scheduler = Scheduler(self.tiers, self._chunk_size(), config.max_batch, self.fail)
        # The longest sequence that the memory budget holds, alone.
        self.capacity = bisect.bisect_right(
            range(1, self.model.context_length + 1), budget, key=self.peak_bytes
        )
        self._progress = Progress(config.progress)
        self._turns = TurnOrder()
        self._prefetch: Name | None = None
        self._flushes: list[tuple[set[Request], Future[None]]] = []

    def peak_bytes(self, tokens: int) -> int:
        return peak_bytes(self.pages.spec, tokens, self.scheduler.chunk)

    def add(self, request: Request) -> None:
        request.agent = self.residents.get(request.name)
        request.agent.users += 1
        request.chain = Chain(self.residents.root(request.agent), request.tokens)
        if request.idle:
            self.scheduler.add_idle(request)
            return
        for other in self.scheduler.requests:
            if not other.emit and other.name == request.name:  # this turn does that work itself
                other.cancelled |= common_length(other.tokens, request.tokens) >= other.stem()
        self.scheduler.waiting.append(request)
        self._turns.note(request.name)
        self._prefetch = None

    def step(self) -> bool:
        """Returns whether anything happened."""
        before = self.scheduler.requests
        for request in before:
            if request.cancelled:
                self.abandon(request, KVMemError("the request was cancelled"))
        batch = self.scheduler.schedule()
        if batch:
            self._run(batch)
        for request in [r for r in self.scheduler.running if not r.loading]:
            if not request.sequence.remaining:  # it only had to prefill
                self._finish(request)
        if self._prefetch and self.tiers.prefetch(self._prefetch, self.scheduler.running) != "wait":
            self._prefetch = None
        return bool(batch) or before != self.scheduler.requests

    def abandon(self, request: Request, error: Exception) -> None:
        """End a request early, and keep what it has computed."""
        if request in self.scheduler.running and request.computed_any:
            self.tiers.commit(request)
        self.fail(request, error)

    def fail(self, request: Request, error: Exception) -> None:
        if not isinstance(error, KVMemError):
            cause, error = error, KVMemError(f"the request failed: {error!r}")
            error.__cause__ = cause
        request.send(error)
        self._retire(request)

    def flush(self, done: "Future[None]") -> None:
        """Finish the idle prefills, so that the disk gets what memory would hold, and save."""
        self.scheduler.promote_idle()
        self._flushes.append(({r for r in self.scheduler.requests if not r.emit}, done))
        self._start_flushes()

    def close(self) -> None:
        """Free the device now: the garbage collector may not come before the next engine."""
        self.tiers.loader.close()
        self.saver.close()
        if self.tiers.fetcher:
            self.tiers.fetcher.close()
        for pool in self.pages.pools:
            with contextlib.suppress(RuntimeError):  # the device may be what failed
                pool.storage.resize(0)
        del self.lookahead, self.runner, self.model

    def check(self) -> None:
        """Assert that every page is accounted for and the budget holds. For tests."""
        holds = [*self.tiers.loader.loading, *self.saver.writing.values()]
        holds += (page for agent in self.residents.agents.values() for page in agent.pages())
        holds += (page for request in self.scheduler.running for page in request.sequence.held())
        self.pages.check(holds)

    def _start_flushes(self) -> None:
        for pending, done in self._flushes:
            pending.intersection_update(self.scheduler.requests)
            if not pending:
                self.saver.flush(done)
        self._flushes = [flush for flush in self._flushes if flush[0]]

    def _chunk_size(self) -> int:
        size = self.config.prefill_chunk or _CHUNKS[device.kind()]
        # A chunk's pages are exact until it ends, and must leave the budget to the agents.
        page_bytes = sum(group.exact_bytes for group in self.pages.spec.groups) or 1
        return PAGE * max(1, min(-(-size // PAGE), self.pages.budget // 16 // page_bytes))

    def _retire(self, request: Request) -> None:
        self.scheduler.remove(request)
        request.agent.users -= 1
        request.let_go()
        self._progress.close(request)
        self._start_flushes()

    def _run(self, batch: Batch) -> None:
        work, speakers = [], []
        try:
            for request, count in batch:
                generation = request.generation if count == request.sequence.remaining else None
                work.append(Work(request.sequence, count, int(bool(generation))))
                if generation:
                    speakers.append((request, generation))
            samples = self.lookahead.run(work, [generation for _, generation in speakers])
        except Exception as error:  # noqa: BLE001  the engine must outlive any one request
            if len(batch) == 1:
                self.fail(batch[0][0], error)
            else:  # find out whose fault it was
                for item in batch:
                    self._run([item])
            return
        self.runner.advance(work)
        for request, count in batch:
            self._progress.advance(request, count)
        for (request, _), result in zip(speakers, samples, strict=True):
            self._accept(request, result)

    def _accept(self, request: Request, result: Sample) -> None:
        assert request.generation
        try:
            chunk = request.generation.accept(result)
        except Exception as error:  # noqa: BLE001  as above
            self.fail(request, error)
            return
        request.chain.append(result.token)
        if request.first_token is None:
            request.first_token = time.perf_counter() - request.started
            if self.config.prefetch:
                self._prefetch = self._turns.predict()
        request.send(chunk)
        if request.generation.over:
            self._finish(request)

    def _finish(self, request: Request) -> None:
        assert request.cache
        if request.emit:
            request.agent.reason = request.cache.reason
            log.info("agent %r: %s", request.name.agent, request.cache.reason)
            request.send(request.last_chunk())
        generation = request.generation
        history = self.chat.history(generation.prompt, generation.parser) if generation else None
        if history:
            request.messages = history.messages
        self.tiers.commit(request)
        computed = request.chain.tokens[: request.sequence.length]
        known = self.residents.knows(request.agent)
        self._retire(request)
        if history and known and self._worth_prefilling(history.tokens, computed):
            self.add(request.sequel(history.tokens))

    def _worth_prefilling(self, history: Tokens, computed: Tokens) -> bool:
        """Not for the few tokens that close a reply: the next turn takes them in its stride."""
        common = common_length(history, computed)
        if common < len(computed):
            if self.pages.spec.state:
                common = 0
            elif common // PAGE < len(computed) // PAGE:
                common -= common % PAGE
        return len(history) - common > CHECKPOINT_GAP and len(history) <= self.capacity
