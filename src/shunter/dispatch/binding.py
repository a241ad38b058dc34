"""From a handler's annotation to the function that makes its argument out of a message."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any, get_args

import msgspec

from shunter.dispatch.retry import Unfit
from shunter.errors import UnreadableBody
from shunter.jsonbody import decode_json, json_text
from shunter.message import Message

Binding = Callable[[Message], Any]


def binding_for(annotation: Any) -> Binding:
    """Raises TypeError for a type that JSON cannot be decoded into."""
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, Message):
        return lambda message: message
    if annotation is bytes:
        return attrgetter("body")
    if annotation is str:
        return _as_text
    name = getattr(annotation, "__name__", str(annotation))
    return _with_pydantic(annotation, name) if _uses_pydantic(annotation) else _with_msgspec(annotation, name)


def shape_of(annotation: Any) -> str:
    """A text that changes when the annotation comes to take other bodies."""
    try:
        if _uses_pydantic(annotation):
            from pydantic import TypeAdapter

            schema = TypeAdapter(annotation).json_schema()
        else:
            schema = msgspec.json.schema(annotation)
    except Exception:  # Some types decode well and have no schema.
        return str(getattr(annotation, "__name__", ""))
    return repr(_without_defaults(schema))


def _without_defaults(schema: object) -> object:
    """A default may be worked out at import, and so differ between two processes of one version."""
    if isinstance(schema, dict):
        return {key: _without_defaults(part) for key, part in schema.items() if key != "default"}
    return sorted(map(repr, map(_without_defaults, schema))) if isinstance(schema, list) else schema


def _as_text(message: Message) -> str:
    try:
        return message.body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Unfit("the body is not UTF-8", f"The body is not UTF-8: {error}.") from None


def _readable(read: Callable[[bytes], Any], body: bytes) -> Any:
    try:
        return read(body)
    except UnreadableBody as error:
        raise Unfit("the body is not JSON", str(error)) from None


def _with_msgspec(annotation: Any, name: str) -> Binding:
    decode = msgspec.json.Decoder(annotation).decode
    if isinstance(shape := msgspec.inspect.type_info(annotation), msgspec.inspect.CustomType):
        raise TypeError(f"{shape.cls.__name__} is no dataclass, msgspec struct or pydantic model")
    _encode_field_names(shape, set())

    def bind(message: Message) -> Any:
        body = message.body
        try:
            # msgspec does not check the UTF-8 of fields that it skips.
            return decode(body if body.isascii() else body.decode("utf-8-sig"))
        except msgspec.ValidationError as error:
            _readable(json_text, body)
            raise _misfit(name, error) from None
        except (ValueError, RecursionError, msgspec.DecodeError):
            value = _readable(decode_json, body)
        try:
            return msgspec.convert(value, annotation)
        except (ValueError, msgspec.ValidationError) as error:
            raise _misfit(name, error) from None

    return bind


def _encode_field_names(shape: object, seen: set[int]) -> None:
    """msgspec 0.23 silently skips a dataclass's field such as `größe` until its name has been encoded once."""
    if isinstance(shape, msgspec.inspect.Field):
        msgspec.json.encode(shape.encode_name)
    if isinstance(shape, msgspec.Struct) and id(shape) not in seen:
        seen.add(id(shape))
        shape = msgspec.structs.astuple(shape)
    for part in shape if isinstance(shape, tuple) else ():
        _encode_field_names(part, seen)


def _misfit(name: str, error: Exception) -> Unfit:
    fields = re.findall(r"(?:missing required field| - at) `([^`]*)`", str(error))
    place = re.sub(r"\[\d+\]", "[]", ".".join(reversed(fields))).lstrip("$.")
    return Unfit(
        f"does not fit {name}" + (place and f" at {place}"), f"The body does not fit {name}: {error}"
    )


def _uses_pydantic(annotation: Any) -> bool:
    return "pydantic" in sys.modules and (
        hasattr(annotation, "__pydantic_validator__") or any(map(_uses_pydantic, get_args(annotation)))
    )


def _with_pydantic(annotation: Any, name: str) -> Binding:
    from pydantic import TypeAdapter, ValidationError

    validate = TypeAdapter(annotation).validate_json

    def bind(message: Message) -> Any:
        try:
            return validate(_readable(json_text, message.body))
        except ValidationError as error:
            faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()]
            place = re.sub(r"\.\d+", "[]", faults[0][0])
            listed = "; ".join(f"{field or 'body'}: {problem}" for field, problem in faults)
            raise Unfit(
                f"does not fit {name}" + (place and f" at {place}"), f"The body does not fit {name}: {listed}"
            ) from None

    return bind
