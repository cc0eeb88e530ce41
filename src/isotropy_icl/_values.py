"""Reading a value as its declared type: the one parser of ``--set`` and of notebook parameters."""

import ast
import json
import os
import re
import reprlib
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from isotropy_icl.errors import InputError, unknown_name


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Quotation marks round a whole value are syntax, and any others are text."""
    values = {}
    for assignment in assignments:
        name, equals, text = map(str.strip, assignment.partition("="))
        if not (name and equals):
            raise InputError(f"--set takes NAME=VALUE, such as seed=1, not {assignment!r}.")
        is_quoted = re.fullmatch(r"""(?s)(["'])(?:\\.|(?!\1)[^\\])*\1""", text)
        values[name.replace("-", "_")] = _literal(text) if is_quoted else text
    return values


def read_value(name: str, value: Any, annotation: Any, what: str = "parameter") -> Any:
    """The likeliest reading that has the type. A list may lack its brackets, or be one item."""
    readings = [value, [value], [[value]], *[str(value)] * (type(value) in (int, float))]
    if isinstance(value, str) and value not in ("None", "null"):
        inner = value[1:-1] if value[:1] + value[-1:] in ("[]", "()") else value
        words = [word.strip() for word in inner.split(",") if word.strip()]
        items = [_literal(word) for word in words]
        readings = [*[value] * (annotation is not Any), _literal(value), items, words, [items]]
    elif value is None or isinstance(value, str):
        return None  # for any type, since papermill cannot read `int | None`
    adapter, errors = TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False)), []
    for reading in readings:
        try:
            return adapter.validate_python(_plain(reading, str(annotation)))
        except ValidationError as error:
            errors += error.errors()
    closest = max(errors, key=lambda error: len(error["loc"]))
    raise _refusal(f"The {what} {name} cannot be {reprlib.repr(value)}", closest)


def apply_overrides(settings: BaseModel, overrides: Mapping[str, Any]) -> Any:
    """An experiment's settings, with some changed by name."""
    fields, values = type(settings).model_fields, dict(settings)
    for name, value in overrides.items():
        if name not in fields:
            raise unknown_name("setting", name, fields)
        values[name] = read_value(repr(name), value, fields[name].annotation, "setting")
    try:
        return type(settings).model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
    if name := "".join(map(str, first["loc"][:1])):
        raise _refusal(f"The setting {name!r} cannot be {reprlib.repr(values[name])}", first)
    raise _refusal(f"With the settings {', '.join(overrides)}", first)


def _literal(text: str) -> Any:
    """As JSON or as Python, and failing both, as itself."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError), warnings.catch_warnings(action="ignore"):
            return parse(text)
    return text


def _plain(value: Any, wanted: str) -> Any:
    """A flag or a set becomes text where it is no number: pydantic would read true as 1."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range):
        return [_plain(item, wanted) for item in value]
    is_stray = type(value) in (bool, set) and type(value).__name__ not in wanted
    as_text = isinstance(value, os.PathLike) or (is_stray and re.search("int|float", wanted))
    return str(value) if as_text else value


def _refusal(subject: str, error: Any) -> InputError:
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return InputError(f"{subject}: {reason.replace('valid tuple', 'list').rstrip('.')}.")
