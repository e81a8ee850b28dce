"""marshmallow schemas for every event, derived from the TypedDicts in `events`."""

import contextlib
import importlib
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache, cached_property, lru_cache, partial
from typing import Annotated, Any, Literal, NotRequired, Union, get_args, get_origin

from marshmallow import EXCLUDE, Schema, ValidationError, fields, validate

from controlplane_schemas.events.fields import Between, Length, Matches
from controlplane_schemas.limits import MAX_INTEGER
from controlplane_schemas.routes import ROUTES
from controlplane_schemas.wire import Event, InvalidEvent

_SUBJECTS = (
    "jobs",
    "output",
    "system",
    "journal",
    "nodes",
    "bootstrap",
    "calls",
    "keeper",
    "devices",
    "topologies",
    "workloads",
)
_SCALARS = (str, int, types.NoneType)
_FAULTS_SHOWN = 3
_SHORT_TEXT = 128
_VALUES_REMEMBERED = 64
_ANY_NUMBER = Between(-sys.float_info.max, sys.float_info.max)


class _Bytes(fields.Field[bytes]):
    def _deserialize(self, value: Any, attr: str | None, data: Mapping[str, Any] | None, **kwargs: Any) -> bytes:
        if not isinstance(value, bytes):
            raise ValidationError("Not raw bytes.")
        return value


class _Number(fields.Field[Any]):
    """Ids and times seldom repeat, so their verdicts are not worth remembering. A plain one within bounds is good."""

    def __init__(self, kind: type[float], bounds: Between = _ANY_NUMBER, **options: Any) -> None:
        super().__init__(**options)
        self._kind, (self._low, self._high) = kind, bounds
        strictly = partial(fields.Integer, strict=True) if kind is int else fields.Float
        self._judge = strictly(**options, validate=_validator(bounds))

    def deserialize(self, value: Any, *arguments: Any, **options: Any) -> Any:
        if type(value) is self._kind and self._low <= value <= self._high:
            return value
        return self._judge.deserialize(value, *arguments, **options)


class _Scalars(fields.Field[Any]):
    """A list or dict of plain values, checked in one pass: marshmallow's own take 2 µs for each item."""

    def __init__(self, container: type, kinds: tuple[type, ...], **options: Any) -> None:
        super().__init__(**options)
        self._container = container
        self._kinds = set(kinds)

    def _validate(self, value: Any) -> None:
        for validator in self.validators:  # marshmallow would first join them anew.
            validator(value)

    def _deserialize(self, value: Any, attr: str | None, data: Mapping[str, Any] | None, **kwargs: Any) -> Any:
        if type(value) is self._container:
            items: Any = value.values() if isinstance(value, dict) else value
            if self._kinds.issuperset(map(type, items)):
                if int in self._kinds and any(type(item) is int and abs(item) > MAX_INTEGER for item in items):
                    raise ValidationError(f"Holds a number beyond {MAX_INTEGER}.")
                return value
        kinds = " or ".join(sorted(kind.__name__ for kind in self._kinds))
        raise ValidationError(f"Not a {self._container.__name__} of {kinds}.")


class _Record(Schema):
    """Asks only the fields that are given, and remembers their verdicts on short texts and null."""

    @cached_property
    def _required(self) -> set[str]:
        return {name for name, field in self.fields.items() if field.required}

    @cached_property
    def _loaders(self) -> dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]]:
        remembering = lru_cache(_VALUES_REMEMBERED)
        return {name: (field.deserialize, remembering(field.deserialize)) for name, field in self.fields.items()}

    def load(self, data: Any, *, many: bool | None = None, **options: Any) -> Any:
        if many or type(data) is not dict or not data.keys() >= self._required:
            return super().load(data, many=many, **options)
        loaders, loaded, faults = self._loaders, {}, {}
        for name, value in data.items():
            if name in loaders:
                is_short = value is None or (type(value) is str and len(value) <= _SHORT_TEXT)
                try:
                    loaded[name] = loaders[name][is_short](value)
                except ValidationError as error:
                    faults[name] = error.messages
        if faults:
            raise ValidationError(faults)
        return loaded


class _Nested(fields.Nested):
    def deserialize(self, value: Any, *arguments: Any, **options: Any) -> Any:
        return self.schema.load(value) if type(value) is dict else super().deserialize(value, *arguments, **options)


