"""The order that hides transfers behind kernels."""

from collections.abc import Callable

from torch import Tensor

from treadle.distributed._peers import Transfer


def pipeline(
    stages: int,
    fetch: Callable[[int], Transfer],
    work: Callable[[int, list[Tensor]], Transfer | None],
    store: Callable[[int, list[Tensor]], None] = lambda stage, results: None,
    *,
    first: Callable[[], None] = lambda: None,
    last: Callable[[], None] = lambda: None,
) -> None:
    """Work on each stage while the next one's inputs and the previous one's results travel.

    `work` may start a transfer of results, which go to `store`. `first` and `last` need no
    transfer, and cover the first and the last one. All ranks must have the same stages.
    """
    incoming = [fetch(0)] if stages else []
    outgoing = None
    first()
    for stage in range(stages):
        if stage + 1 < stages:
            incoming.append(fetch(stage + 1))
        earlier, outgoing = outgoing, work(stage, incoming.pop(0).wait())
        if earlier is not None:
            store(stage - 1, earlier.wait())
    last()
    if outgoing is not None:
        store(stages - 1, outgoing.wait())
