"""Builds ONNX models, runs them in ONNX Runtime on the device under test, and says what is owed."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor

import treadle.onnx
from harness import device, emulator
from harness.check import describe_mismatch
from harness.memory import guards_are_intact, placed, poisoned

Tensors = Mapping[str, Tensor]

DEVICE = "cpu" if device.NAME == "cpu" else "cuda"
# Earlier releases refuse the attributes that opset 25 added, before any provider sees the model.
HAS_WINDOWS = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 32)
INPUTS = ("q", "k", "v", "mask", "past_k", "past_v", "lengths")
OUTPUTS = ("y", "present_k", "present_v", "scores")
TYPES = {
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.bool: TensorProto.BOOL,
}


def from_numpy(array: np.ndarray) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())


def attention_node(inputs: Tensors, outputs: Sequence[str], **attributes: Any) -> onnx.NodeProto:
    """Takes those of `INPUTS` and `OUTPUTS` that are given."""

    def ports(names: Sequence[str], given: Any) -> list[str]:
        return " ".join(name if name in given else "" for name in names).rstrip().split(" ")

    return helper.make_node(
        "Attention", ports(INPUTS, inputs), ports(OUTPUTS, outputs), "attend", **attributes
    )


def model_of(
    nodes: Sequence[onnx.NodeProto],
    inputs: Tensors,
    outputs: Tensors,
    opset: int = 24,
    constants: Tensors | None = None,
) -> onnx.ModelProto:
    """The model knows its tensors' types, and leaves their shapes to each run."""

    def values(tensors: Tensors) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(n, TYPES[x.dtype], None) for n, x in tensors.items()]

    held = [onnx.numpy_helper.from_array(x.numpy(), n) for n, x in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", values(inputs), values(outputs), held)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=11)


def session_of(model: onnx.ModelProto, **settings: Any) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return treadle.onnx.session(model.SerializeToString(), DEVICE, options=options, **settings)


@contextlib.contextmanager
def bound(session: Any, inputs: Tensors, outputs: Tensors) -> Iterator[Any]:
    """Yields a binding of tensors that are in `device.MEMORY`."""
    binding = session.io_binding()
    with emulator.Registry() as registry:
        for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, x in tensors.items():
                if device.NAME == "emulator":
                    registry.add(x.untyped_storage())
                # The runtime takes no null address, which an empty tensor has.
                address = x.data_ptr() or x.untyped_storage().data_ptr()
                bind(name, DEVICE, 0, TYPES[x.dtype], list(x.shape), address)
        yield binding


def run(session: Any, inputs: Tensors, like: Tensors) -> dict[str, Tensor]:
    """Runs on copies of the inputs amid poison, into poison shaped as `like`."""
    given = {name: placed(x) for name, x in inputs.items()}
    results = {name: poisoned(x.shape, x.dtype) for name, x in like.items()}
    with bound(session, given, results) as binding:
        session.run_with_iobinding(binding)
    assert all(guards_are_intact(x) for x in results.values())
    for name, x in given.items():
        torch.testing.assert_close(x.cpu(), inputs[name], rtol=0, atol=0, equal_nan=True)
    return {name: x.cpu() for name, x in results.items()}


@contextlib.contextmanager
def counted() -> Iterator[Counter[tuple[str, str]]]:
    """Yields what holds, after the block, the steps that each (operator, engine) ran in it."""
    before, calls = Counter(treadle.engine_calls()), Counter[tuple[str, str]]()
    yield calls
    calls.update(Counter(treadle.engine_calls()) - before)


def expected(
    nodes: Sequence[onnx.NodeProto], inputs: Tensors, opset: int = 24
) -> dict[str, Tensor]:
    """Returns every value of the nodes by ONNX's reference, in float64. NaN is taken for 0."""
    from onnx.reference.ops.op_attention import _compute_attention

    values = {
        name: (x.double().nan_to_num(0, np.inf, -np.inf) if x.is_floating_point() else x).cpu()
        for name, x in inputs.items()
    }
    for node in nodes:
        attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        given = [values.get(name) for name in node.input]
        if node.op_type == "TensorScatter":
            values[node.output[0]] = _scattered(*given, **attributes)
            continue
        q, k, _, mask, past_k = (*given, None, None)[:5]
        if mask is not None:
            # The reference broadcasts neither a causal mask's rows, nor in opset 23 its columns.
            total = k.shape[-2] + (0 if past_k is None else past_k.shape[2])
            columns = total if opset == 23 or mask.dim() == 0 else mask.shape[-1]
            mask = mask if mask.dtype == torch.bool else mask.double()
            given[3] = mask.expand(*mask.shape[:-2], q.shape[-2], columns)
        arrays = [None if x is None else x.numpy() for x in given]
        attributes.pop("softmax_precision", None)
        results = list(_compute_attention(*arrays, **attributes))
        if not attributes.get("qk_matmul_output_mode"):
            # It also caps the scores of mode 0, which the specification leaves raw.
            results[3] = _compute_attention(*arrays, **attributes | {"softcap": 0})[3]
        values |= {n: from_numpy(x) for n, x in zip(node.output, results, strict=False) if n}
    return values


def _scattered(
    past: Tensor, update: Tensor, indices: Tensor | None = None, axis: int = -2, mode: bytes = b""
) -> Tensor:
    """A row that a linear cache has no room for is dropped."""
    present, capacity = past.clone(), past.shape[axis]
    for batch, row in np.ndindex(len(past), update.shape[axis]):
        place = row + (0 if indices is None else int(indices[batch]))
        place = place % capacity if mode == b"circular" else place
        if 0 <= place < capacity:
            present.movedim(axis, 1)[batch, place] = update.movedim(axis, 1)[batch, row]
    return present


def assert_close(results: Tensors, wanted: Tensors, label: object = "") -> None:
    """For inputs of about unit size. Caches must be exact."""
    report = ""
    for name, actual in results.items():
        # Weights and results are rounded to 16 bits once each. In wider types the sums err more.
        roundings = 0 if "present" in name else 2 if actual.itemsize == 2 else 32
        sizes = wanted[name].abs().nan_to_num(posinf=0).clamp(min=1)
        allowed = roundings * torch.finfo(actual.dtype).eps * sizes
        report += describe_mismatch(name, actual.cpu(), wanted[name], allowed)
    assert not report, f"{label}\n{report}"


def decode_nodes(**attributes: Any) -> list[onnx.NodeProto]:
    """A step over an external cache, for `decode_inputs`."""
    writes = [
        helper.make_node("TensorScatter", [f"cache_{x}", x, "starts"], [f"present_{x}"], f"put_{x}")
        for x in "kv"
    ]
    ports = ["q", "present_k", "present_v", "", "", "", "lengths"]
    return [*writes, helper.make_node("Attention", ports, ["y"], "attend", **attributes)]


def decode_inputs(
    starts: Sequence[int], dtype: torch.dtype = torch.float16, capacity: int = 40, seed: int = 0
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    shapes = {"q": (4, 1), "k": (2, 1), "v": (2, 1)}
    shapes |= {"cache_k": (2, capacity), "cache_v": (2, capacity)}
    floats = {
        name: torch.randn(len(starts), *dims, 32, generator=generator).to(dtype)
        for name, dims in shapes.items()
    }
    return floats | {"starts": torch.tensor(starts), "lengths": torch.tensor(starts) + 1}