class _Records(fields.List[Any]):
    def __init__(self, schema: Schema, **options: Any) -> None:
        super().__init__(fields.Nested(schema), **options)
        self._load = schema.load

    def _deserialize(self, value: Any, attr: str | None, data: Mapping[str, Any] | None, **kwargs: Any) -> list[Any]:
        if type(value) is list:
            with contextlib.suppress(ValidationError):  # The usual way then says where the fault is.
                return [*map(self._load, value)]
        return super()._deserialize(value, attr, data, **kwargs)


def _validator(constraint: Between | Length | Matches) -> Callable[[Any], Any]:
    if isinstance(constraint, Between):
        return validate.Range(*constraint, error="must be between {min} and {max}")
    if isinstance(constraint, Length):
        return validate.Length(*constraint)
    return validate.Regexp(re.compile(rf"(?:{constraint.pattern})\Z"), error=constraint.rule)


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)


def _field(hint: Any, **options: Any) -> fields.Field[Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is NotRequired:
        return _field(arguments[0], **{**options, "required": False})
    if origin is Annotated and arguments[0] in (int, float):
        return _Number(*arguments, **options)
    if origin is Annotated:
        return _field(arguments[0], **options, validate=[_validator(each) for each in arguments[1:]])
    if origin in (Union, types.UnionType):
        (inner,) = (each for each in arguments if each is not types.NoneType)
        return _field(inner, **options, allow_none=True)
    if origin is Literal:
        return fields.String(**options, validate=validate.OneOf(arguments))
    if origin in (list, dict):
        kinds = _alternatives(arguments[-1])
        if all(kind in _SCALARS for kind in kinds):
            return _Scalars(origin, kinds, **options)
        if origin is list and typing.is_typeddict(arguments[0]):
            return _Records(schema_for(arguments[0]), **options)
        if origin is list:
            return fields.List(_field(arguments[0]), **options)
    if typing.is_typeddict(hint):
        return _Nested(schema_for(hint), **options)
    if hint in (int, float):
        return _Number(hint, **options)
    plain: dict[type, type[fields.Field[Any]]] = {
        str: fields.String,
        bool: fields.Boolean,
        bytes: _Bytes,
    }
    return plain[hint](**options)


@cache
def schema_for(declaration: Any) -> Schema:
    declared = {
        name: _field(hint, required=name in declaration.__required_keys__)
        for name, hint in declaration.__annotations__.items()
    }
    return _Record.from_dict(declared, name=declaration.__name__)(unknown=EXCLUDE)


@cache
def _declared_in(subject: str) -> dict[str, Any]:
    return {
        kind: declaration
        for declaration in vars(importlib.import_module(f"controlplane_schemas.events.{subject}")).values()
        if typing.is_typeddict(declaration)
        for kind in get_args(declaration.__annotations__.get("type"))
    }


def declarations() -> dict[str, Any]:
    """Each event type, with the TypedDict that declares it."""
    return {kind: declaration for subject in _SUBJECTS for kind, declaration in _declared_in(subject).items()}


@cache
def _schema_of(kind: str) -> Schema:
    """It loads no more subjects than it must, which saves a command 10 ms."""
    return schema_for(next(found[kind] for found in map(_declared_in, _SUBJECTS) if kind in found))


def validated(event: Event, *exchanges: str) -> dict[str, Any]:
    """`event` without its unknown fields, if it is valid and belongs on one of `exchanges`."""
    kind = event.get("type")
    if not isinstance(kind, str) or kind not in ROUTES:
        raise InvalidEvent("unknown_event", f"unknown event type {kind!r:.80}; its sender may be a newer release")
    if ROUTES[kind].exchange not in exchanges:
        raise InvalidEvent("misrouted", f"{kind} belongs on {ROUTES[kind].exchange}")
    try:
        loaded: dict[str, Any] = _schema_of(kind).load(event)
    except ValidationError as error:
        raise InvalidEvent("invalid", f"invalid {kind}: {'; '.join(_faults(error.messages, ''))}") from None
    return loaded


def _faults(messages: Any, path: str) -> list[str]:
    if not isinstance(messages, dict):
        return [f"{path.lstrip('.')}: {' '.join(messages).rstrip('.')}"]
    first = list(messages.items())[:_FAULTS_SHOWN]
    return [fault for name, inner in first for fault in _faults(inner, f"{path}.{name}")][:_FAULTS_SHOWN]


def request_id(event: Event) -> str | None:
    """The id of a request that may be invalid in other ways."""
    found = event.get("id")
    return found if isinstance(found, str) and re.fullmatch(r"[A-Za-z0-9_-]{1,64}", found) else None
