"""Runs the delta rule between poison, and compares it with its recurrence in float64.

A case is a dict of the keywords of `treadle.delta_rule`, with tensors on the host. `draw` makes
one, which a test may then edit, and `check` runs it.
"""

import math
import random
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32
from torch.nn.functional import logsigmoid, normalize, softplus

import treadle
from harness import device, emulator, memory
from harness.check import describe_mismatch
from treadle import _core, _tuning
from treadle._delta_rule import Arrays, Options

Case = dict[str, Any]
Results = dict[str, Tensor]

# The engine that goes token by token.
RECURRENT = "cpu" if device.NAME == "cpu" else "cuda"
VARIANTS = ("gdn", "kda", "gdn2", "gdp", "ungated")
DIFFERENTIABLE = Arrays._fields[:9]
GATES = ("beta", "decay", "write", "a_log", "dt_bias")
PER_TOKEN = ("q", "decay", "out", "grad_out", "grad_q", "grad_decay")
PER_UPDATE = ("k", "v", "beta", "write", "grad_k", "grad_v", "grad_beta", "grad_write")
PER_SEQUENCE = ("initial_state", "final_state", "grad_initial_state", "grad_final_state")
# What arithmetic in float32 may lose, as a relative L2 error.
FLOAT32_LIMIT = 2e-5


def draw(
    variant: str = "gdn",
    lengths: Sequence[int] = (70,),
    *,
    packed: bool = False,
    margins: tuple[int, int] = (0, 0),
    heads: tuple[int, int] = (1, 1),
    sizes: tuple[int, int] = (64, 64),
    dtype: torch.dtype = bfloat16,
    gate_dtype: torch.dtype = float32,
    states: bool = True,
    seed: int = 0,
    **options: Any,
) -> Case:
    """`heads` is (H, HV) and `sizes` (K, V). `margins` are tokens of NaN around a packed batch.

    With `states` there is an initial state, and a gradient at the final one.
    """
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    assert packed or len(set(lengths)) == 1
    batch, tokens = (1, sum(lengths) + sum(margins)) if packed else (len(lengths), lengths[0])
    n = options.setdefault("updates_per_token", 2 if variant == "gdp" else 1)
    (key_heads, value_heads), (keys, values) = heads, sizes
    q, k = normal(batch, tokens, key_heads, keys), normal(batch, tokens * n, key_heads, keys)
    if not options.get("normalize_qk"):
        q, k = normalize(q, dim=-1), normalize(k, dim=-1)
    case: Case = {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": normal(batch, tokens * n, value_heads, values).to(dtype),
        "grad_out": normal(batch, tokens, value_heads, values).to(dtype),
    }
    beta = normal(batch, tokens * n, value_heads, *[keys] * (variant == "gdn2"))
    is_activated = options.get("beta_activation", "none") != "none"
    case["beta"] = (beta if is_activated else beta.sigmoid()).to(gate_dtype)
    if variant == "gdn2":
        case["write"] = normal(*case["v"].shape).sigmoid().to(gate_dtype)
    if variant != "ungated":
        channels = (value_heads, *[keys] * (variant in ("kda", "gdn2")))
        # Some channels forget within a few tokens, and others remember for hundreds.
        decay, bias = normal(batch, tokens, *channels), 1.5 * normal(*channels) - 3
        if options.get("decay_activation", "none") == "none":
            decay = logsigmoid(-decay - bias)
        else:
            case |= {"a_log": 0.3 * normal(value_heads), "dt_bias": bias}
        case["decay"] = decay.to(gate_dtype)
    if states:
        shape = (
            len(lengths),
            value_heads,
            *sizes[:: -1 if options.get("transposed_states") else 1],
        )
        case["initial_state"] = 0.5 * normal(*shape)
        case["grad_final_state"] = normal(*shape) / math.sqrt(keys)
    if packed:
        case["offsets"] = torch.tensor(
            [*accumulate(lengths, initial=margins[0])], dtype=torch.int32
        )
        for name in case.keys() & {*PER_TOKEN, *PER_UPDATE}:
            rows = n if name in PER_UPDATE else 1
            case[name][:, : margins[0] * rows] = math.nan
            case[name][:, (tokens - margins[1]) * rows :] = math.nan
    return case | options


