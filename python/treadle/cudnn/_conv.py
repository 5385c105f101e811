"""The convolutions of `pygraph`."""

from typing import Any

from treadle.cudnn import _enums
from treadle.cudnn._recorder import Recorder, numbered
from treadle.cudnn._tensor import tensor

_OTHERS = ("stride", "dilation", "convolution_mode", "compute_data_type", "name")


def _bound(positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Name the arguments, which begin with `padding` or with `pre_padding` and `post_padding`."""
    lists = sum(isinstance(x, (list, tuple)) for x in positional)
    lists += sum(name in keywords for name in ("stride", "dilation"))
    is_uneven = lists > 3 or "pre_padding" in keywords or "post_padding" in keywords
    names = (*(("pre_padding", "post_padding") if is_uneven else ("padding",)), *_OTHERS)
    if len(positional) > len(names) or not set(keywords) <= set(names[len(positional) :]):
        raise TypeError(f"after its tensors, a convolution takes each of {names} at most once")
    given = dict(zip(names, positional, strict=False)) | keywords
    if not is_uneven:
        given["pre_padding"] = given["post_padding"] = given.get("padding", ())
    return given


class Conv(Recorder):
    def conv_fprop(self, image: tensor, weight: tensor, *arguments: Any, **keywords: Any) -> tensor:
        """Convolve (N, C, ...) with (K, C / groups, ...).

        The other arguments are `padding`, or `pre_padding` and `post_padding`, and then `stride`,
        `dilation`, `convolution_mode`, `compute_data_type` and `name`.
        """
        return self._add_conv("conv_fprop", [image, weight], "Y", _bound(arguments, keywords))

    def conv_dgrad(self, loss: tensor, filter: tensor, *arguments: Any, **keywords: Any) -> tensor:
        """Return the gradient at the image, whose dims the caller sets. See `conv_fprop`."""
        return self._add_conv("conv_dgrad", [loss, filter], "DX", _bound(arguments, keywords))

    def conv_wgrad(self, image: tensor, loss: tensor, *arguments: Any, **keywords: Any) -> tensor:
        """Return the gradient at the weight, whose dims the caller sets. See `conv_fprop`."""
        return self._add_conv("conv_wgrad", [loss, image], "DW", _bound(arguments, keywords))

    def _add_conv(
        self, operation: str, operands: list[tensor], role: str, given: dict[str, Any]
    ) -> tensor:
        lists = {
            name: [int(x) for x in given.get(name, ())] or None
            for name in ("pre_padding", "post_padding", "stride", "dilation")
        }
        mode = int(_enums.convolution_mode(given.get("convolution_mode", 0))) or None
        compute = given.get("compute_data_type", _enums.data_type.NOT_SET)
        name = given.get("name", "")
        return self._add_one(operation, name, compute, numbered(operands), role, mode=mode, **lists)
