"""Tile sizes for experts, measured on an H100 and reduced to fit smaller cards."""

from hfaccel.kernels.gemm.tiles import ProjectionTile, vector_tile
from hfaccel.kernels.runtime import Card, power_of_two


def lone_expert_tile(
    outputs: int, inputs: int, itemsize: int, grouped: bool, swiglu: bool, card: Card
) -> ProjectionTile:
    """For one token's experts. Decoding grouped weights takes many registers."""
    if grouped:
        return ProjectionTile(1, 1, min(power_of_two(inputs), 1024), warps=4, stages=1)
    return vector_tile(outputs, inputs, itemsize, swiglu, card)


def expert_tile(
    rows: float | None, inputs: int, itemsize: int, grouped: bool, swiglu: bool, card: Card
) -> ProjectionTile:
    """`rows` is an expert's average share of a step; None stands for any prefill."""
    if rows is None and itemsize == 2 and grouped:
        tile = ProjectionTile(128, 64, 64, warps=4, stages=1)
    elif rows is None and itemsize == 2 and card.generation >= 9:
        tile = ProjectionTile(128, 128 if swiglu else 256, 64, warps=8, stages=4)
    elif rows is None or rows > 24:
        tile = ProjectionTile(64, 64, 128 // itemsize, warps=4, stages=4)
    else:
        width, warps = (512 // itemsize, 8) if grouped else (256 // itemsize, 4)
        tile = ProjectionTile(16 if rows <= 4 else 32, 64, width, warps, stages=3)
    width = min(tile.inputs, max(power_of_two(inputs), 16))
    stage_bytes = (tile.outputs * (1 + swiglu) + tile.rows) * width * itemsize
    # Staging grouped weights, each with its scale, costs more than it hides.
    stages = 1 if grouped else min(tile.stages, card.shared_bytes // stage_bytes)
    return tile._replace(inputs=width, stages=stages)
