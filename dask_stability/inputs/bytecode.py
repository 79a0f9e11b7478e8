"""What a function does and which names it uses, whatever its comments, docstrings and layout.

Its source would not do: a file may have been edited since it was imported, or there may be none.
"""

import dis
import inspect
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

#: These depend on the layout of the source, or on which imports were compiled with it.
_PADDING = {"NOP", "EXTENDED_ARG", "PUSH_NULL"}
_CLASS_NOTES = {"__doc__", "__firstlineno__"}  # which the body of a class assigns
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
class Listing:
    """A function's code, with that of the functions and classes defined inside it."""

    steps: list[Any] = field(default_factory=list)  # each instruction, with a gap for any text
    texts: list[str | bytes] = field(default_factory=list)
    #: Each global or enclosing variable that it reads, with the attributes and keys that follow.
    reads: list[tuple[Any, ...]] = field(default_factory=list)
    assigns: set[str] = field(default_factory=set)  # such variables, and attributes of anything
    imports: list[Import] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # of all globals, attributes and imports


@lru_cache(maxsize=1024)  # bounded, as a notebook makes new functions without end
def listing(code: CodeType) -> Listing:
    found = Listing()
    _add(code, found)
    return found


def _add(code: CodeType, found: Listing) -> None:
    bytecode: Any = dis.Bytecode(code)
    instructions = _telling([each for each in bytecode if each.opname not in _PADDING])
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


def _telling(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """Leave out the assignments of a class's docstring and line number."""
    notes = {
        at
        for at, each in enumerate(instructions)
        if each.opname == "STORE_NAME" and each.argval in _CLASS_NOTES
    }
    return [each for at, each in enumerate(instructions) if not {at, at + 1} & notes]


def _constant(value: Any, found: Listing) -> Any:
    if isinstance(value, CodeType):
        _add(value, found)
        return "code"
    if isinstance(value, str | bytes):
        found.texts.append(value)
        return "text"
    if isinstance(value, frozenset):  # whose order differs between processes
        value = tuple(sorted(value, key=repr))
    return [_constant(item, found) for item in value] if isinstance(value, tuple) else value
