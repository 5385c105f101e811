"""The delta rule's entry points: Treadle's own, FLA's and cuDNN's."""

import importlib
import sys
from types import ModuleType

import pytest
import torch
from torch import float32

import treadle
from harness import delta_rule as rule
from harness import device
from treadle import fla
from treadle.cudnn import fla as cudnn_fla
from treadle.cudnn.linear_attention import ops

pytestmark = pytest.mark.devices("cpu", "cuda")

FUSED = {"normalize_qk": True, "beta_activation": "doubled_sigmoid"}
SOFTPLUS = FUSED | {"decay_activation": "softplus"}
BOUNDED = {"normalize_qk": True, "decay_activation": "sigmoid", "lower_bound": -5.0}


def small(variant="gdn", lengths=(9, 0, 5), **options):
    """In float32, which only the token-by-token engines serve."""
    shape = {"packed": True, "heads": (1, 2), "sizes": (16, 8), "dtype": float32}
    return rule.draw(variant, lengths, **shape | options)


def keywords(case):
    return {
        name: x.to(device.MEMORY, copy=True) if isinstance(x, torch.Tensor) else x
        for name, x in case.items()
        if not name.startswith("grad_")
    }


def check(case, function):
    """`function` takes the case's keywords, and returns the output and the final state."""
    given = keywords(case)
    leaves = {name: given[name].requires_grad_() for name in rule.DIFFERENTIABLE if name in given}
    results = function(**given)
    upstream = [case[name].to(device.MEMORY) for name in ("grad_out", "grad_final_state")]
    gradients = torch.autograd.grad(results, list(leaves.values()), upstream)
    names = ["out", "final_state", *(f"grad_{name}" for name in leaves)]
    found = {name: x.detach().cpu() for name, x in zip(names, (*results, *gradients), strict=True)}
    rule.assert_close(found, rule.expected(case))
    assert treadle.last_engine() == rule.RECURRENT


def with_state(**given):
    return treadle.delta_rule(**given, return_state=True)


@pytest.mark.parametrize("variant", ["gdn2", "ungated"])
def test_autograd(variant):
    check(small(variant), with_state)


def test_one_result_and_one_gradient():
    case = small("gdn2")
    given = keywords(case)
    k = given["k"].requires_grad_()
    (found,) = torch.autograd.grad(treadle.delta_rule(**given).sum(), k)
    ones = {"grad_out": torch.ones_like(case["grad_out"]), "grad_final_state": None}
    rule.assert_close({"grad_k": found.cpu()}, rule.expected(case | ones))


def test_compiled_training_and_decoding():
    case = small("kda", **SOFTPLUS)
    compiled = torch.compile(with_state, fullgraph=True, backend="aot_eager")
    check(case, compiled)
    given = keywords(case)
    _, state = compiled(**given, update_state=True)
    assert state is given["initial_state"]
    rule.assert_close({"final_state": state.cpu()}, rule.expected(case, backward=False))


@pytest.mark.devices("cpu")
def test_numpy():
    case = small()
    given = {name: x.numpy() if torch.is_tensor(x) else x for name, x in keywords(case).items()}
    out, state = map(torch.from_numpy, with_state(**given))
    rule.assert_close({"out": out, "final_state": state}, rule.expected(case, backward=False))


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_no_sequences_or_no_tokens(shape):
    given = keywords(small("kda", [4, 4], packed=False, **SOFTPLUS))
    for name in ("q", "k", "v", "beta", "decay"):
        given[name] = given[name][: shape[0], : shape[1]]
    initial = given["initial_state"] = given["initial_state"][: shape[0]].requires_grad_()
    out, state = with_state(**given | {"a_log": given["a_log"].requires_grad_()})
    state.sum().backward()
    assert (out.shape[:2], given["a_log"].grad.tolist()) == (shape, [0, 0])
    assert torch.equal(state, initial)
    assert (initial.grad == 1).all()


