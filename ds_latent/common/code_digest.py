"""A digest of users' code, so that a resume can tell that it was edited.

Code in a module counts with its whole file and the user's files that this imports. Code in a script
or a notebook counts with what it refers to, since the call that starts the run stands beside it.
Comments, docstrings and layout do not count, nor does installed code.
"""

import ast
import dis
import hashlib
import inspect
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ds_latent.common.user_code import Given, module_at

_INSTALLED = [
    Path(folder).resolve()
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.USER_SITE)
    if folder
] + [Path(__file__).resolve().parents[1]]
_NOT_CODE = ("__doc__", "__firstlineno__", "__slotnames__")
_CONSTANTS = bool | int | float | str | bytes | None


def named_digest(name: str) -> str:
    """Of what `file.py:name`, `module:name` or a `Given` stands for."""
    if isinstance(name, Given):
        return code_digest(name.target)
    return code_digest(module_at(name.rpartition(":")[0]))


def code_digest(target: Any) -> str:
    """Of a module, a function, a class or an object."""
    facts = "\n".join(_Walk().value(target))
    return hashlib.sha256(facts.encode(errors="replace")).hexdigest()[:16]


class _Walk:
    def __init__(self) -> None:
        self._visited: set[object] = set()

    def value(self, value: Any) -> Iterator[str]:
        """Lists and dicts hold a function's state, which changes as it runs."""
        if isinstance(value, _CONSTANTS):
            yield repr(value)
        elif isinstance(value, tuple):
            for item in value:
                yield from self.value(item)
        elif isinstance(value, partial):
            yield from self.value((value.func, *value.args, *sorted(value.keywords.items())))
        elif isinstance(value, MethodType):
            yield from self.value((value.__func__, value.__self__))
        elif isinstance(value, staticmethod | classmethod | property):
            yield from self.value(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, ModuleType):
            yield from self._file(file) if (file := _user_file(value)) else [value.__name__]
        elif isinstance(value, BuiltinFunctionType):
            yield value.__name__
        elif not isinstance(value, FunctionType | type):
            yield from self.value((type(value), inspect.getattr_static(value, "__wrapped__", 0)))
            yield from self._attributes(value)
        elif self._is_new(value):
            yield from self._definition(value)

    def _definition(self, found: FunctionType | type) -> Iterator[str]:
        module = sys.modules.get(found.__module__)
        if found.__module__ != "__main__" and getattr(module, "__file__", None):
            yield from self._file(file) if (file := _user_file(module)) else [found.__qualname__]
            if file and isinstance(found, FunctionType):
                yield from self._closure(found)
        elif isinstance(found, type):
            members = (item for item in vars(found).items() if item[0] not in _NOT_CODE)
            yield from self.value((*found.__bases__, *members))
        else:
            yield from self._function(found)

    def _attributes(self, instance: Any) -> Iterator[str]:
        """Of an object of the user's own class: the constants that only its constructor sets."""
        kind = type(instance)
        if kind.__module__ != "__main__" and not _user_file(sys.modules.get(kind.__module__)):
            return
        methods = (
            m
            for name, m in inspect.getmembers_static(kind, inspect.isfunction)
            if name != "__init__"
        )
        steps = (step for method in methods for step in _instructions(method.__code__))
        changed = {step.argval for step in steps if step.opname == "STORE_ATTR"}
        for name, value in getattr(instance, "__dict__", {}).items():
            if name not in changed and isinstance(value, _CONSTANTS | tuple | FunctionType):
                yield from self.value((name, value))

    def _function(self, function: FunctionType) -> Iterator[str]:
        steps = list(_instructions(function.__code__))
        yield from (f"{step.opname} {_operand(step.argval)}" for step in steps)
        yield from self.value((function.__defaults__, *(function.__kwdefaults__ or {}).items()))
        yield from self._closure(function)
        changed = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
        for name in (step.argval for step in steps if step.opname == "LOAD_GLOBAL"):
            value = function.__globals__.get(name)
            is_code = callable(value) or isinstance(value, ModuleType)
            # As it is written, where that is known: `time.time()` is no edit.
            if not is_code and (written := _assignments(function.__globals__, name)):
                yield from written
            elif name not in changed:
                yield from self.value(value)

    def _closure(self, function: FunctionType) -> Iterator[str]:
        steps = _instructions(function.__code__)
        changed = {step.argval for step in steps if step.opname == "STORE_DEREF"}
        cells = inspect.getclosurevars(function).nonlocals
        yield from self.value(tuple(v for name, v in cells.items() if name not in changed))

    def _file(self, file: Path | None) -> Iterator[str]:
        if not file or not self._is_new(file):
            return
        tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                node.body = node.body[ast.get_docstring(node) is not None :]
        yield ast.unparse(tree)
        for imported in _imported_files(tree, file):
            yield from self._file(imported)

    def _is_new(self, item: object) -> bool:
        is_new = item not in self._visited
        self._visited.add(item)
        return is_new


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        elif step.opname != "NOP":
            yield step


def _operand(value: Any) -> str:
    # A set's order differs from process to process.
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _assignments(script: dict[str, Any], name: str) -> list[str]:
    file = Path(script.get("__file__") or "")
    statements = ast.parse(file.read_bytes()).body if file.suffix == ".py" else []
    return [
        ast.unparse(statement)
        for statement in statements
        if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)
        and re.match(rf"[^=]*\b{name}\b", ast.unparse(statement))
    ]


def _user_file(module: ModuleType | None) -> Path | None:
    return _if_users(Path(getattr(module, "__file__", None) or ""))


def _if_users(file: Path) -> Path | None:
    file = file.resolve()
    is_source = file.suffix == ".py" and file.is_file()
    return file if is_source and not any(map(file.is_relative_to, _INSTALLED)) else None


def _imported_files(tree: ast.Module, file: Path) -> Iterator[Path]:
    """Found on disk, since an import inside a function may not have run yet."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        names, roots = [alias.name for alias in node.names], [file.parent, *map(Path, sys.path)]
        if isinstance(node, ast.ImportFrom):
            names = [node.module or "", *(f"{node.module or ''}.{name}" for name in names)]
            roots = [file.parents[node.level - 1]] if node.level else roots
        for name in names:
            places = (root.joinpath(*name.split(".")) for root in roots)
            files = (f for place in places for f in (Path(f"{place}.py"), place / "__init__.py"))
            if found := _if_users(next(filter(Path.is_file, files), Path())):
                yield found
