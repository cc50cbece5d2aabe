"""The translation of a validated config into a model and its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from concept_bayes.cli.data import build_array, build_data, build_data_scope, open_data
from concept_bayes.cli.errors import prefix_errors
from concept_bayes.cli.fields import FieldBinding, build_field
from concept_bayes.cli.geometry import MapShapes, read_map_shapes
from concept_bayes.cli.outputs import (
    DataSetBinding,
    OutputRequest,
    build_output_request,
    check_output_request,
)
from concept_bayes.cli.priors import ConceptBuilder, build_param, join_concepts
from concept_bayes.cli.schema.config import Config
from concept_bayes.cli.scope import Definition, Scope
from concept_bayes.cli.sources import DataSource
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.lower import lower_model
from concept_bayes.lowering.resolution import check_resolution
from concept_bayes.lowering.validation import validate_ir
from concept_bayes.model.concept import Concept


@dataclass(frozen=True, eq=False)
class RunSpec:
    """A built config: all that a command needs apart from its options."""

    config: Config
    model: Concept
    ir: ModelIR
    outputs: list[OutputRequest]
    map_shapes: MapShapes


def build_run_spec(config: Config) -> RunSpec:
    """Read every file that ``config`` names, and make every check that needs no sampling."""
    data_count = len(config.data)
    locations = [f"data[{number}]" if data_count > 1 else "data" for number in range(1, data_count + 1)]
    sources = []
    for location, spec in zip(locations, config.data, strict=True):
        with prefix_errors(location):
            sources.append(open_data(spec))
    scope = _build_scope(config, sources)
    concepts = [ConceptBuilder(scope).build_conjunction(config.prior, "prior")] if config.prior else []
    for location, spec, source in zip(locations, config.data, sources, strict=True):
        with prefix_errors(location):
            concepts.append(build_data(spec, source, scope))
    model = join_concepts(concepts)
    if unused_names := {*config.fields, *config.params} - {*model.fields, *model.params}:
        raise ValueError(
            f"{min(unused_names)!r} is in no concept and no data set. Use it in a formula, or delete it."
        )
    ir = lower_model(model)
    validate_ir(ir, config.sampler.beta)
    with prefix_errors("geometry"):
        map_shapes = read_map_shapes(config.geometry)
    return RunSpec(config, model, ir, _build_outputs(config, sources, scope, ir), map_shapes)


def _build_scope(config: Config, sources: Sequence[DataSource]) -> Scope:
    fields: dict[str, FieldBinding] = {}
    definitions: dict[str, Definition] = dict(config.terms)
    sources_by_name = {spec.name: source for spec, source in zip(config.data, sources, strict=True)}
    for name, field_spec in config.fields.items():
        with prefix_errors(f"fields.{name}"):
            fields[name] = build_field(name, field_spec, sources_by_name, fields, config.fields.values())
    for name, param_spec in config.params.items():
        with prefix_errors(f"params.{name}"):
            definitions[name] = build_param(name, param_spec, fields)
    for name, array_spec in config.arrays.items():
        with prefix_errors(f"arrays.{name}"):
            definitions[name] = build_array(array_spec, fields)
    return Scope(fields, definitions, date_parameters=config.date_parameters)


def _build_outputs(
    config: Config, sources: Sequence[DataSource], scope: Scope, ir: ModelIR
) -> list[OutputRequest]:
    data_sets = {
        spec.name: DataSetBinding(spec, build_data_scope(spec, source, scope))
        for spec, source in zip(config.data, sources, strict=True)
    }
    requests = []
    for name, spec in config.outputs.items():
        with prefix_errors(f"outputs.{name}"):
            request = build_output_request(name, spec, scope, data_sets)
            check_output_request(request, ir)
            check_resolution(ir.logic, request.expression.interpolations)
        requests.append(request)
    return requests
