"""cuDNN's convolutions. Small integers make every sum exact."""

import pytest
import torch

from harness import device
from harness.conv import Layer
from harness.cudnn import FLOAT, Session, engines, random
from treadle import cudnn

# Lowering is the same for every device, and the emulator compiles slowly.
not_emulated = pytest.mark.devices("cpu", "cuda")
LAYER = Layer(2, 16, 24, (7, 6), (3, 2), (2, 1), (1, 2), (1, 0), (2, 1), groups=2, flip=True)
WINDOW = (LAYER.before, LAYER.after, LAYER.stride, LAYER.dilation)
FLIPPED = cudnn.convolution_mode.CONVOLUTION


@not_emulated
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


@not_emulated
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


@pytest.mark.devices("cuda", "emulator")
def test_every_engine_has_an_id() -> None:
    session = Session()
    graph = session.graph
    operands = (session.input(random(*shape)) for shape in ((2, 8, 5, 5), (8, 1, 3, 3)))
    graph.conv_fprop(*operands, [1, 1], [1, 1], [1, 1]).set_output(True)
    graph.validate()
    graph.create_execution_plans([cudnn.heur_mode.A])
    plans = map(graph.get_engine_and_knobs_at_index, range(graph.get_execution_plan_count()))
    assert list(dict.fromkeys(engine for engine, _ in plans)) == (
        [10, 2, 5, 4] if device.ENGINE == "sm90" else [10, 5, 4]
    )


@pytest.mark.devices("cuda", "emulator")
@pytest.mark.parametrize("is_deselected", [False, True])
def test_float32_is_tf32_unless_its_note_is_deselected(is_deselected: bool) -> None:
    x = torch.full((1, 32, 8), 1 + 2**-12, device=device.MEMORY)
    weight = torch.eye(32, device=device.MEMORY)[..., None]
    session = Session(FLOAT)
    graph = session.graph
    y = graph.conv_fprop(session.input(x), session.input(weight), [0], [1], [1]).set_output(True)
    graph.validate()
    graph.create_execution_plans([cudnn.heur_mode.A])
    if is_deselected:
        graph.deselect_numeric_notes([cudnn.numerical_note.TENSOR_CORE])
    graph.check_support()
    assert graph.get_plan_name_at_index(0) == ("sm80" if is_deselected else device.ENGINE) + "_cfg0"
    if device.NAME == "cuda":
        assert torch.equal(session.run(y)[0], x if is_deselected else torch.ones_like(x))
        session.assert_survives_serialisation(y)


@not_emulated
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


@pytest.mark.devices("cpu")
def test_the_wrapper_takes_any_dlpack_array() -> None:
    x, weight = (torch.tensor([[row]]).numpy() for row in ([1.0, 2.0, 4.0], [1.0, 10.0]))
    on_cpu = cudnn.create_device_properties(-1)
    with cudnn.Graph(io_data_type=FLOAT, compute_data_type=FLOAT, device_property=on_cpu) as graph:
        y = graph.conv_fprop(x, weight, [0], [1], [1]).set_output(True)
    graph.set_io_tuples([x, weight], [y])
    assert graph(x, weight).tolist() == [[[21, 42]]]


@not_emulated
def test_a_gradient_of_integers_is_declined() -> None:
    session = Session()
    x = session.input(random(2, 2, 1, dtype=torch.int8))
    with pytest.raises(cudnn.cudnnGraphNotSupportedError, match="needs floats"):
        session.run(session.graph.conv_dgrad(x, x, [0], [1], [1]).set_dim([2, 2, 1]))
