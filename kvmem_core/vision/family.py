"""What a family of vision models has to provide."""

import abc
import copy
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from kvmem_core.backends.interface import Array, Backend
from kvmem_core.prompt import BothWays

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Tile:
    """The pixels that the tower turns into one run of tokens: a whole image, or a part of one."""

    pixels: np.ndarray  # with `grid`, all that the tower reads, since the cache goes by these two
    grid: tuple[int, int]  # its tokens, in rows and columns


@dataclass(frozen=True)
class Processed:
    """An image as the model takes it."""

    text: str  # what replaces `Family.marker`, with a single `Family.token` for each tile
    tiles: Sequence[Tile]


@dataclass(frozen=True)
class Features:
    """A tower's evaluated result for one tile."""

    rows: Array  # `[tokens, hidden]`, to take the place of the output of `embed_tokens`
    deep: Sequence[Array] = ()  # more such rows, to add to the output of each of the first layers
    sections: tuple[int, ...] = ()  # for M-RoPE: the pairs of channels of each of its three axes


def run_processor(processor: Any, image: "Image", **options: Any) -> Any:
    """Run one of transformers' processors on an RGB image.

    It gets an array with a stated layout. It would guess wrongly for a tiny image, and its releases
    differ on what a stated layout means for one of Pillow's.
    """
    pixels = np.asarray(image).transpose(2, 0, 1)
    return processor([pixels], input_data_format="channels_first", **options)


class Tower(abc.ABC):
    """Create and use it on the worker thread."""

    @abc.abstractmethod
    def run(self, tile: Tile) -> Generator[None, None, Features]:
        """Compute a tile's features. Yield after each layer, so that other agents can decode.

        A run may be abandoned at any yield, and another may start before it ends.
        """


class Family(abc.ABC):
    """Made at a model's first image. All but `load_tower` must be safe from any thread."""

    marker: ClassVar[str]  # all that the chat template writes for an image
    token: ClassVar[str]  # the control token that the features replace
    input_id: int  # what the text model is fed in its place
    both_ways: BothWays = None

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        import transformers  # not before mlx-lm, which silences its advice to install PyTorch

        self.folder = folder
        self.config = config  # the model's config.json
        # The same, with the defaults that the file leaves out.
        self.settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(
            copy.deepcopy(config)
        )

    @abc.abstractmethod
    def process(self, image: "Image", max_tokens: int) -> Processed:
        """Resize and cut an upright RGB image of any shape.

        The tiles come to at most `max_tokens`, or else to the fewest that the family allows.
        """

    def positions(self, grid: tuple[int, int]) -> int:
        """Return how far a tile moves the position of what follows it."""
        return grid[0] * grid[1]

    @abc.abstractmethod
    def load_tower(self, weights: dict[str, Array], backend: Backend) -> Tower:
        """Build the tower. `weights` has all the checkpoint's arrays, none of them read yet."""
