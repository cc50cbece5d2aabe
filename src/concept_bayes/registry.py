"""The classes that a saved result or a config may name.

A name is only ever looked up here. A file or a config never causes an import: a third-party class is known
because the program imported its module, or because `load_extensions` did.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any

ENTRY_POINT_GROUP = "concept_bayes.extensions"


class UnknownNameError(ValueError):
    """A file or a config has a name that is not registered."""


class Added(str):
    """The Python name of an attribute that earlier files lack, and that takes its dataclass default there.

    ``load(model=)`` compares it only if the saved value is not that default.
    """


class Uncompared(str):
    """The Python name of an attribute that ``load(model=)`` ignores: it is derived, or only for display."""


@dataclasses.dataclass(frozen=True)
class Registration:
    """A class and its stored name. See `register` for the attributes."""

    stored_name: str
    cls: type
    attributes: Mapping[str, str]
    uses_constructor: bool = False
    factory: Callable[..., Any] | None = None


class Registry:
    """The registered classes of one category. Each category has its own namespace.

    Iteration yields the stored names in the order of registration.
    """

    def __init__(self, category: str) -> None:
        self.category = category
        self.by_name: dict[str, Registration] = {}
        self.by_class: dict[type, Registration] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_name)

    def __contains__(self, stored_name: object) -> bool:
        return stored_name in self.by_name

    def add_registration(self, registration: Registration) -> None:
        """Add a class. A redefinition of the same class, as when a notebook cell is rerun, replaces it."""
        name, cls = registration.stored_name, registration.cls
        previous = self.by_name.get(name, registration).cls
        if _get_qualified_name(previous) != _get_qualified_name(cls):
            raise ValueError(
                f"The {self.category} name {name!r} is already registered for {_get_qualified_name(previous)}. "
                f"Register {cls.__name__} under another name."
            )
        if (previous_name := self.by_class.get(cls, registration).stored_name) != name:
            raise ValueError(f"{cls.__name__} is already registered as {previous_name!r}. Register it once.")
        self.by_name[name] = self.by_class[cls] = registration

    def get_registration(self, stored_name: str) -> Registration:
        """Look up a stored name, or raise `UnknownNameError`."""
        if stored_name not in self.by_name:
            raise UnknownNameError(
                f"The {self.category} {str(stored_name)[:100]!r} is not registered. If it is from an extension, "
                "first import the module that defines it; for the command line, install its package with an "
                f"entry point in the group {ENTRY_POINT_GROUP!r}. Otherwise upgrade concept-bayes."
            )
        return self.by_name[stored_name]

    def get_stored_name(self, cls: type) -> str:
        """Look up the name of exactly this class; a registration is not inherited."""
        if cls not in self.by_class:
            raise TypeError(
                f"The {self.category} {cls.__name__} is not registered, so it has no name in a saved result. "
                'Decorate the class with @concept_bayes.register("name").'
            )
        return self.by_class[cls].stored_name


MODEL_CLASSES = Registry("class")
"""Concepts, expressions and their components, which are stored attribute by attribute."""

LIKELIHOODS = Registry("likelihood family")
"""Subclasses of `Likelihood`. A data set stores only the name."""

DOMAINS = Registry("domain")
"""Subclasses of `Domain`."""

OWN_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""The package's array functions that an expression may call, by their names in a saved result."""


def register_function[F: Callable[..., Any]](stored_name: str) -> Callable[[F], F]:
    """Return a decorator that adds a function to `OWN_FUNCTIONS`. ``stored_name`` must never change."""

    def add_function(function: F) -> F:
        OWN_FUNCTIONS[stored_name] = function
        return function

    return add_function


def register[T: type](
    stored_name: str,
    *,
    attributes: Mapping[str, str] | None = None,
    uses_constructor: bool = False,
    factory: Callable[..., Any] | None = None,
) -> Callable[[T], T]:
    """Return a class decorator that registers a concept, a likelihood or a domain.

    A registered class can be saved, loaded and named in a config. Its category is given by its base class.

    Parameters
    ----------
    stored_name : str
        The name of the class in saved results, which must never change. It is also the ``family`` of a
        likelihood, and the name of a concept in configs and descriptions unless the class sets ``kind``.
    attributes : dict, optional
        The Python name for each stored attribute name, where the two differ. Every other field of a dataclass
        is stored under its own name. Declare an attribute here when you rename it, so that old files open.
    uses_constructor : bool
        Whether loading passes the attributes to the class by keyword. By default they are assigned to a bare
        instance without validation, so that a later release opens whatever an earlier one saved.
    factory : callable, optional
        The function that builds a concept from a config section, whose keys are the function's parameters
        after the first. The default is `QuadraticConcept.build`.

    Examples
    --------
    >>> import concept_bayes as cb, numpyro.distributions as dist
    >>> @cb.register("unit_logistic")
    ... class UnitLogistic(cb.Likelihood):
    ...     def build_distribution(self, predictor):
    ...         return dist.Logistic(predictor, 1.0)
    >>> cb.observe(cb.Field("h", cb.Grid(x=2)), [0.5, 1.5], family="unit_logistic")
    data 'obs': unit_logistic(h), 2 values
    """
    if not isinstance(stored_name, str) or not stored_name.strip():
        raise TypeError(f'register() takes a stored name, as in @register("name"), but got {stored_name!r}.')

    def register_class(cls: T) -> T:
        stored_attributes = dict(attributes or {})
        if dataclasses.is_dataclass(cls) and not uses_constructor:
            stored_attributes = _complete_attributes(cls, stored_attributes)
        registry: Registry = getattr(cls, "registry", MODEL_CLASSES)
        registry.add_registration(
            Registration(stored_name, cls, stored_attributes, uses_constructor, factory)
        )
        return cls

    return register_class


@cache
def load_extensions() -> None:
    """Import the modules that installed packages declare as entry points, which registers their classes."""
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:
            raise ValueError(
                f"The extension {entry_point.name!r} ({entry_point.value}) cannot be imported: {error}. "
                "Repair or uninstall its package."
            ) from error


def _complete_attributes(cls: type, declared: Mapping[str, str]) -> dict[str, str]:
    """Add each undeclared dataclass field under its own name, in the order of the fields."""
    stored_names = {python_name: key for key, python_name in declared.items()}
    fields = dataclasses.fields(cls)
    return {stored_names.get(field.name, field.name): field.name for field in fields} | dict(declared)


def _get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
