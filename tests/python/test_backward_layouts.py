"""Strides of what the backward pass reads and writes, and the input it refuses."""

import re
from dataclasses import replace
from typing import Any

import pytest
import torch

import treadle
from harness import device
from harness.backward import (
    assert_gradients_match,
    attention_backward,
    backward_arguments,
    both_modes,
    check_backward,
    poisoned_gradients,
    run_backward,
)
from harness.case import Case
from harness.memory import guards_are_intact, is_untouched, placed, poisoned
from harness.reference import Arguments

SMALL = Case(batch=2, heads=4, k_heads=2, sq=33, skv=70, causal=True, lse_gradient=True)
PACKED = replace(SMALL, sq=70, skv=150, q_offsets=(2, 9, 66), kv_offsets=(0, 100, 150))


@both_modes
@pytest.mark.parametrize("k_heads", [2, 4])
@pytest.mark.parametrize(
    ("layout", "storage"), [("bhsd", "bhsd"), ("bhsd", "bshd"), ("bshd", "sbhd"), ("bshd", "hsbd")]
)
def test_outer_strides(layout: str, storage: str, k_heads: int, deterministic: bool) -> None:
    case = replace(SMALL, k_heads=k_heads, layout=layout, storage=storage, gaps=True)
    check_backward(replace(case, deterministic=deterministic))


@pytest.mark.parametrize("storage", ["shd", "hsd"])
def test_packed_strides(storage: str) -> None:
    check_backward(replace(PACKED, storage=storage, gaps=True))


@pytest.mark.parametrize("case", [SMALL, PACKED], ids=["dense", "packed"])
@pytest.mark.parametrize(
    "name", ["out", "lse", "grad_out", "grad_lse", "grad_q", "grad_k", "grad_v"]
)
def test_each_tensor_has_strides_of_its_own(name: str, case: Case) -> None:
    arguments = backward_arguments(case)
    tensor = (poisoned_gradients(arguments) | arguments)[name]
    outer = tensor.dim() - (0 if name.endswith("lse") else 1)
    order = [*reversed(range(outer)), *range(outer, tensor.dim())]
    check_backward(case, arguments | {name: placed(tensor, order=order, gaps=True)})


@pytest.mark.parametrize("case", [SMALL, PACKED], ids=["dense", "packed"])
def test_gradients_that_arrive_from_a_plain_sum(case: Case) -> None:
    arguments = backward_arguments(case)
    for name in ("grad_out", "grad_lse"):
        arguments[name] = placed(arguments[name].new_ones(1)).expand_as(arguments[name])
    check_backward(case, arguments)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_inputs_with_zero_strides_get_whole_gradients(axis: int) -> None:
    arguments = SMALL.arguments()
    shared = {x: arguments[x].narrow(axis, 0, 1).expand_as(arguments[x]) for x in "qkv"}
    check_backward(SMALL, arguments | shared)


@both_modes
def test_inputs_and_gradients_as_slices_of_one_buffer_each(deterministic: bool) -> None:
    case = Case(batch=2, sq=50, skv=50, deterministic=deterministic)
    arguments = case.arguments()
    fused = placed(torch.stack([arguments[x] for x in "qkv"], 2))
    arguments = backward_arguments(case, arguments | dict(zip("qkv", fused.unbind(2), strict=True)))
    buffer = poisoned(fused.shape, fused.dtype)
    gradients = dict(zip("qkv", buffer.unbind(2), strict=True))
    attention_backward(**arguments, **{f"grad_{name}": x for name, x in gradients.items()})
    assert guards_are_intact(buffer)
    assert_gradients_match(arguments, gradients)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("asked", [False, True])
def test_gradients_that_treadle_allocates(asked: bool) -> None:
    arguments = backward_arguments(replace(PACKED, bias="hqk", sinks=True))
    result = treadle.attention_backward(**arguments, bias_gradient=asked, sinks_gradient=asked)
    assert treadle.last_engine() == device.ENGINE
    assert isinstance(result, treadle.Gradients)
    gradients = {name: x for name, x in vars(result).items() if x is not None}
    assert list(gradients) == ["q", "k", "v", "bias", "sinks"][: 5 if asked else 3]
    assert all(x.dtype == arguments[name].dtype for name, x in gradients.items())
    assert_gradients_match(arguments, gradients)


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("name", ["q", "out", "grad_out", "grad_q", "grad_v"])
def test_misaligned_torch_tensors(name: str) -> None:
    arguments = backward_arguments(SMALL)
    tensor = (poisoned_gradients(arguments) | arguments)[name]
    shifted = poisoned((tensor.numel() + 1,), tensor.dtype)[1:].view(tensor.shape)
    for awkward in (shifted, poisoned((*tensor.shape, 2), tensor.dtype)[..., 0]):
        check_backward(SMALL, arguments | {name: awkward.copy_(tensor)})


