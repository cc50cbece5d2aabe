"""The state of a domain as plain data, which is saved in results and compared for equality."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.domains.dates import Column, from_utc, get_timezone, has_timezone, to_utc

type DomainState = Mapping[str, Any]
"""Numbers, strings, arrays and domains, in nested lists and dicts. The keys are stored names."""

_DTYPE_BY_COLUMN_TYPE = {"date": "int64", "int": "int64", "float": "float64", "text": "object"}


def encode_column(values: object) -> dict[str, object]:
    """Convert coordinates to plain data: strings to a list, and dates to microseconds and a time zone."""
    array = to_utc(values)
    if array.dtype.kind == "M":
        zone = {"timezone": get_timezone(values)} if has_timezone(values) else {}
        return {"type": "date", "data": array.astype("datetime64[us]").astype(np.int64), **zone}
    if array.dtype.kind in "iuf":
        return {"type": "float" if array.dtype.kind == "f" else "int", "data": array}
    return {"type": "text", "data": [str(label) for label in array]}


def decode_column(state: DomainState) -> Column:
    """Invert `encode_column`."""
    array: np.ndarray = np.array(state["data"], dtype=_DTYPE_BY_COLUMN_TYPE[state["type"]])
    return (
        from_utc(array.astype("datetime64[us]"), state.get("timezone")) if state["type"] == "date" else array
    )


def compute_digest(state: object) -> bytes:
    """Hash a state by value. 1 equals 1.0 in a column, and equal instants are equal in every time zone."""
    if isinstance(state, Mapping):
        content = b"".join(map(compute_digest, _normalize_column(state).items()))
    elif isinstance(state, np.ndarray) and state.dtype.kind in "biuf":
        numbers = state + 0.0 if state.dtype.kind == "f" else state.astype(np.int64)  # -0.0 + 0.0 is 0.0
        content = repr(state.shape).encode() + numbers.tobytes()
    elif isinstance(state, list | tuple):
        is_text = all(type(item) is str for item in state)
        content = repr(list(state)).encode() if is_text else b"".join(map(compute_digest, state))
    elif (parts := _split_container(state)) is not None:
        content = compute_digest(parts)
    else:
        content = repr(state.item() if isinstance(state, np.generic) else state).encode()
    return hashlib.sha256(content).digest()


def _normalize_column(state: DomainState) -> DomainState:
    """Remove from an encoded column what does not affect equality. Return any other mapping unchanged."""
    if "data" not in state or not isinstance(column_type := state.get("type"), str):
        return state
    if column_type == "int" and np.abs(state["data"]).max() < 2**53:
        return {"type": "float", "data": np.asarray(state["data"], dtype=float)}
    return {key: value for key, value in state.items() if key != "timezone"}


def _split_container(value: object) -> list[object] | None:
    """Return the content of a container whose ``repr`` omits some of it, or None for any other value."""
    if isinstance(value, np.ndarray):
        return [value.shape, value.ravel().tolist()]
    if isinstance(value, pd.DataFrame):
        return [(name, encode_column(column)) for name, column in value.items()]
    if isinstance(value, pd.Series | pd.Index):
        return [value.name, encode_column(value)]
    if sparse.issparse(value):
        matrix = sparse.coo_array(value, copy=True)
        matrix.sum_duplicates()
        return [matrix.shape, *matrix.coords, matrix.data]
    if hasattr(value, "get_state"):  # a factor of a composite domain
        return [type(value).__qualname__, value.get_state()]
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        return [np.asarray(value)]
    return None
