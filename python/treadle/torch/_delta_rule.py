"""The operators treadle::delta_rule, its derivative, and its update of a state in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._delta_rule import Arrays, Options
from treadle._dtensors import beside, mark_written
from treadle._errors import InvalidArgumentError, UnsupportedError
from treadle._torch_state import is_differentiated, is_intercepted
from treadle.torch._wanted import with_gaps

# The results are contiguous whatever the inputs' strides.
_TAGS = (torch.Tag.pt2_compliant_tag,)
_ARRAYS = len(Arrays._fields)
_DIFFERENTIABLE = Arrays._fields.index("offsets")
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor beta, Tensor? decay, Tensor? write, "
    "Tensor? initial_state, Tensor? a_log, Tensor? dt_bias, Tensor? offsets, Tensor? state_slots, "
    "float? scale, int updates_per_token, bool normalize_qk, str decay_activation, "
    "float? lower_bound, str beta_activation, bool transposed_states, bool batch_invariant, "
    "str? engine"
)

_library = torch.library.Library("treadle", "FRAGMENT")
# A result that is not wanted has no elements.
_library.define(f"delta_rule({_INPUTS}, bool[2] wanted) -> (Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"delta_rule_update({_INPUTS.replace('Tensor? initial', 'Tensor(a!) initial')}) -> Tensor",
    tags=_TAGS,
)
# It returns those of the gradients that are wanted.
_library.define(
    f"delta_rule_backward({_INPUTS}, Tensor grad_out, Tensor? grad_final_state, "
    f"bool[{_DIFFERENTIABLE}] wanted) -> Tensor[]",
    tags=_TAGS,
)
_forward = torch.ops.treadle.delta_rule.default
_update = torch.ops.treadle.delta_rule_update.default
_backward = torch.ops.treadle.delta_rule_backward.default


def _check(arrays: Arrays) -> None:
    """Refuse what would otherwise fail in the dispatcher, or as the results are allocated."""
    for position, (name, array) in enumerate(zip(Arrays._fields, arrays, strict=True)):
        if not isinstance(array, Tensor) and (array is not None or position < 4):
            raise InvalidArgumentError(
                f"{name} is a {type(array).__name__}, but must be a tensor, as PyTorch follows q"
            )
        if position < 3 and array.dim() != 4:
            raise InvalidArgumentError(
                f"{name} has shape {tuple(array.shape)}, but must be (batch, tokens, heads, size)"
            )


def delta_rule(
    arrays: Arrays, options: Options, update_state: bool, return_state: bool, engine: str | None
) -> Any:
    """Serve `treadle.delta_rule` where PyTorch has to see the call."""
    _check(arrays)
    if not update_state:
        return _forward(*arrays, *options, engine, [True, return_state])
    if arrays.initial_state is None:
        raise InvalidArgumentError("update_state needs an initial_state to write over")
    if is_differentiated(torch, arrays):
        raise UnsupportedError(
            "autograd follows an argument, but update_state has no backward pass; call it under "
            "torch.no_grad(), or use return_state"
        )
    out = _update(*arrays, *options, engine)
    mark_written(arrays.initial_state)
    return out, arrays.initial_state


def transition(arrays: Arrays, options: Options, engine: str | None) -> tuple[Tensor, Tensor]:
    """Return the final states from the identity with nothing written, and from zeros."""
    _check(arrays)
    k, v = arrays.k, arrays.v
    # Nothing reads q, which only gives the number of tokens.
    arrays = arrays._replace(q=k.detach()[:, :: max(options.updates_per_token, 1)])
    is_seen = is_intercepted(torch, arrays) or is_differentiated(torch, arrays)
    run = _forward if is_seen else _run_forward
    offset = run(*arrays, *options, engine, [False, True])[1]
    size = k.shape[3]
    eye = beside(k, torch.eye(size, dtype=offset.dtype, device=k.device))
    identity = eye.expand(*offset.shape[:3], size)
    zeros = v.new_zeros(*v.shape[:3], size)
    write = None if arrays.write is None else zeros[..., 0]
    arrays = arrays._replace(v=zeros, write=write, initial_state=identity)
    return run(*arrays, *options, engine, [False, True])[1], offset


def _split(arguments: Sequence[Any]) -> tuple[Arrays, Options, Sequence[Any]]:
    end = _ARRAYS + len(Options._fields)
    return Arrays(*arguments[:_ARRAYS]), Options(*arguments[_ARRAYS:end]), arguments[end:]


def _output_shape(arrays: Arrays) -> tuple[int, ...]:
    return (arrays.v.shape[0], arrays.q.shape[1], *arrays.v.shape[2:])


# The fake kernels also allocate for the real ones, so traced and real strides cannot disagree.
def _empty_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    arrays, options, (_engine, wanted) = _split(arguments)
    count, _, heads, values = arrays.v.shape
    if arrays.offsets is not None:
        count = torch.sym_max(arrays.offsets.numel() - 1, 0)
    keys = arrays.q.shape[3]
    sizes = (values, keys) if options.transposed_states else (keys, values)
    state = arrays.v.new_empty((count, heads, *sizes) if wanted[1] else 0, dtype=torch.float32)
    return arrays.v.new_empty(_output_shape(arrays) if wanted[0] else 0), state


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    arrays, options, (engine, wanted) = _split(arguments)
    results = _empty_results(*arguments)
    out, state = (is_wanted and x for x, is_wanted in zip(results, wanted, strict=True))
    _core.delta_rule(arrays, options, False, out, state, engine, None)
    return results


def _empty_output(*arguments: Any) -> Any:
    arrays = Arrays(*arguments[:_ARRAYS])
    return arrays.v.new_empty(_output_shape(arrays))


def _run_update(*arguments: Any) -> Any:
    arrays, options, (engine,) = _split(arguments)
    return _core.delta_rule(arrays, options, True, _empty_output(*arrays), False, engine, None)[0]


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    pairs = zip(arguments[:_DIFFERENTIABLE], arguments[-1], strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, is_wanted in pairs if is_wanted]


def _run_backward(*arguments: Any) -> list[Tensor]:
    arrays, options, (engine, grad_out, grad_state, wanted) = _split(arguments)
    gradients = _empty_gradients(*arguments)
    _core.delta_rule_backward(
        arrays, options, grad_out, grad_state, with_gaps(gradients, wanted), engine
    )
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.settings = inputs[_ARRAYS:-1]
    ctx.results_wanted = inputs[-1]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_ARRAYS])


def _differentiate(ctx: Any, grad_out: Any, grad_state: Any) -> tuple[Any, ...]:
    arrays = Arrays(*ctx.saved_tensors)
    if grad_out is None or not ctx.results_wanted[0]:
        grad_out = arrays.v.new_zeros(_output_shape(arrays))
    given = (grad_out, grad_state if ctx.results_wanted[1] else None)
    wanted = list(ctx.needs_input_grad[:_DIFFERENTIABLE])
    tensors = (*arrays, *given)
    is_seen = is_intercepted(torch, tensors) or is_differentiated(torch, tensors)
    gradients = (_backward if is_seen else _run_backward)(*arrays, *ctx.settings, *given, wanted)
    return *with_gaps(gradients, wanted), *[None] * (len(ctx.needs_input_grad) - len(wanted))


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise UnsupportedError("Treadle's delta rule has no second derivative")


for _operator, _kernel, _fake in (
    (_forward, _run_forward, _empty_results),
    (_update, _run_update, _empty_output),
    (_backward, _run_backward, _empty_gradients),
):
    torch.library.register_kernel(_operator, None, _kernel, lib=_library)
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(_backward, _refuse_second_derivative, lib=_library)