def test_the_inputs_are_left_as_they_were() -> None:
    arguments = backward_arguments(replace(SMALL, sinks=True))
    before = {name: x.clone() for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    run_backward(arguments)
    for name, tensor in before.items():
        assert torch.equal(arguments[name], tensor), name
        assert guards_are_intact(arguments[name]), name


def refusal(case: Case, changes: Arguments, error: type[Exception] = ValueError) -> str:
    """Returns the message, having checked that the gradients are still poison."""
    arguments = backward_arguments(case)
    buffers = poisoned_gradients(arguments)
    with pytest.raises(error) as caught:
        attention_backward(**(arguments | buffers | changes))
    assert isinstance(caught.value, treadle.Error)
    assert all(map(is_untouched, buffers.values()))
    return str(caught.value)


# The argument, its bad shape and type, and the text that shows the fault in the message.
FAULTS: list[tuple[str, tuple[int, ...] | None, Any, str]] = [
    ("out", None, None, "None"),
    ("out", (2, 33, 4, 32), torch.bfloat16, "32"),
    ("out", (2, 33, 4, 64), torch.float32, "float32"),
    ("lse", None, None, "None"),
    ("lse", (2, 4, 35), torch.float32, "35"),
    ("lse", (2, 4, 33), torch.bfloat16, "bfloat16"),
    ("grad_out", None, None, "None"),
    ("grad_out", (2, 31, 4, 64), torch.bfloat16, "31"),
    ("grad_out", (2, 33, 4, 64), torch.float16, "float16"),
    ("grad_lse", (2, 5, 33), torch.float32, "5"),
    ("grad_lse", (2, 4, 33), torch.int32, "int32"),
    ("grad_q", (2, 39, 4, 64), torch.bfloat16, "39"),
    ("grad_k", (2, 70, 4, 64), torch.bfloat16, "4"),
    ("grad_v", (2, 70, 2, 64), torch.float32, "float32"),
    ("grad_bias", (2, 4, 33, 70), torch.bfloat16, "4"),
    ("grad_sinks", (9,), torch.float32, "9"),
    ("bias", (2, 3, 33, 70), torch.bfloat16, "3"),
]


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "shown"), FAULTS, ids=[f"{x[0]}-{x[3]}" for x in FAULTS]
)
def test_a_bad_argument_is_named_with_its_value(
    name: str, shape: tuple[int, ...] | None, dtype: Any, shown: str
) -> None:
    changes = {name: None if shape is None else poisoned(shape, dtype)}
    if name == "bias":
        changes["grad_bias"] = None
    message = refusal(replace(SMALL, bias="qk", sinks=True), changes)
    assert re.search(rf"\b{name}\b", message), message
    assert shown in message


@pytest.mark.parametrize(
    ("case", "name"),
    [(SMALL, "bias"), (SMALL, "sinks"), (replace(SMALL, bias="qk", bias_dtype=torch.bool), "bias")],
    ids=["no bias", "no sinks", "boolean bias"],
)
def test_a_gradient_that_does_not_exist_is_refused(case: Case, name: str) -> None:
    assert name in refusal(case, {f"{name}_gradient": True})


@pytest.mark.parametrize("name", ["q", "out", "grad_out", "grad_k", "kv_lengths"])
def test_a_gradient_may_not_overlap_another_argument(name: str) -> None:
    case = Case(sq=50, skv=50, kv_lengths=(50,))
    memory = poisoned((1, 50, 2, 64), case.dtype)
    other = memory.flatten().view(torch.int32)[-1:] if name == "kv_lengths" else memory
    assert "overlap" in refusal(case, {"grad_q": memory, name: other})
    assert is_untouched(memory)


@pytest.mark.devices("cuda", "emulator")
@pytest.mark.parametrize(
    ("case", "shown"), [(Case(dtype=torch.float64), "float64"), (Case(d=584), "584")]
)
def test_what_the_gpu_does_not_serve_does_not_fall_back(case: Case, shown: str) -> None:
    message = refusal(case, {}, treadle.UnsupportedError)
    assert "sm90" in message
    assert shown in message
