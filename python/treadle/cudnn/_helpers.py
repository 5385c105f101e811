"""Ways to make, build and keep graphs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from treadle import _core
from treadle.cudnn._enums import data_type, heur_mode
from treadle.cudnn._handle import Handle
from treadle.cudnn._pygraph import pygraph

Function = Callable[..., Any]


@contextlib.contextmanager
def graph(
    handle: Handle | None,
    name: str = "cudnn_graph",
    io_data_type: Any = data_type.HALF,
    intermediate_data_type: Any = data_type.FLOAT,
    compute_data_type: Any = data_type.FLOAT,
) -> Iterator[tuple[pygraph, list[Any]]]:
    """Yield a new graph and an empty list. Leaving the block builds nothing."""
    yield pygraph(name, io_data_type, intermediate_data_type, compute_data_type, handle), []


def jit(heur_modes: Any = heur_mode.A, **unused: Any) -> Callable[[Function], Function]:
    """Make a function that returns `(graph, tensors)` return the built graph and their uids."""
    modes = [heur_modes] if isinstance(heur_modes, heur_mode) else heur_modes

    def decorate(describe: Function) -> Function:
        @functools.wraps(describe)
        def built(*positional: Any, **keywords: Any) -> tuple[pygraph, list[int]]:
            described, tensors = describe(*positional, **keywords)
            if described.get_execution_plan_count() == 0:
                described.build(modes)
            return described, [each.get_uid() for each in tensors]

        return built

    return decorate


def graph_cache(
    key_fn: Callable[..., Hashable], maxsize: int = 256
) -> Callable[[Function], Function]:
    """Keep a function's results by `key_fn` of its arguments. The oldest is dropped first."""

    def decorate(make: Function) -> Function:
        results: dict[Hashable, Any] = {}
        lock = threading.Lock()

        @functools.wraps(make)
        def cached(*positional: Any, **keywords: Any) -> Any:
            key = key_fn(*positional, **keywords)
            with contextlib.suppress(KeyError):
                return results[key]
            result = make(*positional, **keywords)
            with lock:
                results[key] = result
                if len(results) > maxsize:
                    del results[next(iter(results))]
            return result

        return cached

    return decorate


def create_kernel_cache() -> Any:
    """Return an object that records the kernels of the graphs which are given it."""
    return _core.cudnn.KernelCache()


def create_device_properties(device_id: int | str = 0) -> Any:
    """Take a device's number, or what `serialize()` returned. -1 makes graphs run on the CPU."""
    properties = _core.cudnn.DeviceProperties
    return (
        properties.deserialize(device_id) if isinstance(device_id, str) else properties(device_id)
    )
