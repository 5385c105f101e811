"""Green contexts, made through the driver so that the emulator has them too."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import byref, c_uint, c_void_p
from typing import Any

SM_RESOURCE = WITH_DEFAULT_STREAM = NON_BLOCKING = 1
Resource = ctypes.c_uint64 * 18


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(os.environ.get("TREADLE_CUDA_DRIVER") or "libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    result = getattr(_driver(), function)(*arguments)
    assert result == 0, f"{function} failed with CUDA error {result}"


@functools.cache
def _context(sms: int) -> c_void_p:
    primary, descriptor, green, context = (c_void_p() for _ in range(4))
    whole, part = Resource(), Resource()
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", byref(primary), 0)
    _call("cuCtxGetDevResource", primary, whole, SM_RESOURCE)
    _call("cuDevSmResourceSplitByCount", part, byref(c_uint(1)), whole, None, 0, sms)
    _call("cuDevResourceGenerateDesc", byref(descriptor), part, 1)
    _call("cuGreenCtxCreate", byref(green), descriptor, 0, WITH_DEFAULT_STREAM)
    _call("cuCtxFromGreenCtx", byref(context), green)
    return context


@contextlib.contextmanager
def current(sms: int) -> Iterator[None]:
    """Makes a green context of GPU 0 current. Its work is ordered with that before and after."""
    context, popped = _context(sms), c_void_p()
    _driver().cuCtxSynchronize()  # There may be no context yet.
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
        _call("cuCtxSynchronize")
    finally:
        _call("cuCtxPopCurrent_v2", byref(popped))
    assert popped.value == context.value, "another context was left current"


def new_stream(sms: int) -> int:
    stream = c_void_p()
    with current(sms):
        _call("cuStreamCreate", byref(stream), NON_BLOCKING)
    return stream.value
