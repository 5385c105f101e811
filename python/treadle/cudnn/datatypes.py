"""Other libraries' element types as `data_type`."""

import importlib.util
from typing import Any

from treadle._errors import InvalidArgumentError
from treadle.cudnn._enums import data_type

# By name, so that PyTorch need not be imported.
_TORCH_TYPES = {
    "float64": data_type.DOUBLE,
    "float32": data_type.FLOAT,
    "float16": data_type.HALF,
    "bfloat16": data_type.BFLOAT16,
    "int8": data_type.INT8,
    "uint8": data_type.UINT8,
    "int32": data_type.INT32,
    "int64": data_type.INT64,
    "bool": data_type.BOOLEAN,
    "float8_e4m3fn": data_type.FP8_E4M3,
    "float8_e5m2": data_type.FP8_E5M2,
    "float8_e8m0fnu": data_type.FP8_E8M0,
    "float4_e2m1fn_x2": data_type.FP4_E2M1,
}
# By DLPack's type code and bits.
_DLPACK_TYPES = {
    (0, 8): data_type.INT8,
    (0, 32): data_type.INT32,
    (0, 64): data_type.INT64,
    (1, 8): data_type.UINT8,
    (2, 16): data_type.HALF,
    (2, 32): data_type.FLOAT,
    (2, 64): data_type.DOUBLE,
    (4, 16): data_type.BFLOAT16,
    (6, 8): data_type.BOOLEAN,
    (10, 8): data_type.FP8_E4M3,
    (12, 8): data_type.FP8_E5M2,
    (14, 8): data_type.FP8_E8M0,
}


def is_torch_available() -> bool:
    """Tell whether PyTorch is installed."""
    return importlib.util.find_spec("torch") is not None


def _torch_to_cudnn_data_type(torch_data_type: Any) -> Any:
    """Return None for a type that has no counterpart."""
    library, _, name = str(torch_data_type).partition(".")
    return _TORCH_TYPES.get(name) if library == "torch" else None


def _cudnn_to_torch_data_type(cudnn_data_type: Any) -> Any:
    import torch

    wanted = data_type.BOOLEAN if cudnn_data_type is data_type.BYTE_BOOLEAN else cudnn_data_type
    names = [name for name, member in _TORCH_TYPES.items() if member is wanted]
    return getattr(torch, names[0], None) if names else None


def _library_type(given: Any) -> Any:
    """Return the `data_type` for a member of it, a PyTorch type or None."""
    if isinstance(given, data_type):
        return given
    member = data_type.NOT_SET if given is None else _torch_to_cudnn_data_type(given)
    if member is None:
        raise InvalidArgumentError(
            f"a data type is {given!r}, but must be a member of cudnn.data_type or one of "
            f"PyTorch's {', '.join(_TORCH_TYPES)}"
        )
    return member
