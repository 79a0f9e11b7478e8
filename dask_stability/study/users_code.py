"""Fingerprint the user's own functions and classes, with the plain data that they read.

Apart from a changed setting, a changed fingerprint only makes a stored run repeat its refits. So it
is better to see a change that does not matter than to miss one.
"""

import dis
import inspect
import re
import sys
from bisect import bisect_left
from collections import ChainMap, Counter, UserDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial, partialmethod
from importlib.util import find_spec
from numbers import Number
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from dask_stability.study.disclosure import short_digest
from dask_stability.study.fingerprint import is_editable_file, is_users, plain_entry, scalar_entry
from dask_stability.study.plan import PYTHON, Code

#: These depend on the layout of the source, or on which imports were compiled with it.
_PADDING = {"NOP", "EXTENDED_ARG", "PUSH_NULL"}
_CLASS_NOTES = {"__doc__", "__firstlineno__"}  # which a class body assigns, and no fit needs
_OUTER_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"} | {
    f"LOAD_FROM_DICT_OR_{scope}" for scope in ("DEREF", "GLOBALS")
}
_OUTER_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"}


class Import(NamedTuple):
    """The arguments that an import statement gives to ``__import__``."""

    level: int
    members: tuple[str, ...] | None
    module: str


class Key(NamedTuple):
    """A constant in square brackets."""

    value: Any


@dataclass
class Disassembly:
    """A function's code, with that of the functions and classes defined inside it."""

    steps: list[Any] = field(default_factory=list)  # the instructions, without their texts
    texts: list[str | bytes] = field(default_factory=list)
    #: Each global or enclosing variable that it reads, with the attributes and keys that follow.
    reads: list[tuple[Any, ...]] = field(default_factory=list)
    assigns: set[str] = field(default_factory=set)  # such variables, and attributes of anything
    imports: list[Import] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # of all globals, attributes and imports


@lru_cache(maxsize=1024)  # bounded, as a notebook makes new functions without end
def disassemble(code: CodeType) -> Disassembly:
    found = Disassembly()
    _add(code, found)
    return found


def _add(code: CodeType, found: Disassembly) -> None:
    bytecode: Any = dis.Bytecode(code)
    instructions: list[dis.Instruction] = []
    for each in bytecode:
        if each.opname == "STORE_NAME" and each.argval in _CLASS_NOTES:
            instructions.pop()  # the value that it stores
        elif each.opname not in _PADDING:
            instructions.append(each)
    offsets = [each.offset for each in instructions]
    found.names.update(code.co_names)
    found.steps.append(inspect.getargs(code))
    for handler in bytecode.exception_entries:
        ends = handler.start, handler.end, handler.target
        found.steps.append([bisect_left(offsets, offset) for offset in ends])
    for at, each in enumerate(instructions):
        name, argument = each.opname, each.argval
        if each.opcode in dis.hasconst:
            argument = _constant(code.co_consts[each.arg or 0], found)
        elif each.opcode in dis.hasjrel:
            argument = bisect_left(offsets, argument)
        elif name in _OUTER_LOADS:
            found.reads.append((argument, *_lookups(instructions[at + 1 :])))
        elif name in _OUTER_STORES:
            found.assigns.add(argument)
        elif name == "IMPORT_NAME":
            level, members = (pushed.argval for pushed in instructions[at - 2 : at])
            found.imports.append(Import(level, members, argument))
        found.steps.append(("LOAD_ATTR" if _gets_attribute(each) else name, repr(argument)))


def _lookups(instructions: list[dis.Instruction]) -> Iterator[str | Key]:
    """The attributes and constant keys that these instructions begin by getting."""
    remaining = iter(instructions)
    for each in remaining:
        if _gets_attribute(each):
            yield each.argval
        elif each.opname == "LOAD_CONST" and next(remaining).opname == "BINARY_SUBSCR":
            yield Key(each.argval)
        else:
            return


