"""Which tokens may come next."""

import numpy as np
from numpy.typing import NDArray


class Constraint:
    def mask(self) -> NDArray[np.bool_] | None:
        return None

    def accept(self, token: int) -> None:
        pass
