"""Attention, linear attention and norms for JAX, as custom calls of XLA."""

try:
    import jax as _jax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"treadle.jax needs JAX: pip install jax ({error})") from error
if _jax.__version_info__ < (0, 8, 3):
    raise ImportError(f"treadle.jax needs JAX 0.8.3 or later, and this is {_jax.__version__}")

from treadle.jax._attention import dot_product_attention
from treadle.jax._delta_rule import delta_rule
from treadle.jax._norm import layer_norm, rms_norm

__all__ = ["delta_rule", "dot_product_attention", "layer_norm", "rms_norm"]