def _gets_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _constant(value: Any, found: Disassembly) -> Any:
    if isinstance(value, CodeType):
        _add(value, found)
        return "code"
    if isinstance(value, str | bytes):
        found.texts.append(value)
        return "text"
    if isinstance(value, frozenset):  # whose order differs between processes
        value = tuple(sorted(value, key=repr))
    return [_constant(item, found) for item in value] if isinstance(value, tuple) else value


#: Objects of these packages count by their attributes. Other libraries' count by type alone, as a
#: logger, a connection or a random generator changes when it is used.
_OF_SETTINGS = {"argparse", "sklearn", "types"}
_WRITE_ONLY = {"append", "appendleft", "extend", "add"}  # a log that is added to is not read
#: Objects that hold a function, and the attributes that say all of them.
_HOLDERS: dict[Any, tuple[str, ...]] = {
    partial | partialmethod: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    staticmethod | classmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    np.vectorize: ("pyfunc",),
    re.Pattern: ("pattern", "flags"),
}
_PYTHON_VERSION = "{}.{}".format(*sys.version_info)  # each compiles to other instructions
_MOST_TYPED_DIGITS = 9  # fewer than a time in seconds has
_LONGEST_PATH = 200  # characters; its end is enough to tell a credential by


@dataclass
class _Contents:
    """A value's digest, and the code and libraries that were found inside it."""

    digest: str = ""
    code: list[Any] = field(default_factory=list)  # the user's functions and classes
    libraries: set[str] = field(default_factory=set)


def fingerprints(models: Iterable[Any], shared: Iterable[Any] = ()) -> tuple[Code, ...]:
    """Each model's code, with that of the ``shared`` functions. Take it before any fit is made."""
    others, read = list(shared), dict[Any, Any]()  # the models of a grid read the same variables
    return tuple(_code_of([model, *others], read) for model in models)


def _code_of(roots: list[Any], read: dict[tuple[str, int], tuple[Any, _Contents]]) -> Code:
    """``read`` has each variable seen so far, with its value, so that no other takes its id."""
    given = _contents("", roots)
    pending, libraries = given.code, given.libraries
    digests: dict[str, str] = {}
    assigned, held_whole = set[str](), set[str]()  # the names of variables and attributes
    names: dict[str, str] = {}  # of each subject that is a variable
    typed = set[str]()  # the subjects that are numbers, as a person would type them
    seen, namesakes = set[int](), Counter[str]()
    for code in pending:  # grows
        if id(code) in seen:
            continue
        seen.add(id(code))
        namesakes.update([title := code.__qualname__.rpartition("<locals>.")[2]])
        if namesakes[title] > 1:
            title += f" #{namesakes[title]}"
        if isinstance(code, type):
            digests[title] = short_digest([base.__name__ for base in code.__mro__])
            variables = _attributes(code)
        else:
            steps = disassemble(code.__code__)
            digests[title] = short_digest(steps.steps)
            digests[f"the text in {title}"] = _contents("", steps.texts).digest
            assigned |= steps.assigns
            libraries.update(filter(None, map(_imported_library, steps.imports)))
            variables = _variables(code, steps)
        for name, value in variables:
            if (name, id(value)) not in read:
                read[name, id(value)] = value, _contents(name, value)
            _, contents = read[name, id(value)]
            pending += contents.code
            libraries |= contents.libraries
            subject = f"{name} in {title}"
            digests[subject] = contents.digest
            names[subject] = name.partition("[")[0].rpartition(".")[2]
            if isinstance(value, Number):  # a computed one, such as a time, is no setting
                if sum(map(str.isdigit, str(value))) <= _MOST_TYPED_DIGITS:
                    typed.add(subject)
            elif isinstance(value, dict):  # code that holds it whole may change its numbers
                held_whole.add(names[subject])
    edits = frozenset(subject for subject in digests if names.get(subject) not in assigned)
    if digests:
        digests[PYTHON] = _PYTHON_VERSION
    return Code(
        digests=digests,
        edits=edits,
        settings=frozenset(s for s in typed & edits if names[s] not in held_whole),
        libraries=frozenset(libraries - sys.stdlib_module_names),
    )