def draw_any(
    seed: int,
    *,
    sizes: Sequence[int] = (32, 64, 96, 128, 192, 256),
    dtypes: Sequence[torch.dtype] = (bfloat16, float16),
    longest: int = 150,
) -> Case:
    """Any combination of the features."""
    dice = random.Random(seed)
    variant, packed = VARIANTS[seed % len(VARIANTS)], dice.random() < 0.6
    lengths = [
        dice.choice([0, 1, *[dice.randint(2, longest)] * 4]) for _ in range(dice.randint(1, 3))
    ]
    activation = dice.choice(["none", "softplus", "sigmoid"]) if variant != "ungated" else "none"
    key_heads, dtype, keys = dice.randint(1, 2), dice.choice(dtypes), dice.choice(sizes)
    return draw(
        variant,
        lengths if packed else [dice.randint(1, longest)] * dice.randint(1, 2),
        packed=packed,
        margins=(dice.choice([0, 3]), dice.choice([0, 5])),
        heads=(key_heads, key_heads * dice.choice([1, 1, 2])),
        sizes=(keys, dice.choice(sizes)),
        dtype=dtype,
        gate_dtype=dice.choice([dtype, float32]),
        states=dice.random() < 0.7,
        seed=seed,
        updates_per_token=dice.randint(2, 3) if variant == "gdp" else 1,
        scale=dice.choice([None, 0.3]),
        # One channel normalises to its sign, whose gradient is all rounding error.
        normalize_qk=dice.random() < 0.5 and keys > 1,
        decay_activation=activation,
        lower_bound=-5.0 if activation == "sigmoid" else None,
        beta_activation=dice.choice(
            ["none", "sigmoid", *["doubled_sigmoid"] * (variant != "gdn2")]
        ),
        transposed_states=dice.random() < 0.5,
    )


def spans_of(case: Case) -> list[tuple[int, int, int]]:
    """The batch entry, first token and end of each sequence."""
    batch, tokens = case["q"].shape[:2]
    if case.get("offsets") is None:
        return [(entry, 0, tokens) for entry in range(batch)]
    return [(0, *ends) for ends in pairwise(case["offsets"].clamp(0, tokens).tolist())]


def alone(case: Case, index: int, of: Results | None = None) -> Case:
    """One sequence as a case of its own, or its part in the results `of` the case."""
    entry, first, end = spans_of(case)[index]
    part = {name: x for name, x in (of or case).items() if name != "offsets"}
    for name in part.keys() & {*PER_TOKEN, *PER_UPDATE}:
        rows = case.get("updates_per_token", 1) if name in PER_UPDATE else 1
        part[name] = part[name][entry : entry + 1, first * rows : end * rows]
    return part | {name: part[name][index : index + 1] for name in part.keys() & PER_SEQUENCE}


