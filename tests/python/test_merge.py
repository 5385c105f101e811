"""treadle.merge_attention."""

import random
from math import inf, nan
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

import treadle
from harness import device, rowwise
from harness.memory import placed
from harness.rowwise import check_merge
from treadle import _tuning

BF16 = torch.bfloat16
with_pytorch = pytest.mark.devices("cpu", "cuda")


def draw(
    dtypes: list[torch.dtype],
    shape: tuple[int, ...] = (2, 9, 3, 64),
    layout: str = "bshd",
    order: list[int] | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """A third of each part's rows are empty, with an LSE of either infinity and NaN for output."""
    torch.manual_seed(0)
    outputs, lses = [], []
    for dtype in dtypes:
        lse = 3 * torch.randn(shape[:-1], dtype=torch.promote_types(dtype, torch.float32))
        kind = torch.randint(6, lse.shape)
        lse = lse.masked_fill(kind == 0, -inf).masked_fill(kind == 1, inf)
        output = torch.randn(shape, dtype=dtype).masked_fill(lse.isinf()[..., None], nan)
        outputs.append(placed(output, order=order, gaps=True))
        lses.append(placed(lse if layout == "bhsd" and len(shape) == 4 else lse.mT, gaps=True))
    return outputs, lses


@pytest.mark.parametrize(
    "dtypes",
    [*([x] * 2 for x in device.DTYPES), [torch.float32, BF16, torch.float16], [BF16] * 16],
    ids=lambda dtypes: f"{len(dtypes)}-{dtypes[0]}",
)
@pytest.mark.parametrize("size", [64, 5])
def test_types_and_counts(dtypes: list[torch.dtype], size: int) -> None:
    check_merge(*draw(dtypes, (2, 9, 3, size)))


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_and_layouts(seed: int) -> None:
    choose = random.Random(seed)
    outer = [choose.choice([0, 1, 2, 3, 5, 8]) for _ in range(choose.randint(1, 2))]
    shape = [*outer, choose.randint(1, 9), choose.choice([1, 8, 36, 128, 264])]
    layout = choose.choice(["bshd", "bhsd"])
    if layout == "bhsd" and len(shape) == 4:
        shape[1:3] = shape[2], shape[1]
    order = choose.choice([None, choose.sample(range(len(shape)), len(shape))])
    knobs = {"blocks": choose.choice([1, 3, 1000]), "passes": choose.randint(1, 8)}
    with _tuning.knobs(**({"threads": 3} if device.NAME == "cpu" else knobs)):
        check_merge(*draw([BF16] * 2, tuple(shape), layout, order), layout)


def test_extreme_and_nan_lses() -> None:
    first = [1e4, -1e4, 3e38, -3e38, 0, nan, nan]
    second = [1e4 + 1, -1e4 - 2, -3e38, -inf, -200, 0, -inf]
    outputs = [placed(torch.randn(7, 1, 8, dtype=BF16)) for _ in range(2)]
    check_merge(outputs, [placed(torch.tensor([x])) for x in (first, second)])


@with_pytorch
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.timeout(180, method="thread")
def test_two_merged_halves_match_one_call_in_both_passes(compiled: bool) -> None:
    dtype, tolerance = (torch.float64, 1e-12) if device.NAME == "cpu" else (torch.float16, 1e-2)
    torch.manual_seed(0)
    inputs = [torch.randn(2, 96, 2, 64, dtype=dtype, device=device.MEMORY) for _ in range(3)]
    directions = torch.randn_like(inputs[0]), torch.randn(2, 2, 96, device=device.MEMORY)

    def halves(q: Tensor, k: Tensor, v: Tensor) -> Any:
        # The first 48 queries see no key of the second half.
        first = treadle.attention(
            q, k[:, :48], v[:, :48], causal=True, diagonal="top_left", return_lse=True
        )
        second = treadle.attention(q, k[:, 48:], v[:, 48:], causal=True, return_lse=True)
        return treadle.merge_attention([first[0], second[0]], [first[1], second[1]])

    def whole(q: Tensor, k: Tensor, v: Tensor) -> Any:
        scores = torch.einsum("bihd,bjhd->bhij", q.double(), k.double()) / 8
        scores = scores + torch.full_like(scores, -inf).triu(1)
        return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v.double()), scores.logsumexp(-1)

    def both_passes(function: Any) -> list[Tensor]:
        leaves = [x.clone().requires_grad_() for x in inputs]
        results = function(*leaves)
        sum((x * y).sum() for x, y in zip(results, directions, strict=True)).backward()
        return [x.double() for x in (*results, *(leaf.grad for leaf in leaves))]

    before = treadle.engine_calls().get(("merge_attention", rowwise.ENGINE), 0)
    function = torch.compile(halves, backend="aot_eager", fullgraph=True) if compiled else halves
    actual = both_passes(function)
    assert treadle.engine_calls()["merge_attention", rowwise.ENGINE] == before + 1
    torch.testing.assert_close(actual, both_passes(whole), atol=tolerance, rtol=tolerance)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    ("shape", "layout"), [((2, 3, 2, 2), "bshd"), ((1, 3, 4, 2), "bhsd"), ((7, 2, 2), "bhsd")]
)
def test_gradients_match_differences_beside_empty_rows(shape: tuple[int, ...], layout: str) -> None:
    outputs, lses = draw([torch.float64] * 3, shape, layout)

    def merged(*parts: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = treadle.merge_attention(parts[:3], parts[3:], layout=layout)
        return out, lse.clamp(min=-1e3)

    assert torch.autograd.gradcheck(merged, [x.clone().requires_grad_() for x in outputs + lses])


@with_pytorch
def test_the_operator_describes_itself_truly() -> None:
    from treadle.torch import _rowwise

    parts = [[x.nan_to_num(0, 0, 0).requires_grad_() for x in xs] for xs in draw([BF16] * 2)]
    torch.library.opcheck(_rowwise.merge_attention, (*parts, "bshd"))


@pytest.mark.devices("cpu")
def test_numpy_arrays() -> None:
    ones, zeros = np.ones((1, 1, 2)), np.zeros((1, 1))
    out, lse = treadle.merge_attention([ones, 5 * ones], [zeros, zeros + np.log(3)])
    np.testing.assert_allclose(out, 4 * ones)
    np.testing.assert_allclose(lse, zeros + np.log(4))


BAD_INPUT = {
    "outputs is a Tensor": lambda o, s: (torch.stack(o), s),
    "outputs has 1 arrays": lambda o, s: (o[:1], s[:1]),
    "lses has 3": lambda o, s: (o, s + s[:1]),
    "number of parts is 18": lambda o, s: (o * 9, s * 9),
    r"outputs\[0\] has shape": lambda o, s: ([x[0, 0] for x in o], s),
    r"outputs\[1\] has shape": lambda o, s: ([o[0], o[1][:1]], s),
    r"outputs\[1\] has type int32": lambda o, s: ([o[0], o[1].int()], s),
    "every part is float64, or none": lambda o, s: ([o[0], o[1].double()], s),
    r"lses\[0\] has type bfloat16": lambda o, s: (o, [x.bfloat16() for x in s]),
    r"lses\[1\] has shape": lambda o, s: (o, [s[0], s[1].mT]),
}


@with_pytorch
@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_refused(message: str) -> None:
    with pytest.raises(treadle.InvalidArgumentError, match=message):
        treadle.merge_attention(*BAD_INPUT[message](*draw([BF16] * 2)))
