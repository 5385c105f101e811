"""PyTorch's part in mask plans: their intervals and bits, and the operator treadle::plan_mask."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._dtensors import beside, is_dtensor, on_shards, row_letters, whole
from treadle._errors import InvalidArgumentError
from treadle._mask import map_shapes, plan, with_mask
from treadle._options import Options

# Scores for which a mask function is called at once.
_CHUNK = 1 << 24
# Times eight bytes of 0 or 1, it gathers them in the top byte, the first as the lowest bit.
_GATHERER = 0x0102040810204080

_library = torch.library.Library("treadle", "FRAGMENT")
_library.define(
    "plan_mask(Tensor? intervals, Tensor? bits, Tensor? blocks, Tensor? counts, "
    "Tensor? q_offsets, Tensor? kv_offsets, SymInt[] sizes) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
plan_mask = torch.ops.treadle.plan_mask.default


def _run(*arguments: Any) -> Any:
    arrays, sizes = arguments[:-1], tuple(arguments[-1])
    return _core.plan_mask(arrays, sizes, map_shapes(arrays, sizes))


def _empty_maps(*arguments: Any) -> tuple[Tensor, ...]:
    like = next(array for array in arguments if array is not None)
    shapes = map_shapes(arguments[:-1], arguments[-1])
    return tuple(like.new_empty(shape, dtype=torch.int32) for shape in shapes)


torch.library.register_kernel(plan_mask, None, _run, lib=_library)
torch.library.register_fake(plan_mask, _empty_maps, lib=_library)


def read_on_current_stream(array: Any) -> Any:
    """Return an input, whose memory is then not reused until the current stream has read it."""
    if type(array) is Tensor and array.is_cuda and not torch.compiler.is_dynamo_compiling():
        array.record_stream(torch.cuda.current_stream(array.device))
    return array


def share_with_stream(arrays: Sequence[Any], own: int, stream: int | None) -> None:
    """Do the same for a plan's arrays, if a call's stream is not the one that made them."""
    device = arrays[0].device
    if (torch._C._cuda_getCurrentRawStream(device.index) if stream is None else stream) == own:
        return
    if stream is None:
        user = torch.cuda.current_stream(device)
    else:
        user = (
            torch.cuda.ExternalStream(stream, device)
            if stream > 1
            else torch.cuda.default_stream(device)
        )
    for array in arrays:
        if array is not None:
            array.record_stream(user)


def _given(name: str, tensor: Any, ranks: Sequence[int], is_boolean: bool = False) -> Tensor:
    return read_on_current_stream(_checked(name, tensor, ranks, is_boolean))


def _checked(name: str, tensor: Any, ranks: Sequence[int], is_boolean: bool) -> Tensor:
    if isinstance(tensor, Tensor):
        is_integer = tensor.dtype in (torch.int32, torch.int64)
        if tensor.dim() in ranks and (tensor.dtype == torch.bool if is_boolean else is_integer):
            return tensor
        found = f"{tensor.dtype} with shape {tuple(tensor.shape)}"
    else:
        found = f"a {type(tensor).__name__}"
    raise InvalidArgumentError(
        f"{name} is {found}, but must be a PyTorch tensor of "
        f"{'booleans' if is_boolean else 'int32 or int64'} with {' or '.join(map(str, ranks))} dims"
    )


def _packed(visible: Tensor) -> Tensor:
    """Turn booleans into words of 32 bits along the last dim."""
    if is_dtensor(visible):
        return on_shards(_packed, f"{row_letters(visible)}->{row_letters(visible)}", visible)
    *outer, keys = visible.shape
    if visible.numel() == 0:
        return visible.new_empty((*outer, (keys + 31) // 32), dtype=torch.int32)
    if keys % 32 or torch.compiler.is_compiling() or visible.storage_offset() % 8:
        visible = torch.nn.functional.pad(visible.to(torch.uint8), (0, -keys % 32))
    eights = visible.contiguous().view(-1).view(torch.int64)
    return (eights * _GATHERER >> 56).to(torch.uint8).view(torch.int32).view(*outer, -1)


def bits_of_dense(visible: Any) -> Tensor:
    """Serve `MaskPlan.from_dense`. What is broadcast stays so."""
    visible = _given("visible", visible, (2, 3, 4), is_boolean=True)
    visible = visible[(None,) * (4 - visible.dim())]
    once = tuple(slice(1 if stride == 0 else None) for stride in visible.stride()[:3])
    return _packed(visible[once])


def bits_of_function(mask_mod: Callable[..., Any], shape: Sequence[int], device: Any) -> Tensor:
    """Serve `MaskPlan.from_function`, for scores of this shape."""
    # Importing it takes seconds, which the other plans need not pay.
    from torch.nn.attention.flex_attention import create_mask

    if not callable(mask_mod):
        raise InvalidArgumentError(
            f"mask_mod is {mask_mod!r}, but must be a function of (b, h, q_idx, kv_idx)"
        )
    batch, heads, queries, keys = shape
    bits = torch.empty(batch, heads, queries, (keys + 31) // 32, dtype=torch.int32, device=device)
    if bits.numel() == 0:
        return bits

    def from_row(first: int) -> Callable[..., Tensor]:
        return lambda b, h, q_idx, kv_idx: _checked(
            "the result of mask_mod", mask_mod(b, h, q_idx + first, kv_idx), (0,), is_boolean=True
        )

    step = max(_CHUNK // (batch * heads * keys), 1)
    for first in range(0, queries, step):
        rows = min(step, queries - first)
        # It maps the function over scalars. On broadcast indices, one that sums would be wrong.
        visible = create_mask(from_row(first), batch, heads, rows, keys, bits.device)
        bits[:, :, first : first + rows] = bits_of_dense(visible)
    return bits


def bits_of_block_mask(block_mask: Any) -> Tensor:
    """Serve `MaskPlan.from_block_mask`. As in FlexAttention, a full block ignores `mask_mod`."""
    if not hasattr(block_mask, "kv_num_blocks"):
        raise InvalidArgumentError(
            f"block_mask is a {type(block_mask).__name__}, but must be a BlockMask of "
            "torch.nn.attention.flex_attention"
        )
    queries, keys = block_mask.seq_lengths
    q_block, kv_block = block_mask.BLOCK_SIZE
    columns = (keys + kv_block - 1) // kv_block
    indices = block_mask.kv_indices
    # The last column takes the slots that are not in use.
    kinds = indices.new_zeros((*indices.shape[:3], columns + 1), dtype=torch.uint8)
    for kind, counts, lists in (
        (1, block_mask.kv_num_blocks, indices),
        (2, block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    ):
        if counts is not None:
            used = torch.arange(lists.shape[-1], device=lists.device) < counts[..., None]
            kinds.scatter_(3, lists.long().where(used, columns).clamp(0, columns), kind)

    def visible(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
        kind = kinds[b, h, q_idx // q_block, kv_idx // kv_block]
        return (kind == 2) | (kind == 1) & block_mask.mask_mod(b, h, q_idx, kv_idx)

    return bits_of_function(visible, (*indices.shape[:2], queries, keys), indices.device)


def bits_of_filled(filled: Any, block: int, keys: int) -> Tensor:
    """Return one row of bits for all queries: the first `filled` keys of each block."""
    filled = _given("filled", filled, (1, 2, 3))
    if filled.shape[-1] != (keys + block - 1) // block:
        raise InvalidArgumentError(
            f"filled has shape {tuple(filled.shape)}, but must have an entry for each block of "
            f"{block} in {keys} keys"
        )
    visible = beside(filled, torch.arange(block, device=filled.device)) < filled[..., None]
    bits = _packed(visible.flatten(-2))
    return bits.view(*bits.shape[:-1], *(1,) * (4 - filled.dim()), bits.shape[-1])


def diagonals(q_offsets: Tensor, shifts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Return each packed query's sequence, and its position there plus the sequence's shift."""
    tokens = torch.arange(total, device=q_offsets.device)
    sequence = torch.bucketize(tokens, q_offsets[1:-1].contiguous(), right=True)
    return sequence, tokens + (shifts - q_offsets[:-1])[sequence]


