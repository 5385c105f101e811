"""The streams of cuDNN Frontend's wrapper functions, and the classes that go with those."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch

from treadle._dtensors import plain_as_replicated
from treadle._errors import InvalidArgumentError
from treadle._frameworks import use_stream
from treadle.cudnn.api_base import TupleDict


@contextlib.contextmanager
def on_stream(like: Any, stream: Any) -> Iterator[None]:
    """Make a PyTorch stream, a CUDA handle or None the current stream.

    Autograd and autocast are off, so that the results have the inputs' types. The tensors that a
    wrapper makes may meet DTensors.
    """
    handle = None if stream is None else int(getattr(stream, "cuda_stream", stream))
    with torch.no_grad(), plain_as_replicated(like), contextlib.ExitStack() as stack:
        if handle is not None:
            stack.enter_context(use_stream(like, handle))
        if torch._C._is_any_autocast_enabled() and isinstance(like, torch.Tensor):
            stack.enter_context(torch.autocast(like.device.type, enabled=False))
        yield


def delivered(result: Any, given: Any) -> Any:
    """Return the caller's buffer with the result in it, or the result if there is no buffer."""
    if given is None or given is result:
        return result
    if given.squeeze().shape != result.squeeze().shape:
        raise InvalidArgumentError(
            f"a buffer has shape {tuple(given.shape)}, but must have {tuple(result.shape)}"
        )
    return given.copy_(result.view_as(given))


def samples(names: str) -> str:
    """Return the start of a constructor's arguments: the names, each as that of a sample."""
    return "".join(f"sample_{name} " for name in names.split())


def tensors(names: str) -> str:
    """Return the start of `execute`'s arguments: the names, each as that of a tensor."""
    return "".join(f"{name}_tensor " for name in names.split())


class Operation:
    """The class form of a wrapper function.

    Arguments are matched to the function's by name, less "sample_" and "_tensor". Those that it
    does not have only describe or tune NVIDIA's kernels.
    """

    _function: ClassVar[Callable[..., TupleDict]]
    # The arguments of the constructor and of `execute`, in order.
    _constructor: ClassVar[str]
    _execute: ClassVar[str]
    # The function's names for arguments that it calls otherwise.
    _aliases: ClassVar[Mapping[str, str]] = {}
    # For each buffer that `execute` fills, the key of its result.
    _results: ClassVar[Mapping[str, str]] = {}
    # Where the class's defaults are not the function's.
    _defaults: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        given = self._bind(self._constructor, arguments, keywords)
        self._options = {self._key(x): given[x] for x in given if not x.startswith("sample_")}
        self._samples = {self._key(x): given[x] for x in given if x.startswith("sample_")}

    def check_support(self) -> bool:
        """Raise if the samples cannot be served. It runs on them, into new buffers."""
        inputs = {name: x for name, x in self._samples.items() if name not in self._results}
        self._call({**self._stand_ins(), **inputs})
        return True

    def compile(self) -> None:
        self.check_support()

    def execute(self, *arguments: Any, **keywords: Any) -> Any:
        """Return the function's one result, or a tuple of its results."""
        bound = self._bind(self._execute, arguments, keywords)
        given = {self._key(name): value for name, value in bound.items()}
        with on_stream(given.get(self._key(self._execute.split()[0])), given.pop("stream", None)):
            results = self._call(given)
            for name, key in self._results.items():
                if name in given and results[key] is not None:
                    results[key] = delivered(results[key], given[name])
        return results[0] if len(results) == 1 else tuple(results)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.execute(*arguments, **keywords)

    def _stand_ins(self) -> dict[str, Any]:
        """Return values for the arguments that have no sample."""
        return {}

    def _call(self, given: Mapping[str, Any]) -> TupleDict:
        function, values = type(self)._function, {**self._defaults, **self._options, **given}
        keys = {name: self._key(name) for name in inspect.signature(function).parameters}
        return function(**{name: values[key] for name, key in keys.items() if key in values})

    def _key(self, name: str) -> str:
        name = name.removeprefix("sample_").removesuffix("_tensor")
        return "stream" if name == "current_stream" else self._aliases.get(name, name)

    @staticmethod
    def _bind(names: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names.split()])
        bound = signature.bind_partial(*arguments, **keywords).arguments
        return {name: value for name, value in bound.items() if value is not None}
