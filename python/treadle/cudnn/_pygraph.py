"""`pygraph`: its tensors, plans and execution. Its operations are in its base classes."""

import ctypes
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from treadle import _core
from treadle._errors import Error, UnsupportedError
from treadle.cudnn import _enums, _tensor
from treadle.cudnn._attention_fp8 import Float8Attention
from treadle.cudnn._conv import Conv
from treadle.cudnn._handle import Handle, get_stream
from treadle.cudnn._matmul import Matmul
from treadle.cudnn._norm import Norm
from treadle.cudnn._pointwise import Pointwise
from treadle.cudnn._registry import Registry
from treadle.cudnn._rope import Rope
from treadle.cudnn.datatypes import _library_type

Shapes = Sequence[Sequence[int]]
Pack = dict[Any, Any]
Method = TypeVar("Method", bound=Callable[..., Any])

_NOT_SET = _enums.data_type.NOT_SET
_last_error = threading.local()


def get_last_error_string() -> str:
    """Return the message of this thread's last failure to validate, plan or build."""
    return getattr(_last_error, "message", "")


def _noting_errors(method: Method) -> Method:
    @functools.wraps(method)
    def call(*positional: Any, **keywords: Any) -> Any:
        try:
            return method(*positional, **keywords)
        except Error as error:
            _last_error.message = str(error)
            raise

    return cast(Method, call)


