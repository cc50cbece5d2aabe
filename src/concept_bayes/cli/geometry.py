"""The section [geometry]: the areas, the mask and the outline of maps."""

from collections.abc import Iterable, Mapping

from concept_bayes.cli.errors import prefix_errors
from concept_bayes.cli.schema.config import GeometrySpec
from concept_bayes.cli.shapes import GeoJson, ShapesByLabel, read_labeled_shapes, read_shapes
from concept_bayes.domains.values import format_items
from concept_bayes.model.concept import Concept
from concept_bayes.model.expression import Expr

type MapShapes = Mapping[str, ShapesByLabel | list[GeoJson]]
"""Those of the arguments ``geometry``, ``mask`` and ``outline`` of `Posterior.plot` that the config gives."""


def read_map_shapes(spec: GeometrySpec | None) -> MapShapes:
    if spec is None:
        return {}
    shapes: dict[str, ShapesByLabel | list[GeoJson]] = {}
    if spec.file is not None and spec.key is not None:
        shapes["geometry"] = read_labeled_shapes(spec.file, spec.key)
    for option, path in spec.get_specified("mask", "outline").items():
        with prefix_errors(option):
            shapes[option] = read_shapes(path)
    return shapes


def select_used_shapes(shapes: MapShapes, model: Concept, expressions: Iterable[Expr]) -> MapShapes:
    """Select the ``shapes`` that apply to a map of one of ``expressions``."""
    if not shapes:
        return shapes
    # These import Matplotlib, which a config without [geometry] should not wait for.
    from concept_bayes.results.plots.layout import find_used_options
    from concept_bayes.results.plots.options import build_options

    options = build_options(
        model.fields, shapes.get("geometry"), mask=shapes.get("mask"), outline=shapes.get("outline")
    )
    used = {name for e in expressions for name in find_used_options(e.coordinates, options)}
    return {option: value for option, value in shapes.items() if option in used}


def check_map_shapes(shapes: MapShapes, model: Concept, outputs: Iterable[Expr]) -> None:
    """Reject, before sampling, areas that cover no field of ``model``, and shapes that overlap no map."""
    with prefix_errors("geometry"):
        used = select_used_shapes(shapes, model, model.fields.values())
        if "geometry" in shapes and "geometry" not in used:
            raise ValueError(
                f"the labels of its features ({format_items(list(shapes['geometry']), 3)}) include those of no "
                "field. Set key to the property that contains the labels of a graph, with a feature for each, or "
                "delete [geometry]."
            )
        remaining = {option: value for option, value in shapes.items() if option not in used}
        if unused := remaining.keys() - select_used_shapes(remaining, model, outputs).keys():
            raise ValueError(
                f"{min(unused)} overlaps the map of no field and no output. Give it in their coordinates, or "
                "delete it."
            )
