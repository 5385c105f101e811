"""Along which dims each operator may be cut. `notation` says how to read the rules."""

from treadle.distributed._rules import attention, convolution, matmul, quantized, rows, selection

RULES = {
    name: rule
    for family in (attention, convolution, matmul, quantized, rows, selection)
    for name, rule in family.RULES.items()
}
