"""Watching the Python that one step runs: which names it uses, and whether it reaches outside the program.

PyTorch's and our own code is trusted, as is the standard library when they call it. All other code is the user's.
"""

import contextlib
import dis
import functools
import itertools
import linecache
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from types import (
    BuiltinFunctionType,
    CellType,
    ClassMethodDescriptorType,
    CodeType,
    FrameType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple

from shardwise.garbage import collections_paused

TRUSTED = ("torch", "shardwise")
# The modules whose C functions only compute, from values that guards can watch.
PURE_MODULES = {
    *("abc", "bisect", "builtins", "collections", "contextvars", "functools", "heapq", "itertools", "math", "operator"),
    *("re", "sre", "string", "struct", "sys", "thread", "torch", "types", "typing", "warnings", "weakref"),
}
_IMPURE_BUILTINS = {"breakpoint", "globals", "input", "open", "print"}
_IMPURE_TORCH = tuple(
    f"torch.{name}"
    for name in ("accelerator", "cuda", "profiler", "random", "serialization", "utils.data", "utils.tensorboard")
)
_DECORATORS = ("torch._compile", "torch._dynamo.eval_frame", "torch.utils._contextlib")
_QUESTIONS = ("is_", "current_device", "device_count", "get_device")
_COMPUTED_ACCESS = {"__dict__", "__getattribute__", "attrgetter", "getattr", "hasattr", "setattr", "vars"}
_C_METHODS = (BuiltinFunctionType, ClassMethodDescriptorType, MethodDescriptorType)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": `{text}`" if text else "")

    @property
    def is_in_library(self) -> bool:
        return self.file.startswith((*_LIBRARY_FOLDERS, "<frozen"))


def is_trusted(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in TRUSTED


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return cell


def place_of_frame(frame: FrameType | None) -> Place | None:
    """The innermost line of the user's own files, or else of another library."""
    places = []
    while frame is not None and frame.f_code is not run_step.__code__:
        if not is_trusted(frame.f_globals.get("__name__")):
            places.append(Place(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return next((place for place in places if not place.is_in_library), places[0] if places else None)


def run_step(function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Its frame marks where the step begins."""
    return function(*args, **kwargs)


class Trace:
    def __init__(self) -> None:
        self.lines: dict[CodeType, set[int]] = defaultdict(set)
        self.globals: dict[CodeType, dict[str, Any]] = {}
        self.ids_read_by_computed_names: set[int] = set()
        self.obstacle: str | None = None  # the first thing that a replay would leave out or get wrong

    def note_obstacle(self, what: str, frame: FrameType | None) -> None:
        if self.obstacle is None:
            self.obstacle = what + (f" at {place}" if (place := place_of_frame(frame)) else "")

    def absorb(self, other: "Trace") -> bool:
        """Add the other's lines, and say whether any was new."""
        grows = any(not lines <= self.lines[code] for code, lines in other.lines.items())
        for code, lines in other.lines.items():
            self.lines[code] |= lines
        self.globals.update(other.globals)
        self.ids_read_by_computed_names |= other.ids_read_by_computed_names
        return grows

    def uses(self) -> Iterator[tuple[CodeType, "Use"]]:
        """The names and strings on the lines that ran."""
        return ((code, use) for code, lines in self.lines.items() for use in _uses_in(code) if use.line in lines)

    def place_of_name(self, *names: str) -> Place | None:
        """A line that uses the last of these names that any line does, in the user's own files if possible."""
        found = [
            (place.is_in_library, -names.index(use.name), not use.operation.startswith("STORE"), order, place)
            for order, (code, use) in enumerate(self.uses())
            if use.name in names and (place := Place(code.co_filename, use.line))
        ]
        return min(found)[-1] if found else None

    def place_of_second_backward(self) -> Place | None:
        """Where a function that ran asks autograd to keep a graph, even on a line that did not run."""
        for code, keyword in itertools.product(self.lines, ("create_graph", "retain_graph")):
            if any(isinstance(constant, tuple) and keyword in constant for constant in code.co_consts):
                lines = sorted({line for _, _, line in code.co_lines() if line})
                mentions = (line for line in lines if keyword in linecache.getline(code.co_filename, line))
                return Place(code.co_filename, next(mentions, code.co_firstlineno))
        return None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        before = sys.gettrace(), sys.getprofile()
        # A profiler written in C could not be put back.
        if not (watches_calls := before[1] is None or callable(before[1])):
            self.note_obstacle("a profiler is running", None)
        self._on_line, self._imports = self._see_line, 0
        with collections_paused():  # or the collector's callbacks and finalizers would pass for the step's own code
            sys.settrace(self._see_call)
            if watches_calls:
                sys.setprofile(self._see_c_call)
            try:
                yield
            finally:
                if watches_calls:
                    sys.setprofile(before[1])
                sys.settrace(before[0])

    def _see_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._imports:
            return None
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_name == "_find_and_load":
            self._imports = 1
            return self._see_import
        if (package := module.partition(".")[0]) in TRUSTED:
            if module.startswith(_IMPURE_TORCH) and not code.co_name.startswith(_QUESTIONS) and self._by_user(frame):
                self.note_obstacle(f"it calls {module}.{code.co_name}", frame)
            return None
        is_generated = code.co_filename == "<string>" and module != "__main__"  # such as a named tuple's methods
        if (package in sys.stdlib_module_names or is_generated) and not self._by_user(frame):
            return None
        self.globals[code] = frame.f_globals
        return self._see_line(frame, event, None)

    def _by_user(self, frame: FrameType) -> bool:
        caller = frame.f_back
        while caller is not None and caller.f_globals.get("__name__") in _DECORATORS:
            caller = caller.f_back
        return caller is not None and caller.f_trace is self._on_line

    def _see_import(self, frame: FrameType, event: str, _: Any) -> Any:
        self._imports = int(event != "return")
        return self._see_import

    def _see_line(self, frame: FrameType, event: str, _: Any) -> Any:
        self.lines[frame.f_code].add(frame.f_lineno)
        if computes_names(frame.f_code):
            self.ids_read_by_computed_names.update(map(id, frame.f_locals.values()))
        return self._on_line

    def _see_c_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and frame.f_trace is self._on_line and self.obstacle is None:
            module, name = _home_of(function), function.__name__
            if module.startswith("torch") and name in ("numpy", "tolist"):
                self.note_obstacle("the host reads a tensor's values", frame)
            elif module.partition(".")[0].lstrip("_") not in PURE_MODULES or (
                module == "builtins" and name in _IMPURE_BUILTINS
            ):
                self.note_obstacle(f"it calls {name if module == 'builtins' else f'{module}.{name}'}", frame)


class Use(NamedTuple):
    line: int
    operation: str
    name: str


def computes_names(code: CodeType) -> bool:
    """Whether it may read attributes that it does not name."""
    return not _COMPUTED_ACCESS.isdisjoint(code.co_names)


@functools.lru_cache(maxsize=4096)
def _uses_in(code: CodeType) -> list[Use]:
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    return [
        Use(lines[instruction.offset] or 0, instruction.opname, name)
        for instruction in dis.get_instructions(code)
        for name in (instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
        if isinstance(name, str)
    ]


def _home_of(function: Any) -> str:
    """The module that defines a C function, or the C type that defines a method."""
    owner = function.__self__
    if function.__module__ or isinstance(owner, ModuleType):
        return function.__module__ or owner.__name__
    for kind in (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__):
        if isinstance(vars(kind).get(function.__name__), _C_METHODS):
            return kind.__module__
    return "builtins" if function.__name__ == "__new__" or owner is None else type(owner).__module__
