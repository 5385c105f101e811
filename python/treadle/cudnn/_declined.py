"""Operations that have no kernel yet.

They are recorded all the same, since callers look for a decline from `validate` onwards.
"""

from collections.abc import Callable
from typing import Any

from treadle.cudnn._recorder import Recorder, numbered
from treadle.cudnn._tensor import tensor

_GRADIENTS = ("dQ", "dK", "dV", "Amax_dQ", "Amax_dK", "Amax_dV")


def _declined(operation: str, *roles: str) -> Callable[..., Any]:
    def method(self: Recorder, *positional: Any, name: str = "", **keywords: Any) -> Any:
        inputs = [x for x in (*positional, *keywords.values()) if isinstance(x, tensor)]
        stats = keywords.get("generate_stats") or keywords.get("is_inference") is False
        wanted = [role if role != "Stats" or stats else None for role in roles]
        results = self._add(operation, name, None, numbered(inputs), wanted)
        return results if len(results) > 1 else results[0]

    return method


class Declined(Recorder):
    conv_fprop = _declined("conv_fprop", "Y")
    conv_dgrad = _declined("conv_dgrad", "DX")
    conv_wgrad = _declined("conv_wgrad", "DW")
    rope = _declined("rope", "OUTPUT")
    rope_backward = _declined("rope_backward", "DX")
    sdpa_fp8 = _declined("sdpa_fp8", "O", "Stats", "Amax_S", "Amax_O")
    sdpa_fp8_backward = _declined("sdpa_fp8_backward", *_GRADIENTS, "Amax_dP")
    sdpa_mxfp8 = _declined("sdpa_mxfp8", "O", "Stats", "Amax_O")
    sdpa_mxfp8_backward = _declined("sdpa_mxfp8_backward", *_GRADIENTS)
