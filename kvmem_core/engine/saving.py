"""Saving and flushing, as steps that the caller's thread takes in turn."""

from concurrent.futures import Future
from typing import TYPE_CHECKING

from kvmem_core.cache.naming import Name
from kvmem_core.engine.worker import Worker
from kvmem_core.tiers.keeper import Receipts

if TYPE_CHECKING:
    from kvmem_core.engine.core import Core


def save(worker: Worker, name: Name | None) -> None:
    """Save every turn. Raises StorageError only if the disk refuses one of `name`, or of anyone."""
    _save_all(worker)
    worker.call(lambda core: core.tiers.keeper.raise_if_refused(name))


def flush(worker: Worker) -> None:
    """Save every turn. Raises StorageError unless each since the last flush would be restored."""
    keeper = worker.open_core().tiers.keeper
    owed = _save_all(worker)
    losses = worker.offload(lambda: keeper.find_losses(owed))
    if losses:  # their files may have been removed behind our back
        worker.call(lambda _: keeper.save_again(losses))
        _save_all(worker)
        losses = worker.offload(lambda: keeper.find_losses(owed))
    worker.call(lambda _: keeper.close_flush(owed, losses))
    worker.wait_for_uploads()


def _save_all(worker: Worker) -> Receipts:
    def start(core: "Core", done: "Future[Receipts]") -> None:
        core.idle.drain(lambda: core.tiers.keeper.save_all(done.set_result))

    return worker.begin(start)