def _is_own(module: str | None) -> bool:
    """Whether no version vouches for a module: it is a script, a notebook or an editable file."""
    if module is None or not is_users(module):
        return module is None  # as for code that ``exec`` has run
    loaded = sys.modules.get(_package(module))
    if not getattr(loaded, "__dict__", {}).get("__file__"):  # a folder with no __init__.py
        loaded = sys.modules.get(module)
    path = getattr(loaded, "__dict__", {}).get("__file__")
    return module == "__main__" or not isinstance(path, str) or is_editable_file(path)


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _attributes(kind: type) -> Iterator[tuple[str, Any]]:
    yield from ((f"base {at}", base) for at, base in enumerate(kind.__bases__))
    for name, value in list(vars(kind).items()):
        # Python keeps docstrings, line numbers and caches under such names.
        if not _is_dunder(name) or isinstance(value, FunctionType | staticmethod | classmethod):
            yield name, value


def _variables(function: FunctionType, steps: Disassembly) -> Iterator[tuple[str, Any]]:
    """The defaults, enclosing variables, globals and imports that a function reads."""
    code = function.__code__
    arguments = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(arguments, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    enclosing = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not assigned yet
            enclosing[name] = cell.cell_contents
    for name, *attributes in dict.fromkeys(steps.reads):
        scope = enclosing if name in code.co_freevars else function.__globals__
        if name not in scope or name in ("__file__", "__doc__"):
            continue
        value = scope[name]
        while attributes and attributes[0] in _members(value):
            name, value = f"{name}.{attributes[0]}", _members(value)[attributes.pop(0)]
        if attributes and _is_number_at(value, key := attributes[0]):
            name, value = f"{name}[{key.value!r}]", value[key.value]
        is_log = isinstance(value, list | set | deque) and _WRITE_ONLY.intersection(attributes)
        if not is_log:
            yield name, value
    for statement in steps.imports:
        members = _imported_members(statement, function)
        yield from ((name, members[name]) for name in sorted(steps.names & members.keys()))


def _is_number_at(holder: Any, key: Any) -> bool:
    """Whether code reads one number from a dict of settings. A message may then name the key."""
    is_word = isinstance(key, Key) and isinstance(key.value, str) and key.value.isidentifier()
    return is_word and type(holder) is dict and isinstance(holder.get(key.value), Number)


def _members(value: Any) -> Mapping[str, Any]:
    """The attributes that can be read singly, so that a change in the others does not count."""
    if isinstance(value, ModuleType):
        return vars(value) if _is_own(value.__name__) else {}
    home = str(type(value).__module__)
    is_open = isinstance(value, FunctionType) or _is_own(home) or _package(home) in _OF_SETTINGS
    return getattr(value, "__dict__", {}) if is_open and not isinstance(value, type) else {}


def _package(module: str) -> str:
    return module.partition(".")[0]


def _imported_library(statement: Import) -> str | None:
    """The package that an import names, unless it is the user's own. It need not be loaded."""
    package = _package(statement.module)
    if statement.level or package in sys.modules:
        return None if statement.level or _is_own(package) else package
    spec = find_spec(package)
    places = [spec.origin] if spec and spec.origin else []
    if spec and not places:  # a folder with no __init__.py
        places = [f"{folder}/__init__.py" for folder in spec.submodule_search_locations or ()]
    return None if is_users(package) and any(map(is_editable_file, places)) else package


def _imported_members(statement: Import, function: FunctionType) -> Mapping[str, Any]:
    """Load a module of the user's now, or it would count only in a process that has fitted."""
    if _imported_library(statement):
        return {}
    level, members, module = statement
    try:
        return vars(__import__(module, function.__globals__, None, members or (), level))
    except Exception:  # the fit will report it, if it ever gets to that statement
        return {}


def _contents(name: str, value: Any) -> _Contents:
    """Walk a value. A loop, not recursion, since the user's objects may be linked to any depth."""
    found, entries = _Contents(), dict[str, str]()
    seen: dict[int, tuple[int, Any]] = {}
    pending = [(name, value)]
    while pending:
        path, value = pending.pop()
        if (entry := scalar_entry(path, value)) is None:
            if id(value) in seen:
                entry = f"as {seen[id(value)][0]}"
            else:
                seen[id(value)] = len(entries), value
                entry, parts = _opened(value, found)
                for key, part in parts.items():
                    beneath = f"{path}.{key}"[-_LONGEST_PATH:] if isinstance(key, str) else path
                    pending += [(beneath, part), ("", key)]
        # A lone text gets the same digest as a hidden parameter: two digests would reveal more.
        entries[str(len(entries) or "")] = entry
    found.digest = short_digest(entries)
    return found


def _opened(value: Any, found: _Contents) -> tuple[str, Mapping[Any, Any]]:
    """A value's own entry, and its parts. Any code or library that it shows goes into ``found``."""
    if isinstance(value, ModuleType):
        if not _is_own(value.__name__):
            found.libraries.add(_package(value.__name__))
        return value.__name__, {k: v for k, v in _members(value).items() if not _is_dunder(k)}
    if isinstance(value, type) or inspect.isfunction(value):
        # A library's decorator gives its wrapper the module of the user's function.
        home = value.__module__ if isinstance(value, type) else value.__globals__.get("__name__")
        if _is_own(home):
            found.code.append(value)
        else:
            found.libraries.add(_package(str(home)))
        return value.__qualname__, _wrapped(value)
    if isinstance(value, set | frozenset):
        items = [_contents("", item) for item in value]
        for item in sorted(items, key=lambda item: item.digest):
            found.code += item.code
            found.libraries |= item.libraries
        return "set", dict(enumerate(sorted(item.digest for item in items)))
    return plain_entry(value) or "object", {"__class__": type(value), **_state(value)}


def _wrapped(value: Any) -> dict[str, Any]:
    """The function that a decorator was given, and any that ``singledispatch`` has registered."""
    names = "__wrapped__", "registry"
    found = {name: inspect.getattr_static(value, name, None) for name in names}
    return {} if found["__wrapped__"] is None else found


def _state(value: Any) -> Mapping[Any, Any]:
    kind, state = type(value), dict[Any, Any]()
    package = _package(str(kind.__module__))
    if isinstance(value, dict | MappingProxyType | ChainMap | UserDict):
        state = dict(value)
    elif isinstance(value, list | tuple | deque | UserList):
        state = dict(enumerate(value))
    elif isinstance(value, Number | range | bytearray):
        return {"value": repr(value)}
    elif package == "polars" and hasattr(kind, "to_numpy"):
        return {"values": value.to_numpy(), "columns": getattr(value, "columns", None)}
    for holder, names in _HOLDERS.items():
        if isinstance(value, holder):
            return {name: getattr(value, name) for name in names}
    if inspect.isbuiltin(value) or isinstance(value, np.ufunc):
        return {"name": value.__name__, "self": getattr(value, "__self__", None)}
    attributes = _wrapped(value)
    if _is_own(kind.__module__):
        has_slots = hasattr(kind, "__slots__")
        slots = inspect.getmembers_static(kind, inspect.ismemberdescriptor) if has_slots else []
        attributes = {name: getattr(value, name, None) for name, _ in slots}
        attributes |= _members(value)
    elif hasattr(kind, "get_params"):
        # What an estimator has learnt includes timings, which no two processes share.
        attributes = {k: v for k, v in getattr(value, "__dict__", {}).items() if k[-1] != "_"}
    elif package in _OF_SETTINGS:
        attributes = dict(getattr(value, "__dict__", {}))
    return {0: state, 1: attributes} if state and attributes else state or attributes
