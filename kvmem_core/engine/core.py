"""The engine's parts, and its step. Everything here runs on the worker thread."""

import bisect
import contextlib
import functools
import time
from collections.abc import Callable

from kvmem_core.cache.sequence import peak_bytes
from kvmem_core.cache.spec import PAGE
from kvmem_core.chat.format import ChatFormat
from kvmem_core.config import Config
from kvmem_core.engine.progress import Progress
from kvmem_core.engine.runner import Runner
from kvmem_core.engine.scheduler import Plan, Scheduler
from kvmem_core.engine.speculation import Speculator
from kvmem_core.model.model import Model
from kvmem_core.remote.tier import SharedTier
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.store import Store
from kvmem_core.store.threads import Post
from kvmem_core.tiers.tiers import Tiers


class Core:
    def __init__(
        self, name: str, config: Config, store: Store, shared: SharedTier | None, post: Post
    ) -> None:
        self.config = config
        self.model = model = Model(name, config, store.memo)
        self.share = model.share
        self.context_length = model.context_length
        self.chat = ChatFormat(model.tokenizer, model.vocab_size)
        # With no disk, no tag outlives the process, so the weights need not be read again.
        content = model.content_hash() if store.folder else "unsaved"
        record = ModelRecord(name.encode(errors="replace").decode(), content, model.signature)
        network = model.network(config.kv_bits)
        backend = model.backend
        self.runner = Runner(network, model.share.budget, backend.lookahead, backend.allocator())
        self.pages = pages = self.runner.pages
        # A chunk's pages are exact until it ends, and must leave the budget to the agents.
        page_bytes = sum(group.exact_bytes for group in pages.spec.groups) or 1
        wanted = -(-(config.prefill_chunk or model.backend.prefill_chunk) // PAGE)
        chunk = PAGE * max(1, min(wanted, model.share.entitled // 16 // page_bytes))
        self.peak_bytes = functools.partial(peak_bytes, pages.spec, chunk=chunk)
        self.tiers = Tiers(pages, store, shared, record, config, chunk, post)
        speculator = Speculator(
            # Each guess has a recurrent state of its own, which the pools do not count.
            most=model.share.entitled // 16 // (pages.spec.state_bytes or 1),
            shares_pass=network.route.mixed,
            rewinds=network.route.mixed or not pages.spec.state,
            looks_ahead=self.runner.lookahead,
        )
        self.scheduler = Scheduler(
            self.tiers, self.chat, chunk, config.max_batch, speculator if config.speculate else None
        )
        # Each is told of every step: its plan, and when it began.
        self.observers: list[Callable[[Plan, float], None]] = []
        self._progress = Progress(config.progress)
        model.share.held = lambda: pages.allocated
        model.share.on_change = lambda: post(lambda: None)

    @property
    def capacity(self) -> int:
        """The longest sequence that the memory budget holds, alone."""
        lengths = range(1, self.context_length + 1)
        return bisect.bisect_right(lengths, self.share.entitled, key=self.peak_bytes)

    def step(self) -> bool:
        """Plan a step, run it, and commit it. Returns whether anything happened."""
        before = self.scheduler.requests
        if self.config.memory_budget is None:  # other engines come and go
            self.pages.budget = self.share.budget
        plans = [self.scheduler.plan()]
        busy = bool(plans[0]) or before != self.scheduler.requests
        while plans and (plan := plans.pop()):
            started = time.perf_counter()
            try:
                samples = self.runner.run(list(plan.values()))
            except Exception as error:  # noqa: BLE001  the engine must outlive any one request
                if len(plan) == 1:
                    self.scheduler.fail(next(iter(plan)), error)
                else:  # find out whose fault it was
                    plans += [{request: feed} for request, feed in reversed(plan.items())]
                continue
            for observer in self.observers:
                observer(plan, started)
            self.scheduler.commit(plan, samples)
        self._progress.show(self.scheduler.running)
        return busy

    def close(self) -> None:
        """Free the device now: the garbage collector may not come before the next engine."""
        self.tiers.close()
        self._progress.show([])
        for pool in self.pages.pools:
            with contextlib.suppress(RuntimeError):  # the device may be what failed
                pool.storage.resize(0)
        self.model.close()
        del self.runner, self.model
