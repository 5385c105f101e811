"""`Graph`, which builds a `pygraph` from PyTorch tensors and is then called like a function."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from treadle._errors import Error, InvalidArgumentError
from treadle.cudnn._enums import heur_mode
from treadle.cudnn._handle import Handle, create_handle, set_stream
from treadle.cudnn._pygraph import pygraph
from treadle.cudnn._tensor import tensor
from treadle.cudnn.datatypes import _cudnn_to_torch_data_type

# The rest of what `pygraph` itself defines is its lifecycle, which a Graph runs for the caller.
_DECLARATIONS = {"tensor", "tensor_like", "tensor_scalar"}
_PASSED_THROUGH = {
    "get_workspace_size", "get_workspace_size_plan_at_index", "serialize", "deserialize", "explain",
    "query_tensor_attributes_of_uid", "tensors", "find_tensor", "plans", "selected_engine",
}  # fmt: skip


class Graph:
    """Inside `with`, operations take PyTorch tensors too. Leaving the block builds the graph.

    Tensors are named "<node>::<keyword or position>" and "<node>::<result>", where a node without
    a name is "<method>.<count>". Without a `Handle`, calls run on PyTorch's current stream.
    """

    __module__ = "treadle.cudnn"

    def __init__(
        self,
        *,
        handle: Handle | str | None = None,
        inputs: Sequence[Any] | None = None,
        outputs: Sequence[Any] | None = None,
        heuristics: Sequence[Any] | None = None,
        workspace_alloc: bool = True,
        **pygraph_kwargs: Any,
    ) -> None:
        self._graph = pygraph(**pygraph_kwargs)
        self._handle = handle
        self._wanted = (inputs or (), outputs or ())
        self._heuristics = heuristics or [heur_mode.A, heur_mode.FALLBACK]
        self._allocates_workspace = workspace_alloc
        self._workspace: Any = None
        self._is_open = False
        self._counts: Counter[str] = Counter()
        self._nodes: set[str] = set()
        self._named: dict[str, tensor] = {}
        # By id. Each PyTorch tensor is held, so that no other takes its id.
        self._stand_ins: dict[int, tuple[Any, tensor]] = {}
        self._results: list[tensor] = []
        self._inputs: list[tensor] = []
        self._outputs: list[tensor] = []

    def __enter__(self) -> "Graph":
        if self._is_open or self._nodes:
            raise Error("this Graph has been entered before; make a new one")
        self._is_open = True
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        self._is_open = False
        if error_type is not None:
            return
        for key in self._wanted[1]:
            if not isinstance(key, int):
                self._find(key).set_output(True)
        self._graph.build(self._heuristics)
        self.set_io_tuples(*self._wanted)
        if self._allocates_workspace:
            import torch

            size = self._graph.get_workspace_size()
            self._workspace = torch.empty(size, dtype=torch.uint8, device=self._device())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(self._graph, name)
        if name in _PASSED_THROUGH or name in _DECLARATIONS:
            return method
        if name in vars(pygraph):
            raise Error(f"a Graph is built on leaving its block and run by a call, not by {name}")
        return functools.partial(self._record, name)

    def _record(self, method: str, /, *positional: Any, **keywords: Any) -> Any:
        if not self._is_open:
            raise Error(f"{method} is called outside the Graph's `with` block")
        node = keywords.pop("name", "") or f"{method}.{self._counts[method]}"
        self._counts[method] += 1
        if node in self._nodes:
            raise InvalidArgumentError(f"a node is named {node!r} already; give each its own name")
        self._nodes.add(node)
        returned = getattr(self._graph, method)(
            *(self._argument(f"{node}::{place}", x) for place, x in enumerate(positional)),
            **{key: self._argument(f"{node}::{key}", x) for key, x in keywords.items()},
            name=node,
        )
        for result in returned if isinstance(returned, list) else [returned]:
            if result is not None:
                self._named[result.get_name()] = result
                self._results.append(result)
        return returned

    def _argument(self, name: str, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self._argument(f"{name}::{i}", x) for i, x in enumerate(value))
        if hasattr(value, "__dlpack__"):
            if id(value) not in self._stand_ins:
                self._stand_ins[id(value)] = (value, self._graph.tensor_like(value, name))
            value = self._stand_ins[id(value)][1]
        if isinstance(value, tensor):
            self._named[name] = value
        return value

    def _find(self, key: Any) -> tensor:
        if isinstance(key, tensor):
            return key
        if id(key) in self._stand_ins:
            return self._stand_ins[id(key)][1]
        if isinstance(key, str) and key in self._named:
            return self._named[key]
        if isinstance(key, str | int):
            for each in self._named.values():
                if key in (each.get_name(), each.get_uid()):
                    return each
        raise InvalidArgumentError(
            f"{key!r} is no tensor of this Graph, whose names are {', '.join(self._named)}"
        )

    def set_io_tuples(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Say what a call takes and returns, by names, uids, graph tensors or PyTorch tensors."""
        if self._is_open:
            self._wanted = (inputs, outputs)
            return
        self._inputs = [self._find(key) for key in inputs]
        self._outputs = [self._find(key) for key in outputs]

    def __call__(
        self, *arguments: Any, handle: Handle | str | None = None, workspace: Any = None
    ) -> Any:
        """Take the inputs in order and return the outputs, or take a dict and add them to it."""
        if len(arguments) == 1 and isinstance(arguments[0], dict):
            mapping = arguments[0]
            pack = {self._find(key): value for key, value in mapping.items()}
            for result in self._allocate_results(pack):
                mapping[result.get_name()] = pack[result]
            self._run(pack, handle, workspace)
            return mapping
        if len(arguments) != len(self._inputs) or not self._outputs:
            raise Error(
                f"the call has {len(arguments)} arguments, and the Graph {len(self._inputs)} "
                f"inputs and {len(self._outputs)} outputs; see set_io_tuples"
            )
        pack = dict(zip(self._inputs, arguments, strict=True))
        self._allocate_results(pack)
        self._run(pack, handle, workspace)
        outputs = [pack[each] for each in self._outputs]
        return outputs if len(outputs) > 1 else outputs[0]

    def _device(self) -> str:
        return "cuda" if self._graph._graph.runs_on_gpu() else "cpu"

    def _allocate_results(self, pack: dict[tensor, Any]) -> list[tensor]:
        import torch

        added = []
        for result in (*self._results, *self._outputs):
            if result not in pack and not result.get_is_virtual():
                dtype = _cudnn_to_torch_data_type(result.get_data_type())
                layout = (result.get_dim(), result.get_stride())
                pack[result] = torch.empty_strided(*layout, dtype=dtype, device=self._device())
                added.append(result)
        return added

    def _run(self, pack: dict[tensor, Any], handle: Any, workspace: Any) -> None:
        import torch

        handle = handle or self._handle
        if handle in (None, "auto"):
            handle = create_handle()
            if self._device() == "cuda":
                set_stream(handle, torch.cuda.current_stream().cuda_stream)
        self._graph.execute(pack, self._workspace if workspace is None else workspace, handle)
