"""Compare a saved model with one that the user has rebuilt, and take the user's code from the latter."""

from collections.abc import Mapping
from typing import NoReturn, TypeIs, cast

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator

from concept_bayes.model.concept import Concept, DataConcept, Or
from concept_bayes.model.concepts.fuzzy import Distance, FuzzyOr
from concept_bayes.model.expression import Param
from concept_bayes.model.field import Field
from concept_bayes.model.function import Function
from concept_bayes.registry import Added, Uncompared
from concept_bayes.storage.encode import build_prior_placeholder, normalize_value, split_value
from concept_bayes.storage.missing import MissingFunction, MissingOperator, MissingPrior
from concept_bayes.storage.objects import find_registration, get_children, get_defaults, replace_children
from concept_bayes.storage.probes import CodeSite, has_placeholder, is_code_site
from concept_bayes.storage.version_1 import remove_cell_volume

type _Numeric = int | float | np.ndarray | sparse.csr_array
type _Path = tuple[tuple[object, object], ...]
"""From the root to a value: each parent, with the key of its child."""

_UNRESOLVED = object()
_CATEGORIES = {Field: "fields", Param: "parameters", DataConcept: "data", Or: "ORs", FuzzyOr: "ORs"}
_RELATIVE_TOLERANCE = 1e-12
_FLOAT32_TOLERANCE = 2**-22  # twice the machine epsilon
_GRAM_TOLERANCE = 1e-10

# Factors that LAPACK determines only up to a rotation, and the axis that the rotation mixes.
_FACTOR_AXES = {("Examples", "loadings"): 1, ("GivenRoot", "root"): 0}


