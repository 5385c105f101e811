"""Passes CPU tensors off as CUDA arrays, which under the emulator they are."""

import contextlib
import ctypes
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from harness.reference import Arguments
from treadle import MaskPlan, _attention, _score_function

DLPACK_CPU, DLPACK_CUDA = 1, 2
# In a DLManagedTensor, the device type follows the data pointer.
DEVICE_TYPE_OFFSET = ctypes.sizeof(ctypes.c_void_p)

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(os.environ["TREADLE_CUDA_DRIVER"])


def counter(name: str) -> int:
    read = library().treadle_emulator_counter
    read.restype = ctypes.c_int64
    return int(read(name.encode()))


def matrix_instructions() -> int:
    """Counts those of both engines, so it compares only calls of one."""
    return counter("wgmmas") + counter("mmas")


def set_seed(seed: int) -> None:
    """Chooses the order in which the next launches interleave their blocks and warps."""
    library().treadle_emulator_set_seed(ctypes.c_uint64(seed))


class Registry(contextlib.ExitStack):
    """Keeps storages registered as device memory until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: dict[int, torch.UntypedStorage] = {}

    def add(self, storage: torch.UntypedStorage) -> None:
        if storage.nbytes() == 0 or storage.data_ptr() in self._storages:
            return
        self._storages[storage.data_ptr()] = storage
        address = ctypes.c_void_p(storage.data_ptr())
        library().treadle_emulator_register(address, ctypes.c_size_t(storage.nbytes()), 0)
        self.callback(library().treadle_emulator_unregister, address)


class DeviceArray:
    def __init__(self, tensor: Tensor, registry: Registry) -> None:
        self._tensor, self._registry = tensor, registry
        registry.add(tensor.untyped_storage())

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, 0

    def __dlpack__(self, **_: Any) -> Any:
        capsule = self._tensor.__dlpack__()
        address = capsule_pointer(capsule, b"dltensor")
        ctypes.c_int32.from_address(address + DEVICE_TYPE_OFFSET).value = DLPACK_CUDA
        return capsule

    def copy(self) -> "DeviceArray":
        dense = self._tensor.clone(memory_format=torch.contiguous_format)
        return DeviceArray(dense, self._registry)


def to_host(array: Any) -> Tensor:
    """Copies a result that Treadle allocated on the emulated GPU."""
    capsule = array.__dlpack__()
    address = capsule_pointer(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + DEVICE_TYPE_OFFSET).value = DLPACK_CPU
    return torch.from_dlpack(capsule).clone()


@contextlib.contextmanager
def on_device(arguments: Arguments) -> Iterator[Arguments]:
    """Yields the arguments with each tensor as an array on the emulated GPU."""

    def trace(*given: Any) -> Any:
        program, arrays = _score_function.trace(*given)
        return program, tuple(DeviceArray(array, registry) for array in arrays)

    def wrapped(value: Any) -> Any:
        if isinstance(value, MaskPlan):
            return dataclasses.replace(value, **{k: wrapped(v) for k, v in vars(value).items()})
        return DeviceArray(value, registry) if isinstance(value, Tensor) else value

    with Registry() as registry, mock.patch.object(_attention, "trace", trace):
        yield {name: wrapped(value) for name, value in arguments.items()}
