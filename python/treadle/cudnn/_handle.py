"""Handles, which carry a stream and nothing else."""

from treadle._errors import InvalidArgumentError


class Handle:
    """Names the stream on which `execute` runs. A new one is on stream 0."""

    __module__ = "treadle.cudnn"
    __slots__ = ("stream",)

    def __init__(
        self,
        backend_handle: int | None = None,
        ordinal: int | None = None,
        stream: int | None = None,
    ) -> None:
        if backend_handle is not None and stream is None:
            raise InvalidArgumentError(
                "Treadle cannot read the stream of a cudnnHandle_t; give it as stream too"
            )
        self.stream = int(stream or 0)


def _checked(handle: Handle) -> Handle:
    if not isinstance(handle, Handle):
        raise InvalidArgumentError(
            f"handle is {handle!r}, but must come from this module's create_handle()"
        )
    return handle


def create_handle() -> Handle:
    return Handle()


def destroy_handle(handle: Handle) -> None:
    """A handle owns nothing, so there is nothing to release."""
    _checked(handle)


def set_stream(handle: Handle, stream: int | None) -> None:
    """`stream` is a CUDA stream's address, such as `torch.cuda.current_stream().cuda_stream`."""
    _checked(handle).stream = int(stream or 0)


def get_stream(handle: Handle) -> int:
    return _checked(handle).stream