@pytest.mark.parametrize("variant", ["gdn2", "gdp"])
def test_transitions_compose_and_differentiate(variant):
    case = small(variant, [14])

    def by_segments(q, initial_state, offsets, **given):
        cuts = offsets.new_tensor([0, 5, 5, 14])
        matrices, added = treadle.delta_rule_transition(**given, offsets=cuts)
        a, b, c = (treadle.Transition(*x) for x in zip(matrices, added, strict=True))
        first = a.apply(initial_state)
        states = torch.cat([initial_state, first, b.apply(first)])
        out = treadle.delta_rule(q, **given, initial_state=states, offsets=cuts)
        return out, a.then(b.then(c)).apply(initial_state)

    check(case, by_segments)


def test_transitions_keep_their_precision_under_autocast():
    given = keywords(small(states=False))
    del given["q"]
    one = treadle.delta_rule_transition(**given)
    wanted = (*one.then(one), one.apply(one.offset))
    with torch.autocast(one.matrix.device.type, torch.bfloat16):
        found = (*one.then(one), one.apply(one.offset))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"q": x["q"][0]}, "q has shape"),
        (lambda x: {"k": x["k"].half()}, "k has type float16; it must be float32, as q is"),
        (lambda x: {"beta": x["beta"].double()}, "beta has type float64"),
        (lambda x: {"beta": None}, "beta is"),
        (lambda x: {n: x[n].expand(-1, -1, 3, -1) for n in "qk"}, "v has 2 heads"),
        (lambda x: {"decay": x["decay"][:, 1:]}, "decay has dims"),
        (lambda x: {"beta": x["k"].expand(-1, -1, 2, -1)}, "give a write gate"),
        (lambda x: {"initial_state": x["initial_state"].mT}, r"it needs \(N, HV, K, V\)"),
        (lambda x: {"initial_state": x["initial_state"].half()}, "it must be float32"),
        (lambda x: {"offsets": x["offsets"].float()}, "int32 or int64"),
        (lambda x: {n: x[n].expand(2, -1, -1, -1) for n in "qkv"}, "with offsets it must be 1"),
        (lambda x: {"updates_per_token": 2}, "T x updates_per_token"),
        (lambda x: {"updates_per_token": 0}, "updates_per_token is 0"),
        (lambda x: {"scale": float("nan")}, "scale is"),
        (lambda x: {"a_log": x["beta"][0, 0]}, "decay_activation is 'none'"),
        (lambda x: {"decay_activation": "sigmoid"}, "lower_bound is None"),
        (lambda x: {"decay_activation": "sigmoid", "lower_bound": 1.0}, "finite and negative"),
        (lambda x: {"decay_activation": "softplus", "decay": None}, "without decay"),
        (lambda x: {"decay_activation": "softplus", "dt_bias": x["beta"][0]}, "dt_bias has dims"),
        (lambda x: {"state_slots": x["offsets"][1:]}, "without update_state"),
        (lambda x: {"update_state": True, "initial_state": None}, "needs an initial_state"),
        (lambda x: {"update_state": True, "state_slots": x["offsets"]}, "state_slots has dims"),
    ],
)
def test_bad_input(change, message):
    given = keywords(small())
    for grad in (False, "update_state" not in change(given)):
        given["v"].requires_grad_(grad)
        with pytest.raises(treadle.InvalidArgumentError, match=message):
            treadle.delta_rule(**given | change(given))


def test_an_update_in_place_has_no_gradient():
    given = keywords(small())
    given["q"].requires_grad_()
    with pytest.raises(treadle.UnsupportedError, match="no backward pass"):
        treadle.delta_rule(**given, update_state=True)


