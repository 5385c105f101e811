"""The operator cudnn::moe_grouped_matmul. Importing this registers it."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from treadle import cudnn
from treadle._errors import InvalidArgumentError

__all__ = ["moe_grouped_matmul"]

_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]
_RESULT_UID = 5


@functools.lru_cache(maxsize=256)
def _built(layouts: tuple[_Layout | None, ...], mode: str, top_k: int, device: torch.device) -> Any:
    """The inputs' uids are their places."""
    where = cudnn.create_device_properties(-1 if device.type == "cpu" else device.index)
    graph = cudnn.pygraph(device_property=where)
    inputs: list[Any] = [x and graph.tensor(*x, uid=uid) for uid, x in enumerate(layouts)]
    token, weight, starts, token_index, token_ks = inputs
    result = graph.moe_grouped_matmul(
        token, weight, starts, token_index, token_ks,
        mode=cudnn.moe_grouped_matmul_mode[mode.upper()], top_k=top_k,
    )  # fmt: skip
    result.set_output(True).set_data_type(token.get_data_type()).set_uid(_RESULT_UID)
    graph.build([cudnn.heur_mode.A])
    return graph


def _new_result(
    token: Tensor,
    weight: Tensor,
    first_token_offset: Tensor,
    token_index: Tensor | None,
    token_ks: Tensor | None,
    mode: str,
    top_k: int,
) -> Tensor:
    rows = token_index.numel() if mode == "gather" and token_index is not None else token.shape[1]
    return token.new_empty(1, rows, weight.shape[-1])


def _run(
    token: Tensor,
    weight: Tensor,
    first_token_offset: Tensor,
    token_index: Tensor | None,
    token_ks: Tensor | None,
    mode: str,
    top_k: int,
) -> Tensor:
    arrays = (token, weight, first_token_offset, token_index, token_ks)
    layouts = tuple(None if x is None else (x.shape, x.stride(), x.dtype) for x in arrays)
    handle = cudnn.create_handle()
    with torch.cuda.device(token.device.index if token.is_cuda else -1):
        graph = _built(layouts, mode, top_k, token.device)
        if token.is_cuda:
            cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
    result = _new_result(*arrays, mode, top_k)
    workspace = token.new_empty(graph.get_workspace_size(), dtype=torch.uint8)
    graph.execute(dict(enumerate((*arrays, result))), workspace, handle)
    return result


_operator = torch.library.custom_op("cudnn::moe_grouped_matmul", _run, mutates_args=())
_operator.register_fake(_new_result)
# If that is imported later, it finds the operator here.
if (_rules := sys.modules.get("treadle.distributed._dtensor")) is not None:
    _rules.add_rule("cudnn::moe_grouped_matmul")


def moe_grouped_matmul(
    token: Tensor,
    weight: Tensor,
    first_token_offset: Tensor,
    token_index: Tensor | None = None,
    token_ks: Tensor | None = None,
    mode: str = "none",
    top_k: int = 1,
) -> Tensor:
    """Run `pygraph.moe_grouped_matmul` on PyTorch's tensors. It has no gradient."""
    if mode not in ("none", "gather", "scatter"):
        raise InvalidArgumentError(f"mode is {mode!r}, but must be 'none', 'gather' or 'scatter'")
    result: Tensor = _operator(
        token, weight, first_token_offset, token_index, token_ks, mode, top_k
    )
    return result
