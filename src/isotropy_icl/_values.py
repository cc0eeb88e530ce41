"""Reading a value as its declared type: the one parser of ``--set`` and of notebook parameters."""

import ast
import json
import os
import re
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from isotropy_icl.errors import InputError, unknown_name

Model = TypeVar("Model", bound=BaseModel)

# Room for any seed. Far beyond it, a whole number no longer converts to a float.
_LARGEST = 2**128
_QUOTED = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\])*\1""", re.DOTALL)


class _Typed(str):
    """Text from the command line, where quotation marks are syntax and not content."""


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not (equals and name.strip()):
            raise InputError(f"--set takes NAME=VALUE, such as seed=1, not {assignment!r}.")
        values[name.strip().replace("-", "_")] = _Typed(text.strip())
    return values


def read_value(name: str, value: Any, annotation: Any) -> Any:
    """A notebook's parameter. Any may be ``None``, since papermill cannot read ``int | None``."""
    if value is None or (isinstance(value, str) and value in ("None", "null")):
        return None
    try:
        return _convert(value, annotation)
    except ValueError:
        expected = annotation.__name__ if isinstance(annotation, type) else annotation
        raise InputError(
            f"The parameter {name} must be of type {expected}, not {reprlib.repr(value)}."
        ) from None


def apply_overrides(settings: Model, overrides: Mapping[str, Any]) -> Model:
    """An experiment's settings, with some changed by name."""
    fields, values = type(settings).model_fields, dict(settings)

    def refusal(name: str, reason: str) -> InputError:
        shown = reprlib.repr(_plain(overrides.get(name, values[name])))
        return InputError(f"Setting {name!r} cannot be {shown}: {reason}.")

    for name, value in overrides.items():
        if name not in fields:
            raise unknown_name("setting", name, fields)
        try:
            values[name] = _convert(value, fields[name].annotation)
        except ValueError as error:
            raise refusal(name, str(error)) from None
    try:
        return type(settings).model_validate(values)
    except ValidationError as error:
        if place := error.errors()[0]["loc"]:
            raise refusal(str(place[0]), _reason(error)) from None
        raise InputError(f"With the settings {', '.join(overrides)}: {_reason(error)}.") from None


def _convert(value: Any, annotation: Any) -> Any:
    """The likeliest reading that has the type, or a ``ValueError`` that says why none has."""
    adapter = TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))
    wants_list = any(kind in str(annotation) for kind in ("tuple", "list"))
    takes_flags = annotation is Any or any(kind in str(annotation) for kind in ("bool", "dict"))
    complaints = []
    for reading in _readings(value):
        try:
            if "set" not in str(annotation) and any(type(x) is set for x in _leaves(reading)):
                raise ValueError("a list goes in square brackets")  # a set would lose repeats
            # Pydantic would take true for the number 1.
            if not takes_flags and any(type(leaf) is bool for leaf in _leaves(reading)):
                raise ValueError("it is not a true-or-false setting")
            converted = adapter.validate_python(reading)
            if any(type(leaf) is int and abs(leaf) > _LARGEST for leaf in _leaves(converted)):
                raise ValueError("it is too large")
            return converted
        except ValueError as error:
            reason = _reason(error) if isinstance(error, ValidationError) else str(error)
            complaints.append((isinstance(reading, list | tuple) != wants_list, reason))
    raise ValueError(min(complaints, key=lambda complaint: complaint[0])[1])


def _readings(value: Any) -> list[Any]:
    """What a value may mean, likeliest first. A list may lack its brackets, or be one item."""
    if isinstance(value, os.PathLike):
        return [os.fspath(value), [os.fspath(value)]]
    if not isinstance(value, str):
        value = _plain(value)
        return [value, [value], [[value]], *([str(value)] if type(value) in (int, float) else [])]
    text = str(value)
    inner = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
    words = [word.strip() for word in inner.split(",") if word.strip()]
    items = [_literal(word) for word in words]
    literal = _literal(text)
    whole = [literal, text] if isinstance(value, _Typed) or literal is None else [text, literal]
    return [*whole, _literal(f"[{text}]"), items, words, [items]]


def _literal(text: str) -> Any:
    """As JSON or as Python, and failing both, as itself."""
    for parse in (json.loads, ast.literal_eval):
        with (
            suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            value = parse(text)
            # Python would join "a" "b", whose quotation marks are part of the text.
            return text if isinstance(value, str) and not _QUOTED.fullmatch(text) else value
    return text


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _reason(error: ValidationError) -> str:
    reason = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
    return reason.replace("Input should", "it should").replace("valid tuple", "list")
