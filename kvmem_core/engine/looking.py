"""Running the vision tower for the image tokens that a plan feeds, and for no others.

A feed whose features are missing sits out the step, and its tower takes one layer instead. So
other agents decode between the layers.
"""

import collections
import functools
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from kvmem_core.cache.naming import Name
from kvmem_core.engine.plan import Feed
from kvmem_core.engine.request import Plan, Request
from kvmem_core.engine.transcript import Offload
from kvmem_core.model.images import ImageInput
from kvmem_core.model.model import Model
from kvmem_core.prompt import Placeholder
from kvmem_core.vision.family import Features, Tile
from kvmem_core.vision.sight import Picture

# An agent, an image's digest and a tile's number. Features are never shared between agents, since
# a quick reply would tell one what another has seen.
_Key = tuple[Name, bytes, int]


@dataclass
class _Work:
    """What one request has under way."""

    features: dict[_Key, Features] = field(default_factory=dict)  # for its next feed
    picture: Picture | None = None
    tiles: "Future[Sequence[Tile]] | None" = None  # the picture's, once they are decoded
    run: tuple[_Key, Generator[None, None, Features]] | None = None


class Looking:
    """Use it on the worker thread. Recent features are kept, up to `room` bytes.

    They spare the tower when an image's page is computed again, or an edit moves the image.
    """

    def __init__(
        self, model: Model, offload: Offload, fail: Callable[[Request, Exception], None], room: int
    ) -> None:
        self._model = model
        self._offload = offload
        self._fail = fail
        self._room = room
        self._work: dict[Request, _Work] = {}
        self._recent: collections.OrderedDict[_Key, Features] = collections.OrderedDict()
        self.worked = False  # whether the last `supply` ran a layer
        self.tiles_run = 0

    def supply(self, plan: Plan, running: Sequence[Request]) -> Plan:
        """Return the feeds that can run now, with their features, and work towards the others."""
        self.worked = False
        if self._work:
            self._work = {r: work for r, work in self._work.items() if r in running}
        ready = {}
        for request, feed in plan.items():
            try:
                supplied = self._supplied(request, feed) if request.prompt.placeholders else feed
            except Exception as error:  # noqa: BLE001  the engine must outlive any one request
                self._fail(request, error)
                continue
            if supplied:
                ready[request] = supplied
        return ready

    def forget(self, name: Name) -> None:
        for key in [key for key in self._recent if key[0] == name]:
            del self._recent[key]

    def _supplied(self, request: Request, feed: Feed) -> Feed | None:
        start = feed.sequence.length
        end = start + len(feed.tokens)
        shown = (run for run in request.prompt.placeholders if run.source)
        runs = [run for run in shown if run.start < end and run.end > start]
        if not runs:
            self._work.pop(request, None)
            return feed
        work = self._work.setdefault(request, _Work())
        keys = [(request.name, run.source[0].layout.digest, run.source[1]) for run in runs]
        known = collections.ChainMap(work.features, self._recent)
        work.features = {key: known[key] for key in keys if key in known}
        for key, run in zip(keys, runs, strict=True):
            if key not in work.features and not self._advance(work, key, run):
                return None
        if not (request.turn.agent.erased or request.turn.discarded):
            self._keep(work.features)
        images = [ImageInput(run, work.features[key]) for key, run in zip(keys, runs, strict=True)]
        return replace(feed, images=images)

    def _advance(self, work: _Work, key: _Key, run: Placeholder) -> bool:
        """Take one step towards a tile's features. Returns whether they are there."""
        picture, number = run.source
        if work.picture is not picture:
            work.picture = picture
            work.tiles = None

            def decoded(tiles: "Future[Sequence[Tile]]") -> None:
                if work.picture is picture:
                    work.tiles = tiles

            self._offload(functools.partial(self._model.sight.tiles, picture), decoded)
        if not work.tiles or self.worked:
            return False
        self.worked = True
        if not work.run or work.run[0] != key:
            work.run = key, self._model.tower.run(work.tiles.result()[number])
            self.tiles_run += 1
        try:
            next(work.run[1])
        except StopIteration as end:
            work.features[key] = end.value
            work.run = None
        return key in work.features

    def _keep(self, features: dict[_Key, Features]) -> None:
        for key in features:
            self._recent[key] = features[key]
            self._recent.move_to_end(key)
        size = sum(map(_size, self._recent.values()))
        while size > self._room:
            size -= _size(self._recent.popitem(last=False)[1])


def _size(features: Features) -> int:
    return sum(rows.nbytes for rows in (features.rows, *features.deep))
