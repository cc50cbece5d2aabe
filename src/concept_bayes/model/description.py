"""The full statement of a model whose defaults are filled in: its fields, its logic, its formulas and its priors.

``defaults`` is the description of each default, by the name of what it sets.
"""

from collections.abc import Mapping
from textwrap import indent
from typing import NamedTuple

from concept_bayes.model.concept import And, Concept, DataConcept
from concept_bayes.model.constraints import describe_zero_sums
from concept_bayes.model.outline import (
    GlossaryEntry,
    format_count,
    format_names,
    format_outline,
    format_value,
    group_by_key,
)
from concept_bayes.model.priors import describe_prior


class PriorDescription(NamedTuple):
    """A learned parameter and its prior."""

    name: str
    prior: str
    is_default: bool


def describe_model(model: Concept, defaults: Mapping[str, str]) -> str:
    """Describe a model in plain text, with a section for each function of this module."""
    prior_groups = group_by_key(list_priors(model, defaults), lambda row: (row.prior, row.is_default))
    sections = {
        "Fields": describe_fields(model),
        "Model": [format_outline(model)],
        "Meaning": [f"{entry.term}: {entry.meaning}; {entry.formula}" for entry in list_meanings(model)],
        "Priors": [
            f"{format_names([row.name for row in rows])} ~ {rows[0].prior}"
            + " (default)" * rows[0].is_default
            for rows in prior_groups
        ],
        "Other defaults": [
            f"{name} = {text}" for name, text in select_other_defaults(model, defaults).items()
        ],
    }
    return "\n".join(
        f"{title}\n{indent('\n'.join(lines), '  ')}" for title, lines in sections.items() if lines
    )


def describe_fields(model: Concept) -> list[str]:
    """Describe each field and its domain in one line."""
    return [
        f"{name} on {format_value(field.domain)}, {format_count(field.size, 'value')}"
        + (f", summing to zero{describe_zero_sums(field.sum_to_zero)}" if field.sum_to_zero else "")
        for name, field in model.fields.items()
    ]


def list_meanings(model: Concept) -> list[GlossaryEntry]:
    """List the explanation of each kind of concept in the model once, then the fields that have no prior concept."""
    entries = [entry for node in model.walk() if (entry := node.glossary_entry) is not None]
    constrained = {
        name for node in model.walk() if not isinstance(node, And | DataConcept) for name in node.fields
    }
    entries += [
        GlossaryEntry(name, "no concept constrains it", "a flat prior")
        for name in model.fields
        if name not in constrained
    ]
    return list(dict.fromkeys(entries))


def list_priors(model: Concept, defaults: Mapping[str, str]) -> list[PriorDescription]:
    """List each learned parameter with its prior."""
    return [
        PriorDescription(name, describe_prior(param.prior), name in defaults)
        for name, param in model.params.items()
    ]


def select_other_defaults(model: Concept, defaults: Mapping[str, str]) -> dict[str, str]:
    """Select the defaults that are not priors of parameters, such as templates."""
    return {name: text for name, text in defaults.items() if name not in model.params}