def as_fla(given):
    names = {"decay": "g", "offsets": "cu_seqlens", "normalize_qk": "use_qk_l2norm_in_kernel"}
    names |= {"transposed_states": "state_v_first", "a_log": "A_log", "write": "w"}
    theirs = {names.get(name, name): x for name, x in given.items()} | {"output_final_state": True}
    if (updates := theirs.pop("updates_per_token")) > 1:
        theirs["num_householder"] = updates
    if "w" in theirs:
        theirs["b"] = theirs.pop("beta")
    if theirs.pop("decay_activation", None):
        theirs |= {"use_gate_in_kernel": True, "dt_bias": theirs["dt_bias"].flatten()}
    if theirs.pop("beta_activation", None):
        theirs |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    return theirs


@pytest.mark.parametrize(
    ("function", "variant", "options"),
    [
        (fla.chunk_gated_delta_rule, "gdn", SOFTPLUS),
        (fla.fused_recurrent_gated_delta_rule, "gdn", SOFTPLUS),
        (fla.chunk_kda, "kda", SOFTPLUS),
        (fla.fused_recurrent_kda, "kda", SOFTPLUS),
        (fla.chunk_gdn2, "gdn2", BOUNDED | {"transposed_states": True}),
        (fla.fused_recurrent_gdn2, "gdn2", BOUNDED | {"transposed_states": True}),
        (fla.chunk_gated_delta_product, "gdp", {}),
        (fla.chunk_delta_rule, "ungated", {}),
        (fla.fused_recurrent_delta_rule, "ungated", {}),
    ],
)
def test_flas_functions(function, variant, options):
    check(small(variant, scale=0.4, **options), lambda **given: function(**as_fla(given)))


def test_flas_intermediate_states_and_decode_step():
    case = small("kda", [70, 0, 5], transposed_states=True)
    given = as_fla(keywords(case))
    _, final, states = fla.chunk_kda(**given, return_intermediate_states=True)
    after_a_chunk = rule.expected(case | {"offsets": torch.tensor([0, 64])}, backward=False)
    first, _, last = case["initial_state"].double()
    wanted = torch.stack([first, after_a_chunk["final_state"][0], last])[None]
    rule.assert_close({"states": states.cpu()}, {"states": wanted})

    older = given | {"state_v_first": False, "transpose_state_layout": True}
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        assert torch.equal(fla.chunk_kda(**older)[1], final)

    pool = given["initial_state"] = given["initial_state"].flip(0)
    slots = torch.tensor([2, 1, 0], device=device.MEMORY)
    assert fla.fused_recurrent_kda_fwd(**given, ssm_state_indices=slots)[1] is pool
    assert torch.equal(pool.flip(0), final)


@pytest.mark.parametrize(
    ("name", "variant", "options"),
    [
        ("gated_delta_net", "gdn", SOFTPLUS),
        ("kimi_delta_attention", "kda", BOUNDED),
        ("gated_delta_net_v2", "gdn2", BOUNDED),
        ("gated_delta_product", "gdp", {}),
    ],
)
def test_cudnns_functions(name, variant, options):
    case = small(variant, transposed_states=True, **options)

    def split(given):
        rows = [given[x][0] for x in ("q", "k", "v", "decay", "beta", "write") if x in given]
        shared = {x: given[x] for x in ("a_log", "dt_bias") if x in given}
        shared |= dict.fromkeys(["use_qk_l2norm_in_kernel", "safe_gate"], bool(options))
        shared |= dict.fromkeys(
            ["use_beta_sigmoid_in_kernel", "allow_neg_eigval"], variant == "gdn"
        )
        return rows, [given["offsets"], *[2] * (variant == "gdp")], shared

    def call(**given):
        rows, rest, shared = split(given)
        out, state = getattr(ops, name)(*rows, *rest, None, given["initial_state"], True, **shared)
        return out[None], state

    check(case, call)
    given, wanted = keywords(case), rule.expected(case)
    rows, rest, shared = split(given)
    added, matrix = getattr(ops, f"{name}_summary")(*rows[1:], *rest, **shared)
    gradient, transposed = getattr(ops, f"{name}_summary_bwd")(
        *rows[:2], *rows[3:5], case["grad_out"][0].to(device.MEMORY), *rest,
        output_transition=True, **shared,
    )  # fmt: skip
    found = {
        "final_state": case["initial_state"] @ matrix.cpu() + added.cpu(),
        "grad_initial_state": case["grad_final_state"] @ transposed.cpu() + gradient.cpu(),
    }
    rule.assert_close(found, wanted)


