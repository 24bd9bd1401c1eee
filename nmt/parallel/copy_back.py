"""Copying what a child process has changed in a user's objects back into the parent's own."""

import dis
import io
import pickle
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, Generic, TypeVar

import cloudpickle

from nmt.io.checksums import checksum
from nmt.log import log

Value = TypeVar("Value")
Place = tuple[int, str | None]  # the index of an object, and one of its variables, or None for its items

_CONTAINERS = (list, dict, set, deque)


class CopyBack(Generic[Value]):
    """Wraps a value that is sent to a child. The child calls `watch` and later `changes`, which the parent applies.

    It covers the objects, containers, closures and globals that cloudpickle copies along with the value. They are
    updated in place, so a list that a script shares with the value gets the new items too.
    """

    def __init__(self, value: Value) -> None:
        """Raises if the value cannot be pickled."""
        found: dict[int, Any] = {}

        def collect(part: Any) -> None:
            if isinstance(part, (*_CONTAINERS, type, FunctionType)) or _is_plain_instance(part):
                found[id(part)] = part

        _dumps(value, collect)
        # An object's __dict__ is pickled too, but the child's copy of the object will have another.
        namespaces = {id(getattr(part, "__dict__", None)) for part in found.values()}
        self.value, self._parts = value, [part for key, part in found.items() if key not in namespaces]
        _check_closures([part for part in self._parts if isinstance(part, FunctionType)])

    def watch(self) -> None:
        self._before = {place: payload and checksum([payload]) for place, _, payload in self._pickle_places()}

    def changes(self) -> dict[Place, bytes]:
        """An open file or connection belongs to its process, so only a container counts as a lost result."""
        changed = {}
        for (index, name), value, payload in self._pickle_places():
            if payload and checksum([payload]) != self._before.get((index, name)):
                changed[index, name] = payload
            elif not payload and isinstance(value, _CONTAINERS) and self._before.get((index, name), True):
                log.warning(f"{name or 'A container'} cannot be pickled, so it is not copied back from its process.")
        return changed

    def apply(self, changes: dict[Place, bytes]) -> None:
        for (index, name), payload in changes.items():
            _assign(self._parts[index], name, _Unpickler(payload, self._parts).load())

    def _pickle_places(self) -> Iterator[tuple[Place, Any, bytes | None]]:
        """The parent has each of the parts already, so they are pickled as their indices."""
        indices = {id(part): index for index, part in enumerate(self._parts)}
        for index, part in enumerate(self._parts):
            for name, value in _variables(part).items():
                try:
                    payload = _dumps(value, lambda one: indices.get(id(one)))
                except Exception:  # pickling runs the object's own code, which may fail in any way
                    payload = None
                yield (index, name), value, payload


def _is_plain_instance(part: object) -> bool:
    """Whether pickle copies it by its attributes. It does not for a tensor, a logger or a module."""
    cls = type(part)
    is_plain = cls.__reduce__ is object.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__
    return cls is SimpleNamespace or (is_plain and cls.__module__ != "builtins")


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _check_closures(functions: list[FunctionType]) -> None:
    """cloudpickle gives each function a closure of its own, so one would not see what another assigns."""
    users = Counter(id(cell) for function in functions for cell in _cells(function).values())
    for function in functions:
        shared = {name for name, cell in _cells(function).items() if users[id(cell)] > 1}
        for one in dis.get_instructions(function):
            if one.opname == "STORE_DEREF" and one.argval in shared:
                raise pickle.PicklingError(f"several functions share the nonlocal {one.argval}; make it an attribute")


def _variables(part: Any) -> dict[Any, Any]:
    if isinstance(part, FunctionType):
        module = sys.modules.get(part.__globals__.get("__name__", ""))
        if part.__globals__ is getattr(module, "__dict__", None):  # it was imported, and not copied
            return {}
        closure = {name: cell.cell_contents for name, cell in _cells(part).items() if cell != CellType()}
        return {name: value for name, value in (part.__globals__ | closure).items() if not name.startswith("__")}
    if isinstance(part, type):
        data = {name: value for name, value in vars(part).items() if isinstance(value, (int, float, str, *_CONTAINERS))}
        return {name: value for name, value in data.items() if not name.startswith("__")}
    classes = [cls for cls in type(part).__mro__ if "__slots__" in vars(cls)]
    slots = [name for cls in classes for name, one in vars(cls).items() if isinstance(one, MemberDescriptorType)]
    items = {None: dict(part) if isinstance(part, dict) else list(part)} if isinstance(part, _CONTAINERS) else {}
    return {**getattr(part, "__dict__", {}), **{name: getattr(part, name, None) for name in slots}, **items}


def _assign(part: Any, name: str | None, value: Any) -> None:
    if name is None:
        part.clear()
        (part.update if isinstance(part, dict | set) else part.extend)(value)
    elif not isinstance(part, FunctionType):
        (setattr if isinstance(part, type) else object.__setattr__)(part, name, value)
    elif name in _cells(part):
        _cells(part)[name].cell_contents = value
    else:
        part.__globals__[name] = value


def _dumps(value: object, persistent_id: Callable[[Any], int | None]) -> bytes:
    _Pickler(file := io.BytesIO(), persistent_id).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, persistent_id: Callable[[Any], int | None]) -> None:
        self._persistent_id = persistent_id
        super().__init__(file)

    def persistent_id(self, part: Any) -> int | None:
        return self._persistent_id(part)


class _Unpickler(pickle.Unpickler):
    def __init__(self, payload: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(payload))
        self._parts = parts

    def persistent_load(self, index: int) -> Any:
        return self._parts[index]
