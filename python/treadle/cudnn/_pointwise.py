"""`pygraph`'s pointwise operations, reductions and views."""

import builtins
from collections.abc import Callable, Sequence
from typing import Any

from treadle.cudnn import _enums
from treadle.cudnn._recorder import Recorder, numbered, optional_float
from treadle.cudnn._tensor import tensor

Method = Callable[..., tensor]

_NOT_SET = _enums.data_type.NOT_SET
_LARGEST = 2**63 - 1


def _record(
    graph: Recorder, operation: str, name: str, compute: Any, *inputs: tensor, **options: Any
) -> tensor:
    return graph._add_one(operation, name, compute, numbered(inputs), "OUT_0", **options)


def _relu_options(*values: float | None) -> dict[str, float | None]:
    names = ("negative_slope", "lower_clip", "upper_clip")
    return {name: optional_float(value) for name, value in zip(names, values, strict=False)}


# The families differ only in their keywords.
def _of_input(operation: str) -> Method:
    def method(
        self: Recorder, input: tensor, compute_data_type: Any = _NOT_SET, name: str = ""
    ) -> tensor:
        return _record(self, operation, name, compute_data_type, input)

    return method


def _of_a_and_b(operation: str) -> Method:
    def method(
        self: Recorder, a: tensor, b: tensor, compute_data_type: Any = _NOT_SET, name: str = ""
    ) -> tensor:
        return _record(self, operation, name, compute_data_type, a, b)

    return method