def test_cudnns_checkpoints():
    case = small("gdp", [9, 0, 4], transposed_states=True)
    x = keywords(case)
    arguments = (*(x[name][0] for name in ("q", "k", "v", "decay", "beta")), x["offsets"], 2)
    *_, found = ops.gated_delta_product(
        *arguments, initial_state=x["initial_state"], checkpoint_every_n_tokens=8
    )
    first, _, last = case["initial_state"].double()
    later = (rule.expected(case | {"offsets": torch.tensor([0, t])}, False) for t in (4, 8))
    wanted = [first, *(y["final_state"][0] for y in later), last, 0 * last, 0 * last]
    rule.assert_close({"states": found.cpu()}, {"states": torch.stack(wanted)})
    with pytest.raises(treadle.InvalidArgumentError, match="multiple of 2"):
        ops.gated_delta_product(*arguments, checkpoint_every_n_tokens=3)
    past_the_end = (*arguments[:5], x["offsets"].new_tensor([0, 9, 9, 999]), 2)
    *_, clamped = ops.gated_delta_product(
        *past_the_end, initial_state=x["initial_state"], checkpoint_every_n_tokens=8
    )
    assert torch.equal(clamped, found)
    with pytest.raises(treadle.InvalidArgumentError, match="cu_seqlens is a NoneType"):
        ops.gated_delta_product(*arguments[:5], None, 2)


def test_cudnn_takes_linear_decay_and_more_query_heads_than_value_heads():
    case = small(heads=(2, 2), states=False)
    for name in "kv":
        case[name][:, :, 1] = case[name][:, :, 0]
    x = keywords(case)
    rows = (x["q"][0], x["k"][0, :, :1], x["v"][0, :, :1], x["decay"][0].exp(), x["beta"][0])
    out, state = ops.gated_delta_net(*rows, x["offsets"], gate_domain="linear")
    assert state.numel() == 0
    rule.assert_close({"out": out[None].cpu()}, rule.expected(case, backward=False))


def test_accelerating_fla_patches_importers_and_falls_back(monkeypatch):
    def theirs(*_, **__):
        return "FLA's result"

    for name in ("fla", "fla.ops", "fla.ops.kda", "a_model"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[name].chunk_kda = theirs
    model, case = sys.modules["a_model"], small("kda", **SOFTPLUS)
    with pytest.raises(ImportError):
        cudnn_fla.accelerate_fla(targets=["kda", "gdn"])
    assert not cudnn_fla.is_accelerated()
    for _ in range(2):
        cudnn_fla.accelerate_fla(verbose=False, targets="kda")
    try:
        check(case, lambda **given: model.chunk_kda(**as_fla(given)))
        assert (cudnn_fla.is_accelerated("kda"), cudnn_fla.last_path()) == (True, "native")
        assert model.chunk_kda(**as_fla(keywords(case)), cp_context=1) == "FLA's result"
        assert cudnn_fla.last_path().startswith("fallback:cp_context")
    finally:
        cudnn_fla.restore_fla()
    assert model.chunk_kda is theirs
    with pytest.raises(treadle.Error, match="another module named fla"):
        fla.install()


def test_installing_gives_the_package_flas_name():
    try:
        fla.install()
        assert importlib.import_module("fla.ops.kda").chunk_kda is fla.chunk_kda
        assert importlib.import_module("fla").__version__ == "0.5.2"
    finally:
        for name in [x for x in sys.modules if x.partition(".")[0] == "fla"]:
            del sys.modules[name]
