"""Treadle as an execution provider of ONNX Runtime, for `Attention` and `TensorScatter`."""

import os
import threading
from typing import Any

import onnxruntime

from treadle import _core
from treadle._errors import InvalidArgumentError

__all__ = ["PROVIDER", "add_provider", "register", "session", "taken_nodes"]

PROVIDER = "TreadleExecutionProvider"

_RECORD_NODES = "session.record_ep_graph_assignment_info"
_registering = threading.Lock()


def _devices() -> dict[str, Any]:
    offered = (x for x in onnxruntime.get_ep_devices() if x.ep_name == PROVIDER)
    return {device.ep_metadata["device"]: device for device in offered}


def register() -> dict[str, Any]:
    """Make the provider known to ONNX Runtime, unless it is. This starts CUDA.

    Returns its `OrtEpDevice`s by name: "cpu", "cuda:0" and so on.
    """
    with _registering:
        if not _devices():
            onnxruntime.register_execution_provider_library(PROVIDER, _core.__file__)
        return _devices()


def add_provider(
    options: onnxruntime.SessionOptions,
    device: str | None = None,
    *,
    cuda_graph: bool = False,
    stream: int | None = None,
) -> None:
    """Register the provider and append it to those of `options`. Earlier ones choose nodes first.

    `device` is "cpu", "cuda" or "cuda:N"; by default the first GPU if there is one. With
    `cuda_graph`, the first run is captured and later ones replay it. With `stream`, a CUDA stream's
    handle, runs put their work there and do not wait for it; ONNX Runtime still waits after a
    replay, unless the run option `disable_synchronize_execution_providers` is "1".
    """
    devices = register()
    if device is None:
        device = "cuda" if "cuda:0" in devices else "cpu"
    chosen = devices.get("cuda:0" if str(device) == "cuda" else str(device))
    if chosen is None:
        raise InvalidArgumentError(f"device is {device!r}; there is {', '.join(sorted(devices))}")
    settings = {"enable_cuda_graph": "1"} if cuda_graph else {}
    if stream is not None:
        settings["stream"] = str(stream)
    if settings and str(device) == "cpu":
        raise InvalidArgumentError("the device is the CPU; cuda_graph and stream need a GPU")
    options.add_provider_for_devices([chosen], settings)
    options.add_session_config_entry(_RECORD_NODES, "1")


def session(
    model: str | bytes | os.PathLike[str],
    device: str | None = None,
    *,
    cuda_graph: bool = False,
    stream: int | None = None,
    options: onnxruntime.SessionOptions | None = None,
) -> onnxruntime.InferenceSession:
    """Return a session of `model`, a path or its bytes, after `add_provider` on `options`."""
    options = onnxruntime.SessionOptions() if options is None else options
    add_provider(options, device, cuda_graph=cuda_graph, stream=stream)
    # Otherwise ONNX Runtime answers a failure by making a session without the provider.
    return onnxruntime.InferenceSession(model, options, enable_fallback=0)


def taken_nodes(session: onnxruntime.InferenceSession) -> list[tuple[str, str]]:
    """Return the (operator, name) of each node that Treadle runs in the session."""
    parts = (x for x in session.get_provider_graph_assignment_info() if x.ep_name == PROVIDER)
    return [(node.op_type, node.name) for part in parts for node in part.get_nodes()]
