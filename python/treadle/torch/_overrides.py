"""Puts Treadle in front of PyTorch's attention operators in the dispatcher, and takes it out.

The override of scaled_dot_product_attention sits above PyTorch's choice of a backend. Below it,
masks arrive converted and padded, and some calls, such as grouped heads with a learned bias, reach
no fused operator at all.
"""

import zlib
from collections.abc import Callable
from typing import Any

import torch

from treadle import _core
from treadle.torch import _stock_calls

Serve = Callable[..., Any]


def _cache_tag() -> str:
    """Compiled graphs hold calls of the operators, so the caches must keep releases apart too."""
    operators = torch.ops.treadle.attention, torch.ops.treadle.attention_backward
    schemas = " ".join(str(operator.default._schema) for operator in operators)
    return f"+treadle-{_core.version()}-{zlib.crc32(schemas.encode()):08x}"


def _by_name(operator: Any, serve: Serve) -> Serve:
    """Adapt to the schema of the installed PyTorch, which differs between releases."""
    schema = operator._schema.arguments
    names = [argument.name for argument in schema]
    defaults = {each.name: each.default_value for each in schema if each.has_default_value()}

    def is_default(name: str, value: Any) -> bool:
        return name in defaults and type(value) is type(defaults[name]) and value == defaults[name]

    def call(*positional: Any, **keywords: Any) -> Any:
        given = dict(zip(names, positional, strict=False)) | keywords
        return serve(**{name: x for name, x in given.items() if not is_default(name, x)})

    return call


class Overrides:
    """The handle that PyTorch's registry keeps while Treadle is active."""

    def __init__(self, backend: str = "CUDA") -> None:
        import torch.nn.attention.varlen  # Defines the torch_attn operators.

        self._libraries: dict[Any, Any] = {}
        # Inference mode skips the autograd key.
        keys = (f"Autograd{backend}", backend)
        sdpa = torch.ops.aten.scaled_dot_product_attention.default
        forward = torch.ops.torch_attn._varlen_attn.default
        backward = torch.ops.torch_attn._varlen_attn_backward.default
        self._override(sdpa, _stock_calls.scaled_dot_product_attention, keys)
        self._override(forward, _by_name(forward, _stock_calls.varlen_attn), keys)
        self._override(backward, _by_name(backward, _stock_calls.varlen_attn_backward), [backend])
        torch.compiler.config.cache_key_tag += _cache_tag()
        self._forget_traces()

    def remove(self) -> None:
        """Restore PyTorch's kernels."""
        for library in self._libraries.values():
            library._destroy()
        config = torch.compiler.config
        config.cache_key_tag = config.cache_key_tag.replace(_cache_tag(), "")
        self._forget_traces()

    def _override(self, operator: Any, serve: Serve, keys: Any) -> None:
        # All are fetched first, since a kernel for a backend displaces a composite's autograd.
        stock_kernels = {key: torch.library.get_kernel(operator, key) for key in keys}
        library = self._libraries[operator] = torch.library.Library(operator.namespace, "IMPL")
        for key, stock in stock_kernels.items():
            library.impl(operator, _kernel(serve, stock), key, with_keyset=True)

    def _forget_traces(self) -> None:
        for operator in self._libraries:
            operator._dispatch_cache.clear()
        torch.compiler.reset()


def _kernel(serve: Serve, stock: Any) -> Any:
    def kernel(keyset: Any, *positional: Any, **keywords: Any) -> Any:
        result = serve(*positional, **keywords)
        return stock.call_boxed(keyset, *positional, **keywords) if result is None else result

    return torch.compiler.disable(kernel)