def _of_two_inputs(operation: str) -> Method:
    def method(
        self: Recorder,
        input0: tensor,
        input1: tensor,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        return _record(self, operation, name, compute_data_type, input0, input1)

    return method


def _comparison(operation: str) -> Method:
    def method(
        self: Recorder,
        input: tensor,
        comparison: tensor,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        return _record(self, operation, name, compute_data_type, input, comparison)

    return method


def _backward(operation: str) -> Method:
    def method(
        self: Recorder,
        loss: tensor,
        input: tensor,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        return _record(self, operation, name, compute_data_type, loss, input)

    return method


class Pointwise(Recorder):
    identity = _of_input("identity")
    abs = _of_input("abs")
    neg = _of_input("neg")
    ceil = _of_input("ceil")
    floor = _of_input("floor")
    exp = _of_input("exp")
    log = _of_input("log")
    sqrt = _of_input("sqrt")
    rsqrt = _of_input("rsqrt")
    reciprocal = _of_input("reciprocal")
    sin = _of_input("sin")
    cos = _of_input("cos")
    tan = _of_input("tan")
    erf = _of_input("erf")
    tanh = _of_input("tanh")
    sigmoid = _of_input("sigmoid")
    elu = _of_input("elu")
    gelu = _of_input("gelu")
    gelu_approx_tanh = _of_input("gelu_approx_tanh")
    softplus = _of_input("softplus")
    logical_not = _of_input("logical_not")

    add = _of_a_and_b("add")
    sub = _of_a_and_b("sub")
    mul = _of_a_and_b("mul")
    div = _of_a_and_b("div")
    add_square = _of_a_and_b("add_square")
    logical_and = _of_a_and_b("logical_and")
    logical_or = _of_a_and_b("logical_or")

    max = _of_two_inputs("max")
    min = _of_two_inputs("min")
    mod = _of_two_inputs("mod")
    pow = _of_two_inputs("pow")

    cmp_eq = _comparison("cmp_eq")
    cmp_neq = _comparison("cmp_neq")
    cmp_gt = _comparison("cmp_gt")
    cmp_ge = _comparison("cmp_ge")
    cmp_lt = _comparison("cmp_lt")
    cmp_le = _comparison("cmp_le")

    tanh_backward = _backward("tanh_backward")
    sigmoid_backward = _backward("sigmoid_backward")
    elu_backward = _backward("elu_backward")
    gelu_backward = _backward("gelu_backward")
    gelu_approx_tanh_backward = _backward("gelu_approx_tanh_backward")
    softplus_backward = _backward("softplus_backward")

    def bias(
        self, input: tensor, bias: tensor, compute_data_type: Any = _NOT_SET, name: str = ""
    ) -> tensor:
        return _record(self, "add", name, compute_data_type, input, bias)

    def scale(
        self, input: tensor, scale: tensor, compute_data_type: Any = _NOT_SET, name: str = ""
    ) -> tensor:
        return _record(self, "mul", name, compute_data_type, input, scale)

    def binary_select(
        self,
        input0: tensor,
        input1: tensor,
        mask: tensor,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        return _record(self, "binary_select", name, compute_data_type, input0, input1, mask)

    def gen_index(
        self, input: tensor, axis: int, compute_data_type: Any = _NOT_SET, name: str = ""
    ) -> tensor:
        return _record(self, "gen_index", name, compute_data_type, input, axis=int(axis))

    def relu(
        self,
        input: tensor,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        options = _relu_options(negative_slope, lower_clip, upper_clip)
        return _record(self, "relu", name, compute_data_type, input, **options)

    def relu_backward(
        self,
        loss: tensor,
        input: tensor,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        options = _relu_options(negative_slope, lower_clip, upper_clip)
        return _record(self, "relu_backward", name, compute_data_type, loss, input, **options)

    def leaky_relu(
        self,
        input: tensor,
        negative_slope: float,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        return self.relu(input, negative_slope, None, None, compute_data_type, name)

    def leaky_relu_backward(
        self,
        loss: tensor,
        input: tensor,
        negative_slope: float,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        return self.relu_backward(loss, input, negative_slope, None, None, compute_data_type, name)

    def swish(
        self,
        input: tensor,
        swish_beta: float | None = None,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        beta = optional_float(swish_beta)
        return _record(self, "swish", name, compute_data_type, input, swish_beta=beta)

    def swish_backward(
        self,
        loss: tensor,
        input: tensor,
        compute_data_type: Any = _NOT_SET,
        swish_beta: float | None = None,
        name: str = "",
    ) -> tensor:
        beta = optional_float(swish_beta)
        return _record(
            self, "swish_backward", name, compute_data_type, loss, input, swish_beta=beta
        )

    def reduction(
        self,
        input: tensor,
        mode: Any,
        compute_data_type: Any = _NOT_SET,
        name: str = "",
        group_offset: tensor | None = None,
        out_dims: Sequence[int] = (),
    ) -> tensor:
        """Reduce the dims that the caller sets to 1 on the result, or in `out_dims`."""
        inputs = {"input": input, "group_offset": group_offset}
        number = _enums.reduction_mode(mode).value or None
        result = self._add_one("reduction", name, compute_data_type, inputs, "Y", mode=number)
        return result.set_dim(out_dims or ())

    def reshape(
        self,
        input: tensor,
        name: str = "",
        reshape_mode: Any = _enums.reshape_mode.VIEW_ONLY,
        compute_data_type: Any = _NOT_SET,
        out_dims: Sequence[int] = (),
    ) -> tensor:
        """The caller sets the result's dims, or gives them as `out_dims`."""
        # Since release 1.29 the mode comes second.
        if isinstance(name, _enums.reshape_mode):
            name, reshape_mode = "", name
        logical = _enums.reshape_mode(reshape_mode) is _enums.reshape_mode.LOGICAL
        result = self._add_one("reshape", name, None, {"input": input}, "Y", logical=logical)
        return result.set_dim(out_dims or ())

    def slice(
        self,
        input: tensor,
        slices: Sequence[builtins.slice] = (),
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        steps = [1 if part.step is None else part.step for part in slices]
        bounds = {
            "starts": [part.start or 0 for part in slices],
            "stops": [_LARGEST if part.stop is None else part.stop for part in slices],
            "steps": steps if any(step != 1 for step in steps) else None,
        }
        return self._add_one("slice", name, compute_data_type, {"input": input}, "Y", **bounds)

    def transpose(
        self,
        input: tensor,
        permutation: Sequence[int],
        compute_data_type: Any = _NOT_SET,
        name: str = "",
    ) -> tensor:
        inputs, axes = {"input": input}, list(permutation)
        return self._add_one("transpose", name, compute_data_type, inputs, "Y", permutation=axes)

    def concatenate(
        self,
        inputs: Sequence[tensor],
        axis: int,
        in_place_index: int | None = None,
        name: str = "",
        compute_data_type: Any = _NOT_SET,
        out_dims: Sequence[int] = (),
    ) -> tensor:
        options = {"axis": int(axis), "in_place_index": in_place_index}
        result = self._add_one("concatenate", name, None, numbered(inputs), "Y", **options)
        return result.set_dim(out_dims or ())
