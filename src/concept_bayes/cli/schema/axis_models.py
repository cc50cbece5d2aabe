"""The key ``kronecker`` of a concept."""

from typing import Literal, Self

from pydantic import model_validator

from concept_bayes.cli.schema.base import ConfigSection, NumericValue, PositiveInt

_KEYS_BY_MODEL = {"AR1": {"rho", "stationary"}, "RandomWalk": {"order"}, "Independent": set()}


class AxisModelSpec(ConfigSection):
    """The class ``model``, and the arguments of its constructor."""

    model: Literal["AR1", "RandomWalk", "Independent"]
    axis: str
    rho: NumericValue | None = None
    stationary: bool | None = None
    order: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_model_keys(self) -> Self:
        if unused_keys := self.model_fields_set - {"model", "axis", *_KEYS_BY_MODEL[self.model]}:
            raise ValueError(f"{self.model} takes no {min(unused_keys)}. Remove it.")
        return self