def intervals_of_targets(
    q_offsets: Any, kv_offsets: Any, total: int, contexts: Any, targets: Any, group: int
) -> Tensor:
    """Serve `MaskPlan.from_targets`: a query sees a run of the history, and one of its group."""
    q_offsets = _given("q_offsets", whole(q_offsets), (1,))
    kv_offsets = _given("kv_offsets", whole(kv_offsets), (1,))
    contexts, targets = whole(contexts), whole(targets)
    if type(group) is not int or group < 1:
        raise InvalidArgumentError(f"target_group is {group!r}, but must be a positive integer")
    if len(q_offsets) == 0:
        raise InvalidArgumentError("q_offsets is empty, but N sequences have N + 1 bounds")
    keys = kv_offsets.diff()
    for name, counts in (("kv_offsets[1:]", keys), ("contexts", contexts), ("targets", targets)):
        if counts is not None and len(_given(name, counts, (1,))) != len(q_offsets) - 1:
            raise InvalidArgumentError(
                f"{name} has {len(counts)} entries, but there are {len(q_offsets) - 1} sequences"
            )
    if len(keys) == 0:
        return q_offsets.new_zeros((1, total, 1), dtype=torch.int32)
    sequence, own = diagonals(q_offsets, keys - q_offsets.diff(), total)
    history = (keys if targets is None else keys - targets)[sequence]
    seen = torch.minimum(own + 1, history)
    if contexts is not None:
        seen = torch.where(own < contexts[sequence], history, seen)
    group_start = history + (own - history).clamp(min=0) // group * group
    return torch.stack([seen, group_start, own + 1], -1).int()[None]


def with_chunks(options: Options, chunk: int, q: Any, k: Any) -> Options:
    """Limit each query, BSHD or packed, to the run of `chunk` keys that holds its diagonal."""
    q_offsets, kv_offsets = whole(options.q_offsets), whole(options.kv_offsets)
    table = options.page_table
    for name, tensor, offsets in (("q", q, q_offsets), ("k", k, kv_offsets)):
        if not isinstance(tensor, Tensor) or tensor.dim() != (4 if offsets is None else 3):
            raise InvalidArgumentError(
                f"with attention_chunk, {name} must be a PyTorch tensor of "
                f"{4 if offsets is None else 3} dims"
            )
    sq, skv = q.shape[-3], k.shape[-3] * (1 if table is None else table.shape[-1])

    def lengths(given: Any, offsets: Any, extent: int) -> Any:
        if given is None and offsets is None:
            return torch.full((1,), extent, device=q.device)
        return (offsets.diff() if given is None else whole(given)).clamp(0, extent)

    shift = lengths(options.kv_lengths, kv_offsets, skv) - lengths(options.q_lengths, q_offsets, sq)
    if options.kv_starts is not None:
        shift = shift - whole(options.kv_starts)
    own = (
        torch.arange(sq, device=q.device) + shift[:, None, None]
        if q_offsets is None
        else diagonals(q_offsets, shift, sq)[1][None]
    )
    first = own - own % chunk
    intervals = torch.stack([first, (first + chunk).clamp(max=skv)], -1).clamp(min=0).int()
    return with_mask(
        options, plan(sq, skv, intervals=intervals, offsets=(q_offsets, kv_offsets)), q, k
    )
