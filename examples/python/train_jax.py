"""Train a tiny hybrid model in JAX, with its batch shared among all devices. It needs no PyTorch.

The model has one layer of attention and one of linear attention, and learns to name the token that
came three places earlier.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import treadle
from treadle.jax import delta_rule, dot_product_attention, layer_norm, rms_norm

TOKENS, LENGTH, HEADS, SIZE, LAG, STEPS = 16, 32, 2, 32, 3, 60
WIDTH = HEADS * SIZE

Weights = dict[str, jax.Array]


def initial_weights(random: np.random.Generator) -> Weights:
    matrices = {
        "attention": (WIDTH, 3, HEADS, SIZE),
        "linear": (WIDTH, 3, HEADS, SIZE),
        "gates": (WIDTH, 2, HEADS),
        "head": (WIDTH, TOKENS),
    }
    weights = {name: random.normal(0, WIDTH**-0.5, shape) for name, shape in matrices.items()}
    weights["tokens"] = random.normal(size=(TOKENS, WIDTH))
    weights["places"] = random.normal(size=(LENGTH, WIDTH))
    weights["norms"] = np.ones((3, WIDTH))
    return {name: jax.device_put(x.astype(np.float32)) for name, x in weights.items()}


def loss_of(weights: Weights, text: jax.Array) -> jax.Array:
    w = {name: x.astype(jnp.bfloat16) for name, x in weights.items()}
    hidden = jax.nn.one_hot(text, TOKENS, dtype=jnp.bfloat16) @ w["tokens"] + w["places"]

    q, k, v = jnp.einsum("btw,wihd->ibthd", rms_norm(hidden, w["norms"][0]), w["attention"])
    update = dot_product_attention(q, k, v, is_causal=True).reshape(hidden.shape)

    x, hidden = rms_norm(update, w["norms"][1], residual=hidden)
    q, k, v = jnp.einsum("btw,wihd->ibthd", x, w["linear"])
    beta, decay = jnp.einsum("btw,wih->ibth", x, w["gates"])
    update = delta_rule(
        q, k, v, beta, decay=decay, normalize_qk=True, beta_activation="sigmoid",
        decay_activation="softplus",
    ).reshape(hidden.shape)  # fmt: skip

    x, _ = layer_norm(update, w["norms"][2], residual=hidden)
    scores = jax.nn.log_softmax((x @ w["head"]).astype(jnp.float32))[:, LAG:]
    return -(scores * jax.nn.one_hot(text[:, :-LAG], TOKENS)).sum(-1).mean()


@jax.jit  # type: ignore[untyped-decorator]
def step(weights: Weights, text: jax.Array) -> tuple[Weights, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(weights, text)
    return {name: x - 0.01 * jnp.sign(gradients[name]) for name, x in weights.items()}, loss


def main() -> int:
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (jax.sharding.AxisType.Auto,))
    random, losses = np.random.default_rng(0), []
    with jax.set_mesh(mesh):
        weights = jax.device_put(initial_weights(random), jax.P())
        for _ in range(STEPS):
            text = random.integers(TOKENS, size=(8 * mesh.size, LENGTH), dtype=np.int32)
            weights, loss = step(weights, jax.device_put(text, jax.P("batch")))
            losses.append(float(loss))
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {STEPS} steps")
    for operation, engine in sorted(treadle.engine_calls()):
        print(f"{operation}: {engine}")
    return 0 if losses[-1] < losses[0] / 4 else 1


if __name__ == "__main__":
    sys.exit(main())