def _final_state_and_outputs(x: Case) -> tuple[Tensor, Tensor]:
    """Of one sequence."""
    options = Options(**{name: x[name] for name in Options._fields if name in x})
    q, k, v, beta = (x[name][0] for name in ("q", "k", "v", "beta"))
    n, (heads, values), keys = options.updates_per_token, v.shape[1:], q.shape[2]
    if options.normalize_qk:
        q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    q, k = (y.repeat_interleave(heads // y.shape[1], 1) for y in (q, k))
    if options.beta_activation != "none":
        beta = beta.sigmoid() * (2 if options.beta_activation == "doubled_sigmoid" else 1)
    write = x["write"][0] if "write" in x else beta
    decay = x["decay"][0] if "decay" in x else q.new_zeros(len(q), heads)
    decay = decay + x.get("dt_bias", 0)
    beta, write, decay = (y if y.dim() == 3 else y[..., None] for y in (beta, write, decay))
    rate = x["a_log"].exp()[:, None] if "a_log" in x else 1
    if options.decay_activation == "softplus":
        decay = -rate * softplus(decay, threshold=100)
    elif options.decay_activation == "sigmoid":
        decay = options.lower_bound * (rate * decay).sigmoid()

    state = q.new_zeros(heads, keys, values)
    if "initial_state" in x:
        state = x["initial_state"][0].mT if options.transposed_states else x["initial_state"][0]
    updates = zip(k[..., None], (beta * k)[:, :, None], (write * v)[:, :, None], strict=True)
    outputs = [v.new_zeros(0, heads, values)]
    for query, kept in zip(q[:, :, None], decay.exp()[..., None], strict=True):
        state = kept * state
        for _ in range(n):
            key, erased, written = next(updates)
            state = torch.baddbmm(state, key, torch.baddbmm(written, erased, state, alpha=-1))
        outputs.append(torch.bmm(query, state).transpose(0, 1))
    scale = keys**-0.5 if options.scale is None else options.scale
    return state.mT if options.transposed_states else state, scale * torch.cat(outputs)


def expected(case: Case, backward: bool = True) -> Results:
    """Returns out, final_state and, with `backward`, grad_NAME for each input."""
    leaves = {
        name: case[name].detach().double().requires_grad_(backward)
        for name in DIFFERENTIABLE
        if case.get(name) is not None
    }
    wide = {name: x for name, x in case.items() if x is not None} | leaves
    out = torch.zeros(*case["q"].shape[:2], *case["v"].shape[2:], dtype=torch.float64)
    states = []
    for index, (entry, first, end) in enumerate(spans_of(case)):
        state, out[entry, first:end] = _final_state_and_outputs(alone(wide, index))
        states.append(state)
    wanted = {"out": out, "final_state": torch.stack(states)}
    if backward:
        loss = (out * case["grad_out"].nan_to_num(0)).sum()
        loss = loss + (wanted["final_state"] * wide.get("grad_final_state", 0)).sum()
        # A batch without tokens would otherwise leave the loss without a graph.
        loss = loss + leaves["q"][:0].sum()
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        wanted |= {f"grad_{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in wanted.items()}


def run(
    case: Case,
    engine: str = RECURRENT,
    *,
    backward: bool = True,
    forward: bool = True,
    force: bool = True,
    gaps: bool = False,
    only: Sequence[str] = DIFFERENTIABLE,
    **knobs: int,
) -> Results:
    """Returns what `expected` does, on the host. Without `force` the planner must choose `engine`.

    With `update_state` in the case, final_state is the whole of what was the initial state.
    `only` names the inputs whose gradients are asked for.
    """
    tensors = {name: x for name, x in case.items() if isinstance(x, Tensor)}
    given = {name: memory.placed(x.detach(), gaps=gaps) for name, x in tensors.items()}
    options = Options(**{name: case[name] for name in Options._fields if name in case})
    is_update = case.get("update_state", False)
    results: Results = {}

    def result(name: str, shape: Sequence[int], dtype: torch.dtype) -> Any:
        results[name] = memory.poisoned(shape, dtype, gaps=gaps)
        return array(results[name])

    with emulator.Registry() as registry, _tuning.knobs(**knobs):

        def array(x: Tensor | None) -> Any:
            emulated = device.NAME == "emulator" and x is not None
            return emulator.DeviceArray(x, registry) if emulated else x

        arrays = tuple(array(given.get(name)) for name in Arrays._fields)
        named = engine if force else None
        if forward:
            q, v = case["q"], case["v"]
            sizes = (q.shape[3], v.shape[3])[:: -1 if options.transposed_states else 1]
            shape = (len(spans_of(case)), v.shape[2], *sizes)
            out = result("out", (*q.shape[:2], *v.shape[2:]), v.dtype)
            state = False if is_update else result("final_state", shape, float32)
            _core.delta_rule(arrays, options, is_update, out, state, named, None)
            assert treadle.last_engine() == engine
            if is_update:
                results["final_state"] = given.pop("initial_state")
        if backward:
            gradients = tuple(
                result(f"grad_{name}", case[name].shape, case[name].dtype)
                if name in given and name in only
                else None
                for name in DIFFERENTIABLE
            )
            upstream = (array(given.get(name)) for name in ("grad_out", "grad_final_state"))
            _core.delta_rule_backward(arrays, options, *upstream, gradients, named)
            assert treadle.last_engine() == engine
    for name, x in (given | results).items():
        assert memory.guards_are_intact(x), f"something wrote outside {name}"
    for name, x in given.items():
        torch.testing.assert_close(x.cpu(), tensors[name], rtol=0, atol=0, equal_nan=True)
    return {name: x.cpu() for name, x in results.items()}


def _rms(x: Tensor, **axes: Any) -> Tensor:
    return x.square().mean(**axes).sqrt() if x.numel() else x.new_zeros(())


def _size(name: str, wanted: Results) -> Tensor:
    """A result's typical element, or that of the terms whose sum it is if those cancel."""
    # Near its subnormals, float32 has few bits left.
    size = _rms(wanted[name]).clamp(min=1e-30)
    if name == "grad_decay":
        return size.maximum(0.1 * _rms(wanted["grad_beta"]))
    if name in ("grad_a_log", "grad_dt_bias"):
        terms = wanted["grad_decay"].numel() / wanted[name].numel()
        return size.maximum(math.sqrt(terms) * _rms(wanted["grad_decay"]))
    return size


def assert_close(found: Results, wanted: Results, engine: str = RECURRENT) -> None:
    """Holds each result to a relative L2 error, and each element to a multiple of that error."""
    reports = []
    for name, result in found.items():
        right, size = wanted[name], _size(name, wanted)
        limit = 0.02 if name[5:] in GATES else 0.012 if name.startswith("grad_") else 0.006
        error = _rms(result.double() - right)
        if not error <= limit * size:
            reports.append(f"{name}: relative L2 error {error / size:.3g}, above {limit}\n")
        stored = torch.finfo(result.dtype)
        local = _rms(right, dim=-1, keepdim=True).maximum(size)
        bound = (FLOAT32_LIMIT if engine in ("cpu", "cuda") else limit) * (right.abs() + 6 * local)
        bound += stored.eps / 2 * (right.abs() + stored.smallest_normal)
        reports.append(describe_mismatch(name, result, right, bound))
    report = "".join(reports)
    assert not report, report


def check(case: Case, engine: str = RECURRENT, *, backward: bool = True, **how: Any) -> Results:
    """Runs the case as `run` does, and compares every result."""
    found = run(case, engine, backward=backward, **how)
    assert_close(found, expected(case, backward), engine)
    return found


def alike_keys(variant: str, tokens: int) -> Case:
    """Every q and k is one unit vector, on which a chunk's inverse blows up. Then out is v."""
    case = draw(variant, [tokens], sizes=(128, 128), states=False, scale=1.0)
    for name in ("q", "k"):
        case[name].zero_()[..., :64] = 1 / 8
    case["beta"].fill_(1)
    case["decay"].fill_(-0.02)
    return case


def strong_decay(variant: str, decays: Sequence[float], size: int = 64) -> Case:
    """Sums of these logarithms overflow an exponential. They alternate by channel, or by token."""
    case = draw(variant, [130], sizes=(size, size))
    flat = case["decay"].view(-1)
    flat.copy_(torch.tensor(decays).repeat(len(flat) // len(decays)))
    return case