class ModelMismatchError(ValueError):
    """The argument ``model`` of `load` differs from the saved model."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"This is not the model that was saved: {difference}. "
            "Pass the model that was sampled, or omit model=."
        )


class ModelMerger:
    """Merges two models that must be equal to rounding, apart from the saved one's placeholders.

    A part of the rebuilt model is used only if it equals the saved part exactly, so the result is the saved model,
    and shares as many objects as possible with the user's expressions.

    Parameters
    ----------
    model_version : int
        The format version in which the model was first saved.

    Attributes
    ----------
    replacements : dict
        The merged value of each saved one, by `id`.
    sites : list of (CodeSite, CodeSite)
        Each saved site with a placeholder, and its merged value. Their code is not compared here.
    """

    def __init__(self, model_version: int) -> None:
        self.replacements: dict[int, object] = {}
        self.sites: list[tuple[CodeSite, CodeSite]] = []
        self._is_version_1 = model_version == 1
        self._results: dict[tuple[int, int], object] = {}
        self._concept_pairs: dict[tuple[str, int], int] = {}

    def merge_values(self, saved: object, rebuilt: object, path: _Path = ()) -> object:
        """Return ``rebuilt`` if it equals ``saved`` exactly, and else ``saved`` with the user's code in it.

        Only this method recurses through the model, so that a deep expression stays within the recursion limit.
        """
        if (result := _merge_special_attribute(saved, rebuilt, path)) is not _UNRESOLVED:
            return result
        if (ids := (id(saved), id(rebuilt))) in self._results:
            return self._results[ids]
        if isinstance(saved, Concept):
            self._check_sharing(saved, rebuilt, path)
        if self._is_version_1 and isinstance(saved, Distance) and isinstance(rebuilt, Distance):
            rebuilt = remove_cell_volume(saved, rebuilt)
        if (result := self._merge_leaf(saved, rebuilt, path)) is _UNRESOLVED:
            pairs = _pair_children(saved, rebuilt, path)
            children = {key: self.merge_values(*pair, (*path, (saved, key))) for key, pair in pairs.items()}
            is_exact = all(child is pairs[key][1] for key, child in children.items())
            result = rebuilt if is_exact else replace_children(saved, children)
        self._results[ids] = result
        if get_children(saved) or isinstance(saved, MissingFunction | MissingOperator):
            self.replacements.setdefault(id(saved), result)
        if (
            is_code_site(saved)
            and has_placeholder(saved)
            and not has_placeholder(site := cast(CodeSite, result))
        ):
            self.sites.append((saved, site))
        return result

    def _check_sharing(self, saved: Concept, rebuilt: object, path: _Path) -> None:
        """A concept that is used twice has one set of default parameters, and an OR has one label."""
        for key, other in ((("saved", id(saved)), id(rebuilt)), (("rebuilt", id(rebuilt)), id(saved))):
            if self._concept_pairs.setdefault(key, other) != other:
                _raise_mismatch(path, "only one of the models reuses a concept object")

    def _merge_leaf(self, saved: object, rebuilt: object, path: _Path) -> object:
        """Merge a placeholder, or a value that is taken whole from one model; `_UNRESOLVED` for any other."""
        match saved, rebuilt:
            case (Function(), Function()) if has_placeholder(saved):
                return saved if has_placeholder(rebuilt) else rebuilt
            case (MissingFunction(), _) if callable(rebuilt):
                return rebuilt
            case (MissingOperator(), LinearOperator()) if saved.shape == rebuilt.shape:
                return rebuilt
            case (MissingPrior(), dist.Distribution()) if saved.shape() == rebuilt.shape():
                if saved.support is not dist.constraints.real:  # which also marks an unknown support
                    self._compare_values(saved.support, build_prior_placeholder(rebuilt).support, path)
                return rebuilt
        if (
            get_children(saved) is None
            or get_children(rebuilt) is None
            or isinstance(saved, dist.Distribution)
        ):
            return rebuilt if self._compare_values(saved, rebuilt, path) else saved
        return _UNRESOLVED

    def _compare_values(self, saved: object, rebuilt: object, path: _Path, is_metadata: bool = False) -> bool:
        """Whether two values are stored identically. Raise if they differ by more than rounding.

        ``is_metadata`` marks the state of a domain or a column, to which later releases add optional keys.
        """
        saved, rebuilt = normalize_value(saved), normalize_value(rebuilt)
        if _is_numeric(saved) and _is_numeric(rebuilt):
            is_rounded = self._is_version_1 and any(isinstance(parent, Param) for parent, _ in path)
            return _compare_numbers(saved, rebuilt, is_rounded, path)
        if any(value is None or isinstance(value, str) or _is_numeric(value) for value in (saved, rebuilt)):
            if not (isinstance(saved, str | None) and isinstance(rebuilt, str | None) and saved == rebuilt):
                _raise_value_mismatch(path, saved, rebuilt)
            return True
        if _is_text_list(saved) and _is_text_list(rebuilt) and saved == rebuilt:
            return True
        if isinstance(saved, Mapping) and isinstance(rebuilt, Mapping):
            keys = [key for key in {**saved, **rebuilt} if key != "validate_args"]
            added_keys = [key for key in keys if is_metadata and saved.get(key) is None]
            results = [
                self._compare_values(saved.get(key), rebuilt.get(key), path, is_metadata)
                for key in keys
                if key not in added_keys
            ]
            return all(results) and all(rebuilt.get(key) is None for key in added_keys)
        if isinstance(saved, pd.DataFrame) and isinstance(rebuilt, pd.DataFrame):
            # The index is no coordinate.
            saved, rebuilt = (frame.reset_index(drop=True) for frame in (saved, rebuilt))
        (kind, saved_arguments), (rebuilt_kind, rebuilt_arguments) = split_value(saved), split_value(rebuilt)
        if kind != rebuilt_kind or len(saved_arguments) != len(rebuilt_arguments):
            _raise_value_mismatch(path, saved, rebuilt)
        is_metadata = is_metadata or kind in ("domain", "column")
        pairs = zip(saved_arguments, rebuilt_arguments, strict=True)
        results = [self._compare_values(first, second, path, is_metadata) for first, second in pairs]
        return all(results)


def _merge_special_attribute(saved: object, rebuilt: object, path: _Path) -> object:
    """Merge an attribute that is not compared by value; `_UNRESOLVED` for any other."""
    parent, key = path[-1] if path else (None, None)
    if (registration := find_registration(parent)) is None:
        return _UNRESOLVED
    attribute = registration.attributes[str(key)]
    if isinstance(attribute, Uncompared):
        return rebuilt
    if isinstance(attribute, Added) and _is_default(saved, get_defaults(registration.cls)[attribute]):
        return rebuilt if _is_default(rebuilt, saved) else saved
    if (axis := _FACTOR_AXES.get((registration.stored_name, str(key)))) is not None:
        return rebuilt if _compare_factors(saved, rebuilt, axis, path) else saved
    return _UNRESOLVED


def _pair_children(saved: object, rebuilt: object, path: _Path) -> dict[object, tuple[object, object]]:
    saved_children, rebuilt_children = get_children(saved) or {}, get_children(rebuilt) or {}
    if _find_stored_name(saved) != _find_stored_name(rebuilt):
        _raise_mismatch(path, f"{type(saved).__name__} was saved, but model= has {type(rebuilt).__name__}")
    if saved_children.keys() != rebuilt_children.keys():
        _raise_mismatch(path, "the number or the names of the items differ")
    return {key: (child, rebuilt_children[key]) for key, child in saved_children.items()}


def _find_stored_name(value: object) -> str | None:
    registration = find_registration(value)
    return None if registration is None else registration.stored_name


def _is_default(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) and bool(value == default))


def _is_text_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_numeric(value: object) -> TypeIs[_Numeric]:
    is_array = isinstance(value, np.ndarray | sparse.csr_array) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, int | float)


def _compare_numbers(saved: _Numeric, rebuilt: _Numeric, is_rounded: bool, path: _Path) -> bool:
    """Whether scalars, arrays or sparse matrices are equal. ``is_rounded`` allows for a float32 ``saved``."""
    if np.shape(saved) != np.shape(rebuilt) or sparse.issparse(saved) != sparse.issparse(rebuilt):
        _raise_value_mismatch(path, saved, rebuilt)
    if isinstance(saved, sparse.csr_array) and isinstance(rebuilt, sparse.csr_array):
        differences = sparse.coo_array(saved - rebuilt)
        if not differences.data.any():
            return True
        first, second = saved[differences.coords], rebuilt[differences.coords]
        max_magnitude = np.abs(saved.data).max(initial=0)
    else:
        first, second = np.ravel(np.asarray(saved)), np.ravel(np.asarray(rebuilt))
        if np.array_equal(first, second, equal_nan=first.dtype.kind == "f" and second.dtype.kind == "f"):
            return True
        max_magnitude = np.abs(first[np.isfinite(first)].astype(float)).max(initial=0)
    with np.errstate(over="ignore"):
        is_rounded = is_rounded and np.array_equal(first, first.astype(np.float32))
    if first.dtype.kind != "f":
        is_close = first == second
    else:
        rtol = _FLOAT32_TOLERANCE if is_rounded else _RELATIVE_TOLERANCE
        atol = _RELATIVE_TOLERANCE * max_magnitude / 10
        is_close = np.isclose(second, first, rtol, atol, equal_nan=True)
    if not is_close.all():
        index = np.argmin(is_close)
        _raise_mismatch(path, f"{first[index]} was saved, but model= has {second[index]}")
    return False


def _compare_factors(saved: object, rebuilt: object, axis: int, path: _Path) -> bool:
    """Whether two factors are equal. Raise unless their Gram matrices agree on a random vector."""
    first, second = (
        sparse.csr_array(factor).T if axis else sparse.csr_array(factor) for factor in (saved, rebuilt)
    )
    if first.shape == second.shape and not (first != second).nnz:
        return True
    vector = np.random.default_rng(0).standard_normal(first.shape[1])
    expected = first.T @ (first @ vector)
    tolerance = _GRAM_TOLERANCE * np.abs(expected).max()
    if first.shape[1] != second.shape[1] or np.abs(second.T @ (second @ vector) - expected).max() > tolerance:
        _raise_mismatch(path, "the matrices differ")
    return False


def _describe_value(value: object) -> str:
    if value is None or isinstance(value, str | int | float):
        return repr(value)
    if isinstance(value, np.ndarray | sparse.csr_array):
        return f"an array of shape {value.shape}"
    if isinstance(value, tuple | list):
        return f"a sequence of length {len(value)}"
    return str(getattr(value, "__name__", type(value).__name__))


def _raise_value_mismatch(path: _Path, saved: object, rebuilt: object) -> NoReturn:
    _raise_mismatch(path, f"{_describe_value(saved)} was saved, but model= has {_describe_value(rebuilt)}")


def _raise_mismatch(path: _Path, detail: str) -> NoReturn:
    """Name the innermost concept, field or parameter on ``path``, and the attributes below it."""
    category, location = "concepts", "model"
    for parent, key in path:
        if isinstance(parent, Field | Param | Concept):
            category = next(
                (name for cls, name in _CATEGORIES.items() if isinstance(parent, cls)), "concepts"
            )
        if isinstance(parent, Field | Param | DataConcept):
            location = repr(parent.name)
        if registration := find_registration(parent):
            location += f".{registration.attributes[str(key)]}"
        else:
            location += f"[{key!r}]"
    raise ModelMismatchError(f"its {category} differ at {location} ({detail})")
