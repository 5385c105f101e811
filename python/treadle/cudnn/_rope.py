"""`pygraph`'s rotary embedding."""

from typing import Any

from treadle.cudnn import _enums
from treadle.cudnn._recorder import Recorder
from treadle.cudnn._tensor import tensor

_NOT_SET = _enums.data_type.NOT_SET


class Rope(Recorder):
    """Unlike other results, those of both passes start as outputs."""

    def rope(
        self,
        input: tensor,
        freqs: tensor,
        output_scale: float = 1.0,
        rope_dim: int = 0,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        """Rotate the last `rope_dim` columns of (B, H, S, D), or all for 0, and scale every one.

        Column i of their first half pairs with column i of the second, and row s turns by the angle
        `freqs[s, 0, 0, i]`.
        """
        return self._rotate("rope", input, freqs, output_scale, rope_dim, compute_data_type, name)

    def rope_backward(
        self,
        dY: tensor,
        freqs: tensor,
        output_scale: float = 1.0,
        rope_dim: int = 0,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        """Return the gradient at the input of `rope` with the same options."""
        return self._rotate(
            "rope_backward", dY, freqs, output_scale, rope_dim, compute_data_type, name
        )

    def _rotate(
        self,
        operation: str,
        x: tensor,
        freqs: tensor,
        scale: float,
        width: int,
        compute: Any,
        name: str,
    ) -> tensor:
        attributes = {
            "output_scale": None if scale in (None, 1) else float(scale),
            "rope_dim": int(width or 0) or None,
        }
        inputs = {"input": x, "freqs": freqs}
        role = "OUTPUT" if operation == "rope" else "DX"
        result = self._add_one(operation, name, compute, inputs, role, **attributes)
        # cuDNN Frontend's Python does not name it as its C++ does.
        return result.set_name(f"{name}::OUT_0").set_output(True)
