"""treadle.jax under vmap, checkpoint, scan and the three kinds of sharding."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import P
from jax.sharding import AxisType, NamedSharding

from harness.jax_problems import attention, expect_calls, linear_attention, normalisation

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.timeout(120, method="thread")]

QKV = ("query", "key", "value")
gdn = functools.partial(linear_attention, "gdn", (20, 20), heads=(2, 4), dtype=torch.float32)

# The problem, the inputs that are mapped, and the launches of each pass for three examples.
MAPPED = {
    "a shared mask": (functools.partial(attention, mask=(2, 1, 70, 50)), QKV, 1),
    "only the mask": (functools.partial(attention, mask=(2, 1, 70, 50)), ("mask",), 1),
    "a broadcast mask": (functools.partial(attention, mask=(70, 50)), ("query",), 1),
    "a bias for each": (functools.partial(attention, batch=1, bias=(4, 70, 50)), QKV, 1),
    "a summed bias": (functools.partial(attention, bias=(4, 70, 50)), QKV, 1, 3),
    "states": (gdn, ("q", "initial_state"), 1),
    "a_log": (functools.partial(gdn, decay_activation="softplus"), ("v",), 1, 3),
    "packed": (functools.partial(gdn, packed=True), ("k",), 3),
    "a shared weight": (functools.partial(normalisation, "rms_norm", weight=(328,)), ("x",), 1),
    "an ensemble": (functools.partial(normalisation, "layer_norm", bias=(328,)), ("bias",), 1),
}


@pytest.mark.parametrize("name", MAPPED)
def test_vmap_of_grad(name):
    make, mapped, *launches = MAPPED[name]
    examples = [make(seed=seed) for seed in range(3)]
    first = examples[0]
    stacked = {x: np.stack([each.arrays[x] for each in examples], axis=1) for x in mapped}
    step = jax.vmap(lambda x: first.step(first.arrays | x, first.cotangents), in_axes=1)
    with first.passes(*launches):
        found = jax.device_get(jax.jit(step)(stacked))
    for i, example in enumerate(examples):
        own = jax.tree.map(lambda x, i=i: x[i], found)
        first.check(own, first.arrays | {x: example.arrays[x] for x in mapped})


def test_grad_of_nested_vmaps_over_the_batch_and_the_heads():
    problem = attention(heads=(4, 4), is_causal=True)

    def one_head(arrays):
        return problem.forward({name: x[:, None] for name, x in arrays.items()})[0][:, 0]

    def forward(arrays):
        return (jax.vmap(jax.vmap(one_head, in_axes=1, out_axes=1))(arrays),)

    with problem.passes():
        step = jax.jit(functools.partial(problem.step, forward=forward))
        problem.check(step(problem.arrays, problem.cotangents))


@pytest.mark.parametrize(("saved", "forward_passes"), [((), 2), (("treadle_attention",), 1)])
def test_checkpoint_inside_scan(saved, forward_passes):
    problem = attention(bias=(4, 70, 50), mask=(70, 50))
    policy = jax.checkpoint_policies.save_only_these_names(*saved)
    layer = jax.checkpoint(problem.forward, policy=policy)

    def forward(arrays):
        stacked = jax.tree.map(lambda x: x[None], arrays)
        return (jax.lax.scan(lambda _, x: (None, layer(x)), None, stacked)[1][0][0],)

    with problem.passes(forward_passes, 1):
        step = jax.jit(functools.partial(problem.step, forward=forward))
        problem.check(step(problem.arrays, problem.cotangents))


def make_mesh(*kinds):
    """On a GPU it has one device, unless there are four."""
    side = 2 if jax.device_count() >= 4 else 1
    return jax.make_mesh((side, side), ("x", "y"), kinds, devices=jax.devices()[: side * side])


BSHD = P("x", None, "y")
# The problem, and how its inputs and then its results are split.
SHARDED = {
    "attention": lambda: (
        attention(jnp.float32, bias=(1, 4, 70, 50), lengths=(None, [50, 17]), is_causal=True),
        dict.fromkeys(QKV, BSHD) | {"bias": P(None, "y"), "key_value_seq_lengths": P("x")},
        (BSHD,),
    ),
    "one key head": lambda: (
        attention(jnp.float32, heads=(4, 1)),
        {"query": BSHD, "key": P("x"), "value": P("x")},
        (BSHD,),
    ),
    "delta rule": lambda: (
        gdn(decay_activation="softplus"),
        dict.fromkeys(("q", "k", "v", "beta", "decay"), BSHD)
        | {"initial_state": P("x", "y"), "a_log": P("y"), "dt_bias": P("y")},
        (BSHD, P("x", "y")),
    ),
    "norm": lambda: (
        normalisation("layer_norm", jnp.float32, weight=(328,), residual=(4, 6, 328)),
        {"x": P("x", "y"), "residual": P("x", "y"), "weight": P()},
        (P("x", "y"),) * 2,
    ),
}


def run_sharded(problem, mesh, specs, forward=None):
    """Checks a step, and returns its program."""
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    arguments = jax.device_put((problem.arrays, problem.cotangents), shardings)
    step = jax.jit(functools.partial(problem.step, forward=forward)).lower(*arguments).compile()
    with problem.passes(mesh.size):
        problem.check(step(*arguments))
    return step.as_text()


@pytest.mark.parametrize("kind", ["shard_map", "auto", "explicit"])
@pytest.mark.parametrize("name", SHARDED)
def test_each_device_works_on_its_share(name, kind):
    problem, *specs = SHARDED[name]()
    mesh = make_mesh(*[AxisType.Explicit if kind == "explicit" else AxisType.Auto] * 2)
    manual = jax.shard_map(problem.forward, mesh=mesh, in_specs=(specs[0],), out_specs=specs[1])
    program = run_sharded(problem, mesh, tuple(specs), manual if kind == "shard_map" else None)
    assert not re.search("all-gather|all-to-all|collective-permute", program)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    "kinds", [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)]
)
def test_rows_and_heads_that_cannot_be_shared_are_gathered(kinds):
    problem = attention(jnp.float32, heads=(6, 3), is_causal=True)
    specs = {"query": P(None, "x", "y"), "key": P(None, "x"), "value": P()}
    assert "all-gather" in run_sharded(problem, make_mesh(*kinds), (specs, (specs["query"],)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mapped_dim_is_shared_too(kind):
    problem, mesh = attention(jnp.float32), make_mesh(kind, kind)

    def forward(arrays):
        return jax.vmap(problem.forward)(arrays)

    with jax.set_mesh(mesh):
        program = run_sharded(problem, mesh, (dict.fromkeys(QKV, BSHD), (BSHD,)), forward)
    assert "all-gather" not in program


@pytest.mark.devices("cpu")
def test_sharded_programs_differ_in_more_than_the_address_that_the_cache_may_ignore():
    def program(**options):
        problem = attention(**options)
        arrays = jax.device_put(problem.arrays, NamedSharding(mesh, BSHD))
        return re.sub(
            r'backend_config = "\d+"', "", jax.jit(problem.forward).lower(arrays).as_text()
        )

    mesh = make_mesh(AxisType.Auto, AxisType.Auto)
    assert program(scale=0.5) == program(scale=0.5) != program(scale=0.25)


@pytest.mark.devices("cuda")
def test_a_command_buffer_replays_with_new_data():
    problems = [attention(lengths=([70, n], [n, 50]), seed=n) for n in (5, 31, 50)]
    flags = {"xla_gpu_graph_min_graph_size": 1}
    step = jax.jit(problems[0].step, compiler_options=flags)
    for problem in problems:
        problem.check(step(problem.arrays, problem.cotangents))
    # XLA records again only for addresses that it has not met.
    arguments = jax.device_put((problem.arrays, problem.cotangents))
    for _ in range(8):
        jax.block_until_ready(step(*arguments))
    with expect_calls({}):
        found = jax.block_until_ready(step(*arguments))
    problem.check(found)
