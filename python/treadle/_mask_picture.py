"""Reads the cells of a mask plan from its map, and draws them."""

import itertools

# As in kernels/attention/mask_plan.h.
CELL = 64
WORD_CELLS = 32

_PIXELS = 512
_COLOURS = ("#f1f3f5", "#f2a541", "#1f5f8b")


def cells_of(rows: list[list[int]], keys: int) -> list[list[int]]:
    """Unpack rows of words, which come in pairs: the cells with any visible score, and with all."""

    def kind(row: list[int], cell: int) -> int:
        pair = row[2 * (cell // WORD_CELLS) :][:2]
        return sum(word >> cell % WORD_CELLS & 1 for word in pair)

    return [[kind(row, cell) for cell in range(-(-keys // CELL))] for row in rows]


def svg_of(cells: list[list[int]]) -> str:
    """Draw each run of like cells as one stroke: orange if partial, and blue if full."""
    height, width = len(cells), len(cells[0]) if cells else 0
    strokes: dict[int, list[str]] = {1: [], 2: []}
    for y, row in enumerate(cells):
        x = 0
        for kind, run in itertools.groupby(row):
            length = len(list(run))
            if kind:
                strokes[kind].append(f"M{x} {y}h{length}v1h-{length}z")
            x += length
    scale = _PIXELS / max(height, width, 1)
    partial, full = (sum(row.count(kind) for row in cells) for kind in strokes)
    paths = [f'<path fill="{_COLOURS[kind]}" d="{"".join(d)}"/>' for kind, d in strokes.items()]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        f'width="{width * scale:.0f}" height="{height * scale:.0f}" shape-rendering="crispEdges">'
        f"<title>{full} full and {partial} partial cells of {height} by {width}</title>"
        f'<rect width="{width}" height="{height}" fill="{_COLOURS[0]}"/>{"".join(paths)}</svg>\n'
    )
