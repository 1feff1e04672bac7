"""A fit as JSON.

The four tables here are the format. Each lists an object's stored keys in the order in which they
are written, with the attribute that holds each. If an attribute is renamed, only its right-hand
side changes. A change on the left needs a new version, and a reader for the old one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stochapprox._files import from_checked_json, to_checked_json
from stochapprox._tables.labels import Label
from stochapprox.em._mixed_effects.covariates import Term
from stochapprox.em._mixed_effects.estimation import Estimate
from stochapprox.em._mixed_effects.structure import Structure

_FORMAT = "stochapprox mixed-effects fit"
_VERSION = 3
# Without these keys, the attributes take their defaults.
_ADDED_IN_VERSION = {
    1: (),
    2: ("model", "checksum", "blocks", "held", "reference", "power"),
    3: (
        "output",
        "outputs",
        "counts",
        "categories",
        "words",
        "probe",
        "occasions",
        "occasion_effects",
    ),
}

# The vector follows the order of the keys of "links", which a JSON tool may sort. Like the file's
# checksum, this list of them may be absent.
_ORDER_KEY = "parameters"

_RECORD_SCHEMA = {  # after "format" and "version"
    "structure": "structure",  # by _STRUCTURE_SCHEMA
    "estimate": "estimate",  # by _ESTIMATE_SCHEMA
    "outcome": "outcome",
    "y": "y",
    "group": "group",
    "trials": "trials",
    "labels": "labels",
    "observations": "observations",
    "dropped": "dropped",
    "model": "model",
    "checksum": "checksum",
    "output": "output",
    "outputs": "outputs",
    "counts": "counts",
    "categories": "levels",
    "words": "words",
    "probe": "probe",
}
_STRUCTURE_SCHEMA = {
    "links": "links",
    "random": "random",
    "full": "full",
    "terms": "terms",  # a list, by _TERM_SCHEMA
    "error_names": "error_names",
    "blocks": "blocks",
    "held": "held",
    "occasions": "occasions",
}
_TERM_SCHEMA = {
    "parameter": "parameter",
    "column": "column",
    "levels": "levels",
    "level": "level",
    "centre": "centre",
    "scale": "scale",
    "reference": "reference",
    "power": "power",
}
_ESTIMATE_SCHEMA = {
    "vector": "vector",
    "standard_errors": "standard_errors",
    "random_effects": "random_effects",
    "history": "history",
    "log_likelihood": "log_likelihood",
    "log_likelihood_error": "log_likelihood_error",
    "converged": "converged",
    "unidentified": "unidentified",
    "notes": "notes",
    "occasion_effects": "occasion_effects",
}
_ARRAY_KEYS = ("vector", "standard_errors", "random_effects", "history")  # stored as nested lists


@dataclass(frozen=True)
class Record:
    """All of a fit but the user's functions."""

    structure: Structure
    estimate: Estimate
    outcome: str | list[str]  # its name, or that of each of several outputs
    y: str
    group: str
    trials: str | None
    labels: list[Label]
    observations: int
    dropped: int
    model: str | None = None  # the description of one that is not a function
    checksum: int | None = None  # of the data. A fit that was first saved in version 1 has none
    output: str | None = None  # the column that names each row's
    outputs: Sequence[Label] = ()
    counts: Sequence[int] = ()  # of each output's observations
    levels: Sequence[Any] = ()  # of each output's response, if that is ordinal
    words: Sequence[Label] = ()  # for which the levels 0, 1 and so on stand
    probe: dict[str, Any] | None = None  # see `probe`. Versions 1 and 2 have none


def to_json(record: Record) -> bytes:
    structure = _to_stored(record.structure, _STRUCTURE_SCHEMA)
    structure["terms"] = [_to_stored(term, _TERM_SCHEMA) for term in record.structure.terms]
    stored = {"format": _FORMAT, "version": _VERSION} | _to_stored(record, _RECORD_SCHEMA)
    stored["structure"] = structure
    stored["estimate"] = _to_stored(record.estimate, _ESTIMATE_SCHEMA)
    return to_checked_json(stored | {_ORDER_KEY: list(record.structure.links)})


def from_json(text: bytes, source: object) -> Record:
    try:
        stored = from_checked_json(text)
        if stored.pop("format") != _FORMAT:
            raise KeyError("format")
        version = stored.pop("version")
        if version in _ADDED_IN_VERSION:
            return _read_record(stored, version)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"the key {error} is missing or out of place" if type(error) is KeyError else error
        raise ValueError(f"{source} is damaged, or is not a saved fit: {cause}") from None
    raise ValueError(f"{source} has format version {version}: upgrade stochapprox to read it")


def _read_record(stored: dict[str, Any], version: int) -> Record:
    to_attributes = partial(_to_attributes, version=version)
    structure = stored["structure"]
    links, random = structure["links"], structure["random"]
    structure["links"] = {name: links[name] for name in stored.pop(_ORDER_KEY, links)}
    if [name for name in structure["links"] if name in random] != random:
        raise ValueError("the keys of 'links' have been put in another order")
    structure["terms"] = [Term(**to_attributes(term, _TERM_SCHEMA)) for term in structure["terms"]]
    estimate = stored["estimate"]
    for key in _ARRAY_KEYS:
        estimate[key] = np.array(estimate[key], float)
    estimate["random_effects"] = estimate["random_effects"].reshape(-1, len(stored["labels"]))
    stored["structure"] = Structure(**to_attributes(structure, _STRUCTURE_SCHEMA))
    stored["estimate"] = Estimate(**to_attributes(estimate, _ESTIMATE_SCHEMA))
    return Record(**to_attributes(stored, _RECORD_SCHEMA))


def _as_of(schema: dict[str, str], version: int) -> dict[str, str]:
    absent = {key for later, keys in _ADDED_IN_VERSION.items() if later > version for key in keys}
    return {key: attribute for key, attribute in schema.items() if key not in absent}


def _to_stored(value: object, schema: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(value, attribute) for key, attribute in schema.items()}


def _to_attributes(stored: dict[str, Any], schema: dict[str, str], version: int) -> dict[str, Any]:
    """A key that only one of the two has is a KeyError, even where the attribute has a default."""
    if unmatched := stored.keys() ^ _as_of(schema, version).keys():
        raise KeyError(*sorted(unmatched))
    return {schema[key]: value for key, value in stored.items()}
