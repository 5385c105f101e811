"""Masks as plans, each with its booleans, which the reference takes as a bias."""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from harness import device
from harness.backward import assert_gradients_match, backward_arguments, run_backward
from harness.case import Case
from harness.check import assert_matches, run
from harness.memory import placed
from harness.reference import Arguments
from treadle import MaskPlan


@dataclass(frozen=True)
class Mask:
    plan: MaskPlan
    # (B or 1, H, Sq, Skv), by position in the sequence.
    visible: Tensor

    def as_bias(self, arguments: Arguments) -> Arguments:
        """Returns the arguments of a call without a plan that owes the same results."""
        q = arguments["q"]
        heads = q.shape[1 if q.dim() == 3 else arguments.get("layout", "bshd").index("h")]
        visible = self.visible.to(q.device).repeat_interleave(heads // self.visible.shape[1], 1)
        bias = arguments.get("bias")
        return arguments | {"bias": visible if bias is None else bias.where(visible, -inf)}


def within(intervals: Tensor, keys: int) -> Tensor:
    """Returns which of `keys` keys each row of interval ends covers."""
    ends = torch.nn.functional.pad(intervals, (intervals.shape[-1] % 2, 0))[..., None]
    j = torch.arange(keys)
    return ((ends[..., 0::2, :] <= j) & (j < ends[..., 1::2, :])).any(-2)


def random_intervals(shape: tuple[int, ...], keys: int, seed: int) -> Tensor:
    """Neighbouring rows are alike, so all kinds of cell occur. Some runs reverse or overrun."""
    random = torch.Generator().manual_seed(seed)
    *outer, rows, ends = shape
    coarse = torch.randint(-40, keys + 40, (*outer, rows // 90 + 1, ends), generator=random)
    jitter = torch.randint(-9, 9, shape, generator=random)
    return (coarse.sort().values.repeat_interleave(90, -2)[..., :rows, :] + jitter).int()


def interval_mask(case: Case, ends: int = 3, *, batch: int = 1, heads: int = 1) -> Mask:
    """It is packed if the case's queries are."""
    if case.q_offsets is None:
        intervals = random_intervals((batch, heads, case.sq, ends), case.skv, case.seed)
        plan = MaskPlan.from_intervals(placed(intervals, gaps=case.gaps), case.skv)
        return Mask(plan, within(intervals, case.skv))
    q_offsets = torch.tensor(case.q_offsets, dtype=case.index_dtype)
    kv_offsets = case.kv_offsets and torch.tensor(case.kv_offsets, dtype=case.index_dtype)
    keys = case.skv if kv_offsets is None else int(kv_offsets.diff().max())
    intervals = random_intervals((heads, case.sq, ends), keys, case.seed)
    plan = MaskPlan.from_intervals(
        placed(intervals),
        case.skv,
        q_offsets=placed(q_offsets),
        kv_offsets=None if kv_offsets is None else placed(kv_offsets),
    )
    rows = (q_offsets[:-1, None] + torch.arange(int(q_offsets.diff().max()))).clamp(max=case.sq - 1)
    return Mask(plan, within(intervals[:, rows].transpose(0, 1), case.skv))


def dense_mask(visible: Tensor) -> Mask:
    plan = MaskPlan.from_dense(visible.to(device.MEMORY))
    return Mask(plan, visible[(None,) * (4 - visible.dim())])


def speckled_mask(case: Case, *, batch: int = 1, heads: int = 1) -> Mask:
    """Cells that are empty, full or random."""
    random = torch.Generator().manual_seed(case.seed)
    kinds = torch.randint(
        3, (batch, heads, case.sq // 64 + 1, case.skv // 64 + 1), generator=random
    )
    chances = (kinds / 2).repeat_interleave(64, 2).repeat_interleave(64, 3)
    chances = chances[..., : case.sq, : case.skv]
    return dense_mask(torch.rand(chances.shape, generator=random) < chances)


def listed(blocks: Tensor, counts: Tensor, sizes: tuple[int, int], sq: int, skv: int) -> Tensor:
    used = torch.arange(blocks.shape[-1]) < counts[..., None]
    seen = (blocks.where(used, -1)[..., None] == torch.arange(skv) // sizes[1]).any(-2)
    return seen[:, :, torch.arange(sq) // sizes[0]]


def block_mask(
    case: Case, sizes: tuple[int, int], *, slots: int = 4, filled: bool = False, heads: int = 0
) -> Mask:
    """Lists of every length, with repeats and bad entries. By default for each head."""
    random = torch.Generator().manual_seed(case.seed)
    rows, columns = -(-case.sq // sizes[0]), -(-case.skv // sizes[1])
    shape = (case.batch, heads or case.heads, rows)
    blocks = torch.randint(-1, columns + 1, (*shape, slots), generator=random).to(case.index_dtype)
    counts = torch.randint(0, slots + 2, shape, generator=random).to(case.index_dtype)
    visible, lengths = listed(blocks, counts, sizes, case.sq, case.skv), None
    if filled:
        lengths = torch.randint(0, 2 * sizes[1], (columns,), generator=random)
        j = torch.arange(case.skv)
        visible = visible & (j % sizes[1] < lengths[j // sizes[1]])
    plan = MaskPlan.from_blocks(
        placed(blocks, gaps=case.gaps),
        case.sq,
        case.skv,
        block_size=sizes,
        counts=placed(counts),
        filled=None if lengths is None else placed(lengths),
    )
    return Mask(plan, visible)


def check_masked(case: Case, mask: Mask) -> tuple[Tensor, Tensor]:
    """Runs the forward pass, asserts that it matches the reference, and returns O and LSE."""
    arguments = case.arguments()
    out, lse = run(arguments | {"mask": mask.plan}, gaps=case.gaps)
    assert_matches(mask.as_bias(arguments), out, lse, label=repr(case))
    return out, lse


def check_masked_backward(case: Case, mask: Mask) -> dict[str, Tensor]:
    """The same for the backward pass. A bias's gradient is not asked for."""
    plain = case.arguments()
    reference = backward_arguments(case, mask.as_bias(plain))
    arguments = reference | {"bias": plain.get("bias"), "mask": mask.plan}
    gradients = run_backward(arguments, Case(gaps=case.gaps, bias_gradient=False))
    assert_gradients_match(reference, gradients, label=repr(case))
    return gradients
