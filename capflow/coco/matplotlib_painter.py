"""Draws annotations on the current matplotlib axes."""

from collections.abc import Mapping, Sequence

import numpy as np

from capflow.coco.documents import Record
from capflow.coco.ids import Id
from capflow.coco.shapes import captions_of, shapes_of
from capflow.errors import UsageError
from capflow.findings import printable

_OPACITY = 0.4


def show(annotations: Sequence[Record], categories: Mapping[Id, Record], with_boxes: bool) -> None:
    for caption in captions_of(annotations):
        print(printable(caption))
    if all("caption" in record and not record.get("bbox") for record in annotations):
        return
    try:
        from matplotlib import pyplot
        from matplotlib.patches import Polygon, Rectangle
    except ImportError:
        raise UsageError("showAnns needs matplotlib; run `pip install matplotlib`, or use draw()") from None

    axes = pyplot.gca()
    axes.set_autoscale_on(False)
    for shape in shapes_of(annotations, categories):
        colour = tuple(part / 255 for part in shape.colour)
        for polygon in shape.polygons:
            axes.add_patch(Polygon(polygon, facecolor=(*colour, _OPACITY), edgecolor=colour, linewidth=2))
        if shape.mask is not None:
            axes.imshow(shape.mask[..., None] * np.array([*shape.colour, 255 * _OPACITY], np.uint8))
        if shape.box is not None and (with_boxes or (shape.mask is None and not shape.polygons)):
            corner, opposite = shape.box
            axes.add_patch(Rectangle(corner, *(opposite - corner), fill=False, edgecolor=colour, linewidth=2))
        for bone in shape.bones:
            axes.plot(*bone.T, linewidth=3, color=colour)
        for points, edge in ((shape.visible_points, colour), (shape.hidden_points, "black")):
            if len(points):
                axes.plot(*points.T, "o", markersize=8, color=colour, markeredgecolor=edge, markeredgewidth=2)
