"""A run's state as plain, versioned data, so that a pickle names no private class or module.

Each private object becomes a record of its kind and its fields, and others refer to it by its
number. What the user gave, such as the oracle and the rule, is left for pickle to store.
"""

import sys
from typing import Any

VERSION = 3  # releases 0.1 and 0.2 pickled the private objects themselves
_REFERENCE = "stochapprox record"


def flatten(fields: dict[str, Any]) -> dict[str, Any]:
    records: list[dict[str, Any]] = []
    numbers: dict[int, int] = {}

    def plain(value: Any) -> Any:
        if not _is_private(type(value)):
            return _each_item(plain, value)
        if id(value) not in numbers:
            record = {"kind": type(value).__name__, "fields": plain(vars(value))}
            numbers[id(value)] = len(records)
            records.append(record)
        return {_REFERENCE: numbers[id(value)]}

    return {"version": VERSION, "fields": plain(fields), "records": records}


def rebuild(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields that were flattened. Each record refers only to earlier ones."""
    if stored["version"] > VERSION:
        raise ValueError(
            f"this pickle has format version {stored['version']}, and this release reads "
            f"{VERSION}: upgrade stochapprox"
        )
    # The user's own objects have been opened by now, and with them the modules of their states.
    modules = [
        module for name, module in list(sys.modules.items()) if name.startswith("stochapprox.")
    ]
    kinds = {
        name: kind
        for module in modules
        for name, kind in vars(module).items()
        if isinstance(kind, type) and kind.__module__ == module.__name__
    }
    objects: list[Any] = []

    def whole(value: Any) -> Any:
        if type(value) is dict and _REFERENCE in value:
            return objects[value[_REFERENCE]]
        return _each_item(whole, value)

    for record in stored["records"]:
        objects.append(object.__new__(kinds[record["kind"]]))
        vars(objects[-1]).update(whole(record["fields"]))
    fields: dict[str, Any] = whole(stored["fields"])
    return fields


def _each_item(convert: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: convert(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(convert, value))
    return value


def _is_private(kind: type) -> bool:
    package, *path = kind.__module__.split(".")
    if package != "stochapprox":
        return False
    home = package if path[0].startswith("_") else f"{package}.{path[0]}"
    return kind.__name__ not in sys.modules[home].__all__
