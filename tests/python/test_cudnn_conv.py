"""cuDNN's convolutions. Small integers make every sum exact."""

import pytest
import torch

from harness import device
from harness.conv import Layer
from harness.cudnn import Session, engines, random
from treadle import cudnn

# Lowering is the same for every device, and the emulator compiles slowly.
pytestmark = pytest.mark.devices("cpu", "cuda")
LAYER = Layer(2, 16, 24, (7, 6), (3, 2), (2, 1), (1, 2), (1, 0), (2, 1), groups=2, flip=True)
WINDOW = (LAYER.before, LAYER.after, LAYER.stride, LAYER.dilation)
FLIPPED = cudnn.convolution_mode.CONVOLUTION


def test_all_three_passes_survive_serialisation() -> None:
    x, weight = (random(*shape).round() for shape in LAYER.shapes)
    wide = [t.double().requires_grad_() for t in (x, weight)]
    wanted = LAYER.apply(*wide)
    grad = random(*wanted.shape).round()
    session = Session()
    graph, (image, filters, loss) = session.graph, map(session.input, (x, weight, grad))
    results = (
        graph.conv_fprop(image, filters, *WINDOW, FLIPPED),
        graph.conv_dgrad(loss, filters, *WINDOW, convolution_mode=FLIPPED).set_dim(x.shape),
        graph.conv_wgrad(image, loss, *WINDOW, FLIPPED).set_dim(weight.shape),
    )
    exact = (wanted, *torch.autograd.grad(wanted, wide, grad.double()))
    for found, one in zip(session.run(*results), exact, strict=True):
        assert found.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(found, one.half())
    session.assert_survives_serialisation(*results)


def test_bias_and_relu_join_the_kernel() -> None:
    shapes = ((2, 16, 5, 5), (8, 16, 3, 3), (1, 8, 1, 1))
    x, weight, bias = (random(*shape).round() for shape in shapes)
    session = Session()
    graph = session.graph
    y = graph.conv_fprop(session.input(x), session.input(weight), [1, 1], [1, 1], dilation=[1, 1])
    (out,) = session.run(graph.relu(graph.bias(y, session.input(bias))))
    wanted = torch.conv2d(x.double(), weight.double(), bias.double().flatten(), padding=1).relu()
    assert torch.equal(out, wanted.half())
    assert engines(graph) == [device.ENGINE]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"stride": [1]}, "dilation is not set"), ({"stride": [1], "dilation": [1]}, "has no dims")],
)
def test_what_is_unset_is_named(keywords: dict[str, list[int]], message: str) -> None:
    session = Session()
    x = session.input(random(2, 2, 3))
    session.graph.conv_dgrad(x, x, padding=[0], **keywords).set_output(True)
    with pytest.raises(Exception, match=message):
        session.graph.validate()
