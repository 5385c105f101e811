"""cuDNN's matmul. Small integers make every sum exact."""

import torch

from harness import device
from harness.cudnn import Session, engines, execute, random


def test_the_plans_of_a_linear_layer_give_the_product() -> None:
    a, weight, bias = (random(*shape).round() for shape in ((3, 72, 64), (1, 40, 64), (1, 1, 40)))
    session = Session()
    graph = session.graph
    product = graph.matmul(A=session.input(a), B=session.input(weight.mT))
    (out,) = session.run(graph.relu(graph.bias(product, session.input(bias))))
    wanted = (a.double() @ weight.double().mT + bias).relu().half()
    assert set(engines(graph)) == {device.ENGINE}
    assert out.stride() == (72 * 40, 40, 1)
    assert torch.equal(out, wanted)

    count = graph.get_execution_plan_count()
    for index in device.sample([count // 2, count - 1], emulator=[count - 1]):
        graph.build_plan_at_index(index)
        out.fill_(torch.nan)
        execute(graph, session.pack)
        assert torch.equal(out, wanted), graph.get_plan_name_at_index(index)
