"""A conversation as the model will see it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvmem_core.options import Options


@dataclass
class Prompt:
    tokens: NDArray[np.int32]
    options: Options
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    end: int

    def boundaries(self) -> tuple[int, int]:
        return 0, 0


@dataclass
class History:
    tokens: NDArray[np.int32]
    messages: list[dict[str, Any]]
