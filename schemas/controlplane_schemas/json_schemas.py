"""JSON Schema for the TypedDicts that declare events, with their docstrings. It says what `validation` checks."""

import ast
import inspect
import itertools
import sys
import types
import typing
from functools import cache
from typing import Annotated, Any, Literal, NotRequired, Union, get_args, get_origin

from controlplane_schemas.events.fields import Between, Length, Matches

Json = dict[str, Any]

_PLAIN: dict[object, Json] = {
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    bytes: {"type": "integer", "minimum": 0, "description": "The length of raw bytes that follow the JSON."},
}


def _bounds(schema: Json, constraint: Between | Length | Matches) -> Json:
    if isinstance(constraint, Matches):
        return {"pattern": f"^(?:{constraint.pattern})$"}
    if isinstance(constraint, Between) or schema["type"] == "integer":  # Bytes travel as their length.
        return {"minimum": constraint.low, "maximum": constraint.high}
    unit = {"string": "Length", "array": "Items", "object": "Properties"}[schema["type"]]
    return {f"min{unit}": constraint.low, f"max{unit}": constraint.high}


@cache
def _classes_in(module: str) -> dict[str, ast.ClassDef]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def _field_notes(declaration: Any) -> dict[str, str]:
    """Python keeps neither the docstrings of fields nor, before 3.12, the bases of a TypedDict."""
    module, notes = declaration.__module__, {}
    source = _classes_in(module)[declaration.__name__]
    for base in (vars(sys.modules[module]).get(ast.unparse(each)) for each in source.bases):
        notes.update(_field_notes(base) if typing.is_typeddict(base) else {})
    for field, following in itertools.pairwise(source.body):
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
            notes[ast.unparse(field.target)] = " ".join(ast.literal_eval(following.value).split())
    return notes


class JsonSchemas:
    def __init__(self, prefix: str) -> None:
        """References begin with `prefix`, which is where `named` will be put."""
        self.named: dict[str, Json] = {}
        self._prefix = prefix

    def of(self, hint: Any) -> Json:
        origin, arguments = get_origin(hint), get_args(hint)
        if origin is NotRequired:
            return self.of(arguments[0])
        if origin is Annotated:
            schema = self.of(arguments[0])
            return schema | {key: value for each in arguments[1:] for key, value in _bounds(schema, each).items()}
        if origin in (Union, types.UnionType):
            return {"oneOf": [{"type": "null"} if each is types.NoneType else self.of(each) for each in arguments]}
        if origin is Literal:
            return {"type": "string", "enum": list(arguments)}
        if origin is list:
            return {"type": "array", "items": self.of(arguments[0])}
        if origin is dict:
            return {"type": "object", "additionalProperties": self.of(arguments[1])}
        return self._record(hint) if typing.is_typeddict(hint) else dict(_PLAIN[hint])

    def _record(self, declaration: Any) -> Json:
        name = f"{declaration.__module__.rpartition('.')[2]}.{declaration.__name__}"
        if name not in self.named:
            properties = {field: self.of(hint) for field, hint in declaration.__annotations__.items()}
            for field, note in _field_notes(declaration).items():
                schema = properties[field]  # Whatever stands beside a $ref is ignored.
                properties[field] = {**({"allOf": [schema]} if "$ref" in schema else schema), "description": note}
            self.named[name] = {
                "type": "object",
                **({"description": inspect.cleandoc(declaration.__doc__)} if declaration.__doc__ else {}),
                "required": sorted(declaration.__required_keys__),
                "properties": properties,
            }
        return {"$ref": self._prefix + name}