def _also_spelled(**newer: str) -> Callable[[Method], Method]:
    """Take keywords by the names that they had before cuDNN Frontend renamed them."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(*positional: Any, **keywords: Any) -> Any:
            for old in newer.keys() & keywords.keys() if keywords else ():
                keywords[newer[old]] = keywords.pop(old)
            return method(*positional, **keywords)

        return cast(Method, call)

    return decorate


@dataclass(frozen=True)
class knob:
    """The values that an engine takes for one tuning choice. Not all fit every graph."""

    type: Any
    min_value: int
    max_value: int
    stride: int


@dataclass(frozen=True)
class PlanConfig:
    """What `create_execution_plan` takes."""

    engine_id: int
    knobs: dict[Any, int]


def _numbered_knobs(knobs: Mapping[Any, int]) -> dict[int, int]:
    return {int(kind): value for kind, value in knobs.items()}


def _overrides(uids: Sequence[int] | None, shapes: Shapes | None, strides: Shapes | None) -> Any:
    return _core.cudnn.Overrides(uids or [], shapes or [], strides or [])


class pygraph(Float8Attention, Pointwise, Norm, Matmul, Conv, Rope):
    """A graph of operations. It runs on the GPU that is current when it is validated, or on the
    CPU if there is none.

    Kernels are always shared between sizes and shapes can always be overridden, so the two flags
    change nothing. Nor does the hint `sm_version`. A positive `sm_count` is the most SMs that
    plans are made for.

    Operations take arrays in place of graph tensors too, and `execute` then binds them. Each step
    from `create_execution_plans` to `execute` runs those before it that were left out.
    """

    __module__ = "treadle.cudnn"

    # Which of cuDNN Frontend's Python engines serves the graph. Treadle has none.
    selected_engine = None

    def __init__(
        self,
        name: str = "test_graph",
        io_data_type: Any = _NOT_SET,
        intermediate_data_type: Any = _NOT_SET,
        compute_data_type: Any = _NOT_SET,
        handle: Handle | None = None,
        sm_count: int | None = None,
        sm_version: int | None = None,
        kernel_cache: Any = None,
        device_property: Any = None,
        is_dynamic_shape_enabled: bool = False,
        is_override_shape_enabled: bool = False,
    ) -> None:
        self._graph = _core.cudnn.Graph()
        self._registry = Registry()
        self._handle = handle
        # Whether the caller listed or selected a plan itself, which `build` then keeps.
        self._keeps_plans = False
        self._selected: int | None = None
        settings = self._graph.settings
        settings.io_type = _library_type(io_data_type).value
        settings.intermediate_type = (
            _library_type(intermediate_data_type).value
            or settings.io_type
            or _enums.data_type.FLOAT.value
        )
        settings.compute_type = _library_type(compute_data_type).value
        settings.sm_count = sm_count or 0
        settings.overrides_shapes = bool(is_override_shape_enabled)
        if kernel_cache is not None:
            settings.kernel_record = kernel_cache
        if device_property is not None:
            settings.device = device_property

    def tensor(
        self,
        dim: Iterable[int],
        stride: Iterable[int] | None = None,
        data_type: Any = _NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: _tensor.tensor | None = None,
        reordering_type: Any = _enums.tensor_reordering.NONE,
        name: str = "",
        uid: int | None = -1,
        ragged_offset_multiplier: int = 1,
        alignment_value: int = 1,
    ) -> _tensor.tensor:
        """Declare a tensor. Without `stride` it is row-major."""
        result = self._declare(_tensor.tensor()).set_dim(dim).set_data_type(data_type)
        result.set_stride(_tensor.row_major(result.get_dim()) if stride is None else stride)
        result.set_is_virtual(is_virtual).set_is_pass_by_value(is_pass_by_value)
        result.set_ragged_offset(ragged_offset).set_reordering_type(reordering_type)
        result.set_ragged_offset_multiplier(ragged_offset_multiplier).set_name(name)
        result.set_alignment_value(alignment_value)
        return result if uid is None or int(uid) == -1 else result.set_uid(uid)

    @_also_spelled(input="template")
    def tensor_like(
        self, template: Any, name: str = "", is_virtual: bool = False
    ) -> _tensor.tensor:
        """Copy dims, strides and type. A tensor in host memory becomes pass-by-value."""
        return self._declare(
            _tensor.tensor_like(template).set_name(name).set_is_virtual(is_virtual)
        )

    def tensor_scalar(
        self, value: float, scalar_type: Any = _enums.scalar_type.RUNTIME_PARAM, name: str = ""
    ) -> _tensor.tensor:
        """Return a constant that the graph carries. Both kinds give the same results."""
        _enums.scalar_type(scalar_type)
        if isinstance(value, int):
            value, element = int(value), "INT32" if -(2**31) <= value < 2**31 else "INT64"
        else:
            value, element = ctypes.c_float(value).value, "FLOAT"
        result = self.tensor([1], [1], _enums.data_type[element], is_pass_by_value=True, name=name)
        return result._with("_value", value)

    def _declare(self, tensor: _tensor.tensor) -> _tensor.tensor:
        self._graph.add_tensor(tensor)
        return self._registry.add(tensor)

    @property
    def tensors(self) -> dict[str, _tensor.tensor]:
        """The tensors that have a name of their own, by that name."""
        counts = Counter(each.get_name() for each in self._registry.tensors)
        named = {each.get_name(): each for each in self._registry.tensors}
        return {name: each for name, each in named.items() if name and counts[name] == 1}

    def find_tensor(self, name_or_uid: str | int) -> _tensor.tensor | None:
        return self._registry.find(name_or_uid)

    def get_inputs(self) -> list[_tensor.tensor]:
        registry = self._registry
        return [x for x in registry.tensors if not x.get_is_virtual() and x not in registry.results]

    def get_outputs(self) -> list[_tensor.tensor]:
        registry = self._registry
        return [x for x in registry.tensors if not x.get_is_virtual() and x in registry.results]

    def query_tensor_attributes_of_uid(self, uid: int) -> _tensor.tensor:
        result = _tensor.tensor()
        self._graph.copy_tensor(int(uid), result)
        return result

    @_noting_errors
    def validate(self) -> None:
        """Assign uids, and infer the dims, strides and types that are not set."""
        self._graph.validate()
        self._is_validated, self._is_built = True, False
        self._keeps_plans, self._selected = False, None

    def build_operation_graph(self) -> None:
        self.validate()

    @_noting_errors
    @_also_spelled(modes="heuristics")
    def create_execution_plans(self, heuristics: Iterable[Any] | None = None) -> None:
        """List the plans, best first. Every mode gives the same ones."""
        if not self._is_validated:
            self.validate()
        self._graph.create_plans()
        self._is_built, self._selected = False, None

    @_noting_errors
    def create_execution_plan(
        self, engine_id: int, knobs: Mapping[Any, int] | None = None
    ) -> "pygraph":
        """Add the plan that `get_engine_and_knobs_at_index` described, in any process."""
        if not self._is_validated:
            self.validate()
        self._graph.create_plan(engine_id, _numbered_knobs(knobs or {}))
        self._keeps_plans = True
        return self

    @property
    def plans(self) -> list[PlanConfig]:
        indices = range(self.get_execution_plan_count())
        return [PlanConfig(*self.get_engine_and_knobs_at_index(index)) for index in indices]

    def select_plan(self, index: int) -> "pygraph":
        """Make `build_plans` choose this plan, and decline if it is ruled out."""
        if not 0 <= index < self.get_execution_plan_count():
            raise IndexError(
                f"there is no plan {index}; the graph has {self.get_execution_plan_count()}"
            )
        self._is_built, self._keeps_plans, self._selected = False, True, index
        return self

    def _list_plans(self) -> None:
        if self.get_execution_plan_count() == 0:
            self.create_execution_plans()

    @_noting_errors
    def check_support(self) -> None:
        self._list_plans()
        self._graph.check_support()

    @_noting_errors
    def build_plans(self, policy: Any = _enums.build_plan_policy.HEURISTICS_CHOICE) -> None:
        self._list_plans()
        builds_all = _enums.build_plan_policy(policy) is _enums.build_plan_policy.ALL
        if builds_all or self._selected is None:
            self._graph.build_plans(builds_all)
        if self._selected is not None:
            self._graph.build_plan(self._selected)
        self._is_built = True

    @_noting_errors
    def build_plan_at_index(self, index: int) -> "pygraph":
        """Build a plan, and make it the one that `execute` runs."""
        self._graph.build_plan(index)
        self._is_built = True
        return self

    @_also_spelled(modes="heuristics")
    def build(self, heuristics: Iterable[Any] | None = None) -> None:
        """Validate, since tensors may have changed, then list the plans and build one."""
        kept, selected = self.plans if self._keeps_plans else [], self._selected
        self.validate()
        if not (kept and self._list_again(kept, selected)):
            self.create_execution_plans(heuristics)
        self.build_plans()

    def _list_again(self, plans: Sequence[PlanConfig], selected: int | None) -> bool:
        """Put back the caller's plans after `validate`, and tell whether they still serve."""
        try:
            # A deserialised graph has not lost them.
            for plan in plans[self.get_execution_plan_count() :]:
                self._graph.create_plan(plan.engine_id, _numbered_knobs(plan.knobs))
            if selected is None:
                self._graph.check_support()
        except UnsupportedError:
            return False
        self._keeps_plans, self._selected = True, selected
        return True

    def _build_selected(self) -> None:
        """Otherwise a plan that was built before `select_plan` would answer for the graph."""
        if not self._is_built and self._selected is not None:
            self.build_plans()

    def _chosen_plan(self) -> int:
        self._build_selected()
        return int(self._graph.chosen_plan())

    def _rule_out(self, field: str, items: Iterable[Any]) -> "pygraph":
        rules = self._graph.filter
        setattr(rules, field, [*getattr(rules, field), *items])
        return self

    def select_numeric_notes(self, notes: Iterable[Any]) -> "pygraph":
        return self._rule_out("with_numerical_notes", map(int, notes))

    def deselect_numeric_notes(self, notes: Iterable[Any]) -> "pygraph":
        return self._rule_out("without_numerical_notes", map(int, notes))

    def select_behavior_notes(self, notes: Iterable[Any]) -> "pygraph":
        return self._rule_out("with_behavior_notes", map(int, notes))

    def deselect_behavior_notes(self, notes: Iterable[Any]) -> "pygraph":
        return self._rule_out("without_behavior_notes", map(int, notes))

    def deselect_engines(self, engine_names: Iterable[str]) -> "pygraph":
        """Rule out the plans whose names contain one of these."""
        return self._rule_out("without_names", engine_names)

    def deselect_workspace_greater_than(self, workspace_limit: int) -> "pygraph":
        self._graph.filter.most_workspace_bytes = workspace_limit
        return self

    def get_execution_plan_count(self) -> int:
        return int(self._graph.plan_count())

    def get_plan_name_at_index(self, index: int) -> str:
        return str(self._graph.plan_name(index))

    def get_engine_and_knobs_at_index(self, index: int) -> tuple[int, dict[Any, int]]:
        engine, knobs = self._graph.plan_choice(index)
        return engine, {_enums.knob_type(kind): value for kind, value in knobs.items()}

    def get_engine_count(self) -> int:
        return int(self._graph.engine_count())

    def get_knobs_for_engine(self, engine: int) -> list[knob]:
        return [knob(_enums.knob_type(kind), *rest) for kind, *rest in self._graph.knobs_of(engine)]

    def get_behavior_notes(self) -> list[Any]:
        return self.get_behavior_notes_for_plan_at_index(self._chosen_plan())

    def get_behavior_notes_for_plan_at_index(self, index: int) -> list[Any]:
        return [_enums.behavior_note(note) for note in self._graph.behavior_notes(index)]

    def explain(self) -> str:
        """Say what was fused and chosen, and why each other engine declined. Treadle's own."""
        self._build_selected()
        return str(self._graph.explain())

    def get_workspace_size(
        self,
        handle: Handle | None = None,
        override_uids: Sequence[int] | None = None,
        override_shapes: Shapes | None = None,
        override_strides: Shapes | None = None,
    ) -> int:
        return self.get_workspace_size_plan_at_index(
            self._chosen_plan(), handle, override_uids, override_shapes, override_strides
        )

    def get_workspace_size_plan_at_index(
        self,
        index: int,
        handle: Handle | None = None,
        override_uids: Sequence[int] | None = None,
        override_shapes: Shapes | None = None,
        override_strides: Shapes | None = None,
    ) -> int:
        overrides = _overrides(override_uids, override_shapes, override_strides)
        return int(self._graph.workspace_bytes(index, overrides))

    @_also_spelled(tensor_to_device_buffer="tensor_dict")
    def execute(
        self,
        tensor_dict: Pack,
        workspace: Any = None,
        handle: Handle | None = None,
        override_uids: Sequence[int] | None = None,
        override_shapes: Shapes | None = None,
        override_strides: Shapes | None = None,
    ) -> None:
        """Run on the stream of `handle`, or else of the graph's handle, or else on stream 0.

        The keys are graph tensors, uids or names. The values and the workspace are PyTorch tensors,
        DLPack arrays, addresses or objects with a `data_ptr()`.
        """
        if not self._is_built:
            self.build_plans()
        self._run(
            tensor_dict, workspace, None, handle, override_uids, override_shapes, override_strides
        )

    @_also_spelled(tensor_to_device_buffer="tensor_dict")
    def execute_plan_at_index(
        self,
        tensor_dict: Pack,
        workspace: Any = None,
        index: int = 0,
        handle: Handle | None = None,
        override_uids: Sequence[int] | None = None,
        override_shapes: Shapes | None = None,
        override_strides: Shapes | None = None,
    ) -> None:
        self._build_selected()
        if not self._is_built:
            self._list_plans()
            self.build_plan_at_index(index)
        self._run(
            tensor_dict, workspace, index, handle, override_uids, override_shapes, override_strides
        )

    def _run(
        self, pack: Pack, workspace: Any, index: int | None, handle: Handle | None, *lists: Any
    ) -> None:
        handle = handle or self._handle
        stream = 0 if handle is None else get_stream(handle)
        overrides = _overrides(*lists) if any(lists) else None
        self._graph.execute(self._registry.completed(pack), workspace, stream, index, overrides)

    def populate_cuda_graph(
        self, handle: Handle, variant_pack: Pack, workspace: Any, cuda_graph: int
    ) -> None:
        """Put one execution into an empty `cudaGraph_t`, given by its address."""
        self._write_cuda_graph(variant_pack, workspace, cuda_graph, replace=False)

    def update_cuda_graph(
        self, handle: Handle, variant_pack: Pack, workspace: Any, cuda_graph: int
    ) -> None:
        """Point a graph from `populate_cuda_graph` at other buffers."""
        self._write_cuda_graph(variant_pack, workspace, cuda_graph, replace=True)

    def _write_cuda_graph(self, pack: Pack, workspace: Any, address: int, replace: bool) -> None:
        self._build_selected()
        self._graph.write_cuda_graph(
            self._registry.completed(pack), workspace, int(address), replace
        )

    def key(self) -> int:
        return int(self._graph.key())

    def serialize(self) -> bytes:
        """Return the graph and its chosen plan, in the bytes that C++ writes and reads too."""
        self._build_selected()
        return bytes(self._graph.serialize())

    @_noting_errors
    def deserialize(
        self, handle_: Any = None, pyobj: Any = None, enforce_precompiled: bool = False
    ) -> None:
        """Replace the graph by a serialised one, given after a handle or alone."""
        if enforce_precompiled:
            raise UnsupportedError("enforce_precompiled is set, but the bytes hold no machine code")
        if pyobj is None:
            handle_, pyobj = None, handle_
        self._graph.deserialize(
            bytes(iter(pyobj) if isinstance(pyobj, list) else memoryview(pyobj))
        )
        self._handle = handle_ or self._handle
        # The old graph's arrays must not be bound to the new one's uids.
        self._registry = Registry()
        self._is_validated = self._is_built = self._keeps_plans = True
        self._selected = None

    def __repr__(self) -> str:
        return str(self._graph.print())
