"""`pygraph.matmul`."""

from typing import Any

from treadle.cudnn import _enums
from treadle.cudnn._recorder import Recorder, numbered
from treadle.cudnn._tensor import tensor


class Matmul(Recorder):
    def matmul(
        self,
        A: tensor,
        B: tensor,
        compute_data_type: Any = _enums.data_type.NOT_SET,
        padding: float = 0.0,
        name: str = "",
    ) -> tensor:
        """Multiply (..., M, K) by (..., K, N). The leading dims broadcast."""
        inputs = numbered([A, B])
        return self._add_one(
            "matmul", name, compute_data_type, inputs, "C", padding=float(padding) or None
        )
