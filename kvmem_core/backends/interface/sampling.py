"""The interface of a backend that samples on the device."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Choice(NamedTuple):
    """How to sample one row of logits."""

    row: int
    temperature: float  # 0 is greedy
    top_k: int
    top_p: float
    min_p: float
    key: NDArray[np.uint32]  # an MLX random key, for the row's Gumbel noise
    mask: NDArray[np.bool_] | None
    edits: NDArray[np.float32] | None  # each row: a token, its repetition penalty, and its bias


class DeviceLogits(abc.ABC):
    """Logits in a backend's own memory. The next step overwrites them."""

    @abc.abstractmethod
    def __getitem__(self, row: int) -> NDArray[np.float32]:
        """Wait for one row, and copy it to the host."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.float32]:
        return np.stack([self[row] for row in range(len(self))])

    @abc.abstractmethod
    def choose(self, choices: Sequence[Choice]) -> Callable[[], list[tuple[int, bool]]]:
        """Queue the sampling, and return a function that waits for it.

        That function gives each choice's token, and whether its logits were finite.
        """
