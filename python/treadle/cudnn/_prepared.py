"""The base of cuDNN Frontend's classes whose `execute` writes in place, with no copy."""

from typing import Any

from torch import Tensor

from treadle._errors import InvalidArgumentError


def blank_like(sample: Any) -> Any:
    """Return zeros with a sample's layout. As offsets they leave every sequence empty."""
    if sample is None:
        return None
    if not isinstance(sample, Tensor):
        raise InvalidArgumentError(f"a sample is a {type(sample).__name__}, but must be a tensor")
    span = 1 + sum(
        (size - 1) * step for size, step in zip(sample.shape, sample.stride(), strict=True)
    )
    return sample.new_zeros(max(span, 0)).as_strided(sample.shape, sample.stride())


class Prepared:
    """Treadle checks and compiles in a first call, so both steps are one call on blank tensors."""

    # Treadle takes its workspace from PyTorch.
    workspace_size = 0

    def __init__(self, *samples: Any) -> None:
        self._samples: tuple[Any, ...] | None = samples

    def check_support(self) -> bool:
        """Return True, or raise what `execute` would."""
        if self._samples is not None:
            self.execute(*(blank_like(x) if isinstance(x, Tensor) else x for x in self._samples))
            self._samples = None
        return True

    def compile(self) -> None:
        self.check_support()

    def execute(self, *arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        self.execute(*arguments, **keywords)
