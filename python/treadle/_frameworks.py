"""What differs between array libraries. The extension calls these; none is ever imported here."""

import contextlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from treadle._errors import InvalidArgumentError

_CUDA_DEVICE_TYPES = (2, 13)  # Device and managed memory.
_LEGACY_DEFAULT_STREAM = 1  # DLPack forbids the handle 0.

Shape = tuple[int, ...]


class Array(Protocol):
    """A PyTorch tensor, or any other array that speaks DLPack."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __dlpack_device__(self) -> Any: ...


class Framework:
    """Any DLPack producer. Results are made in Treadle's memory, then offered to the library."""

    is_torch = False
    allocates = False
    immutable = False
    exchange_api: object = None

    def export(self, array: Any, stream: int) -> object:
        """Return a DLPack capsule of the array, which is then ready on the stream."""
        on_gpu = array.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES
        handshake = {"stream": stream or _LEGACY_DEFAULT_STREAM} if on_gpu else {}
        try:
            return array.__dlpack__(max_version=(1, 1), **handshake)
        except TypeError:  # A producer from before DLPack 1.
            return array.__dlpack__(**handshake)

    def current_stream(self, array: Any) -> int:
        """Return the stream of a call that names none."""
        return 0

    def use_stream(self, array: Any, stream: int) -> AbstractContextManager[None]:
        """Make the library allocate and copy on the stream."""
        return contextlib.nullcontext()

    def is_deterministic(self) -> bool:
        """Tell whether the library has been asked for the same results on every run."""
        return False

    def copy(self, array: Any) -> Any:
        """Return a dense copy, or None if there is no way to make one."""
        return array.copy() if hasattr(array, "copy") else None

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: str) -> Any:
        """Return a new array with these dense strides, or None to have Treadle allocate it."""
        return None

    def adopt(self, like: Any, result: Any) -> Any:
        """Return a result in Treadle's memory as an array of the library, if that can be told."""
        if hasattr(like, "__array_namespace__"):
            library = like.__array_namespace__()
        else:
            library = sys.modules.get(type(like).__module__.partition(".")[0])
        return getattr(library, "from_dlpack", lambda array: array)(result)

    def fill(self, given: Any, written: Any) -> None:
        """Copy a result from the array that stood in for the one the caller gave."""
        given[...] = written


class _Jax(Framework):
    # Its exports do not say so.
    immutable = True


class _NumPy(Framework):
    allocates = True

    def __init__(self) -> None:
        self._numpy = sys.modules["numpy"]

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: str) -> Any:
        memory = self._numpy.empty(shape, dtype)
        if memory.size == 0:
            return memory
        byte_strides = [stride * memory.itemsize for stride in strides]
        return self._numpy.ndarray(shape, dtype, buffer=memory, strides=byte_strides)


class _Torch(Framework):
    is_torch = True
    allocates = True

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self.exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

    def export(self, array: Any, stream: int) -> object:
        with self._torch.cuda.device_of(array):
            return super().export(array.detach(), stream)

    def current_stream(self, array: Any) -> int:
        return self._torch.cuda.current_stream(array.device).cuda_stream if array.is_cuda else 0

    def use_stream(self, array: Any, stream: int) -> AbstractContextManager[None]:
        if not array.is_cuda or stream == self.current_stream(array):
            return contextlib.nullcontext()
        return self._switch_stream(array.device, stream)

    @contextlib.contextmanager
    def _switch_stream(self, device: Any, handle: int) -> Iterator[None]:
        cuda = self._torch.cuda
        if handle in (0, _LEGACY_DEFAULT_STREAM):
            stream = cuda.default_stream(device)
        else:
            stream = cuda.ExternalStream(handle, device)
        stream.wait_stream(cuda.current_stream(device))
        with cuda.stream(stream):
            yield

    def is_deterministic(self) -> bool:
        return bool(self._torch.are_deterministic_algorithms_enabled())

    def copy(self, array: Any) -> Any:
        return array.clone(memory_format=self._torch.contiguous_format)

    def empty(self, like: Any, shape: Shape, strides: Shape, dtype: str) -> Any:
        return like.new_empty_strided(shape, strides, dtype=getattr(self._torch, dtype))

    def workspace(self, like: Any, size: int) -> Any:
        """Return at least `size` bytes beside `like`, whose reuse follows the current stream."""
        return like.new_empty_strided((size // 8 + 1,), (1,), dtype=self._torch.int64)

    def fill(self, given: Any, written: Any) -> None:
        given.copy_(written)


_adapters: dict[type[Framework], Framework] = {}


def _instance(kind: type[Framework]) -> Framework:
    # Of two threads that come first, both get the instance that is kept.
    return _adapters.get(kind) or _adapters.setdefault(kind, kind())


def framework_of(array_type: type) -> Framework:
    """Return the adapter for arrays of this type. It lives as long as the process."""
    for module, name, kind in (("torch", "Tensor", _Torch), ("numpy", "ndarray", _NumPy)):
        if issubclass(array_type, getattr(sys.modules.get(module), name, ())):
            return _instance(kind)
    return _instance(_Jax if array_type.__module__.startswith("jaxlib.") else Framework)


def use_stream(array: Array, stream: int) -> AbstractContextManager[None]:
    """Check a call's `stream` argument, and make it current in the library of its first array."""
    if type(stream) is not int or not 0 <= stream < 2**64:
        raise InvalidArgumentError(
            f"stream is {stream!r}, but must be None or a CUDA stream's handle as an integer, "
            "such as torch.cuda.Stream.cuda_stream"
        )
    return framework_of(type(array)).use_stream(array, stream)
