"""The matmuls of `pygraph`, and the block scaling of their operands."""

from collections.abc import Sequence
from typing import Any

from treadle.cudnn import _enums
from treadle.cudnn._recorder import Recorder, numbered
from treadle.cudnn._tensor import tensor

_NOT_SET, _FLOAT = _enums.data_type.NOT_SET, _enums.data_type.FLOAT


class Matmul(Recorder):
    def matmul(
        self,
        A: tensor,
        B: tensor,
        compute_data_type: Any = _NOT_SET,
        padding: float = 0.0,
        name: str = "",
    ) -> tensor:
        """Multiply (..., M, K) by (..., K, N). The leading dims broadcast."""
        inputs = numbered([A, B])
        return self._add_one(
            "matmul", name, compute_data_type, inputs, "C", padding=float(padding) or None
        )

    def moe_grouped_matmul(
        self,
        token: tensor,
        weight: tensor,
        first_token_offset: tensor,
        token_index: tensor | None = None,
        token_ks: tensor | None = None,
        mode: Any = _enums.moe_grouped_matmul_mode.NONE,
        compute_data_type: Any = _FLOAT,
        top_k: int = 0,
        name: str = "",
    ) -> tensor:
        """Multiply each group of the rows of (1, M, K) by its expert's matrix in (E, K, N).

        GATHER reads row r from `token_index[r]`. SCATTER writes it to
        `token_index[r] * top_k + token_ks[r]`.
        """
        inputs = numbered([token, weight, first_token_offset, token_index, token_ks])
        return self._add_one(
            "moe_grouped_matmul", name, compute_data_type, inputs, "Output",
            mode=int(_enums.moe_grouped_matmul_mode(mode)) or None, top_k=int(top_k) or None,
        )  # fmt: skip

    def moe_grouped_matmul_bwd(
        self,
        doutput: tensor,
        token: tensor,
        first_token_offset: tensor,
        compute_data_type: Any = _FLOAT,
        name: str = "",
    ) -> tensor:
        """Return the gradient at the weight, (groups, K, N), by default with K contiguous."""
        inputs = numbered([doutput, token, first_token_offset])
        return self._add_one("moe_grouped_matmul_bwd", name, compute_data_type, inputs, "DWeight")

    def block_scale_quantize(
        self,
        input: tensor,
        block_size: int,
        axis: int | None = None,
        transpose: bool = False,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
        group_offset: tensor | None = None,
    ) -> list[Any]:
        """Return the values and their scales. `transpose` makes `axis` contiguous in both."""
        attributes = {
            "block_size": int(block_size),
            "axis": None if axis is None else int(axis),
            "transpose": bool(transpose),
        }
        inputs = {"0": input, "group_offset": group_offset}
        return self._add(
            "block_scale_quantize", name, compute_data_type, inputs, ("Y", "scale"), attributes
        )

    def block_scale_dequantize(
        self,
        input: tensor,
        descale: tensor,
        block_size: int | Sequence[int],
        is_negative_scale: bool = False,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        """Multiply each block by its scale. `block_size` has its extent along the last dims."""
        sizes = block_size if isinstance(block_size, Sequence) else [block_size]
        return self._add_one(
            "block_scale_dequantize", name, compute_data_type, numbered([input, descale]), "Y",
            block_size=[int(size) for size in sizes], is_negative_scale=bool(is_negative_scale),
        )  # fmt: skip
