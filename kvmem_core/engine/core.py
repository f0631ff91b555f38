"""The engine's parts, and its step. Everything here runs on the worker thread."""

import contextlib
import time
from collections.abc import Callable

from kvmem_core.cache.messages import Messages
from kvmem_core.cache.naming import Name
from kvmem_core.cache.spec import PAGE
from kvmem_core.config import Config
from kvmem_core.engine.advice import Advisor
from kvmem_core.engine.foresight.foresight import Foresight
from kvmem_core.engine.idle import IdlePrefills
from kvmem_core.engine.looking import Looking
from kvmem_core.engine.prepare import Preparer
from kvmem_core.engine.progress import Progress
from kvmem_core.engine.request import Plan, Request
from kvmem_core.engine.runner import Runner
from kvmem_core.engine.scheduler import Scheduler
from kvmem_core.engine.speculation import Speculator
from kvmem_core.model.model import Model
from kvmem_core.remote.tier import SharedTier
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.store import Store
from kvmem_core.threads import Background, Post
from kvmem_core.tiers.tiers import Tiers

# What a step needs only while it runs may take this part of the memory budget.
_SCRATCH_SHARE = 1 / 16
# More than one, so that a short conversation does not wait for a long one to render.
_RENDER_THREADS = 3


class Core:
    def __init__(
        self, name: str, config: Config, store: Store, shared: SharedTier | None, post: Post
    ) -> None:
        self.config = config
        self.model = model = Model(name, config, store.memo)
        self.share = model.share
        # With no disk, no tag outlives the process, so the weights need not be read again.
        content = model.content_hash() if store.path else "unsaved"
        record = ModelRecord(name.encode(errors="replace").decode(), content, model.signature)
        network = model.network(config.kv_bits)
        backend = model.backend
        self.runner = Runner(network, self.share.budget, backend.lookahead, backend.allocator())
        self.pages = pages = self.runner.pages
        wanted_chunk = config.prefill_chunk or backend.prefill_chunk
        chunk = self.share.fit(pages.spec, model.context_length, wanted_chunk)
        self.preparer = Preparer(model, pages.spec, chunk, config.namespace)
        self.tiers = Tiers(pages, store, shared, record, config, chunk, post)
        self._renderers = Background("kvmem-render", _RENDER_THREADS, post)
        offload = self._renderers.submit
        speculator = self._speculator() if config.speculate else None
        self.scheduler = Scheduler(self.tiers, offload, chunk, config.max_batch, speculator)
        if not config.prefill_chunk:
            self.scheduler.chunk_beside_decodes = min(chunk, backend.chunk_beside_decodes or chunk)
            self.scheduler.long_context = backend.long_context
        self.looking = Looking(model, offload, self.scheduler.fail, self._scratch_holds(1))
        self.idle = IdlePrefills(self.scheduler, offload)
        self._foresight = Foresight(self.preparer)
        self.advisor = Advisor()
        self.scheduler.on_finish = self._turn_finished
        self.runner.on_launch = self.scheduler.render_stems
        # Each is called after every forward pass, with its plan and the time when it began.
        self.observers: list[Callable[[Plan, float], None]] = []
        self._progress = Progress(config.progress)
        self.share.held = lambda: pages.allocated
        self.share.on_change = lambda: post(lambda: None)  # wakes the worker

    def add(self, request: Request) -> None:
        self.idle.turn_arrived(request)
        self.scheduler.add(request)

    def forget(self, name: Name) -> None:
        """Drop what was learnt or guessed from an agent's calls, since it holds their text."""
        self.idle.cancel(name)
        self._foresight.forget(name)
        self.advisor.forget(name)
        self.looking.forget(name)

    def step(self) -> bool:
        """Plan a step, run it, and commit it. Returns whether anything happened."""
        before = self.scheduler.requests
        if self.config.memory_budget is None:  # other engines and programs come and go
            self.pages.budget = self.share.budget_for(self._bytes_in_flight)
        plan = self.looking.supply(self.scheduler.plan(), self.scheduler.running)
        if plan:
            self._run(plan)
        self._progress.show(self.scheduler.running)
        return bool(plan) or self.looking.worked or before != self.scheduler.requests

    def close(self) -> None:
        """Free the device now: the garbage collector may not come before the next engine."""
        self._renderers.close()
        self.idle.cancel()
        self.tiers.close()
        self._progress.show([])
        for pool in self.pages.pools:
            with contextlib.suppress(RuntimeError):  # the device may be what failed
                pool.storage.resize(0)
        self.model.close()
        del self.runner, self.model, self.looking

    def _turn_finished(self, request: Request, messages: Messages) -> None:
        turn = request.turn
        if not request.transcript or turn.agent.erased or turn.discarded:
            return
        self.idle.turn_finished(request)
        self.advisor.turn_finished(turn)
        if self.config.prefetch and len(messages) > 1:
            self.idle.expect(self._foresight.turn_finished(request, messages))

    def _run(self, plan: Plan) -> None:
        started = time.perf_counter()
        try:
            samples = self.runner.run(list(plan.values()))
        except Exception as error:  # noqa: BLE001  the engine must outlive any one request
            if len(plan) == 1:
                self.scheduler.fail(next(iter(plan)), error)
                return
        else:
            for observer in self.observers:
                observer(plan, started)
            self.scheduler.commit(plan, samples)
            return
        # Run each request alone, to find whose fault it was. The failed pass is freed by now.
        for request, feed in plan.items():
            self._run({request: feed})

    def _bytes_in_flight(self) -> int:
        """Return the cache memory that the requests in flight need, with a page each to grow."""
        total = 0
        for request in self.scheduler.requests:
            generated = request.generation.count if request.generation else 0
            tokens = len(request.prompt.tokens) + generated + PAGE
            total += self.preparer.peak_bytes(tokens, images=request.prompt.image_pages)
        return total

    def _speculator(self) -> Speculator:
        spec = self.pages.spec
        mixed = self.runner.network.route.mixed
        return Speculator(
            # Each drafted token has a recurrent state of its own, which the pools do not count.
            most=self._scratch_holds(spec.state_bytes),
            shares_pass=mixed,
            rewinds=mixed or not spec.state,
            looks_ahead=self.runner.lookahead,
        )

    def _scratch_holds(self, size: int) -> int:
        return int(self.share.entitled * _SCRATCH_SHARE) // max(1, size)
