"""Users' functions and classes: given as objects, or named `file.py:name` or `module:name`."""

import asyncio
import atexit
import importlib
import importlib.util
import inspect
import re
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ds_latent.common.errors import UserError

_added_folders: list[str] = []
_files: dict[Path, ModuleType] = {}
_loaded: list[ModuleType] = []
"""Kept until the exit: a file that is collected in a cycle can lose its buffer."""


class Given(str):
    """The name of an object that was handed over in Python. It carries the object along."""

    target: Any

    @staticmethod
    def of(target: Any, suffix: str = "") -> "Given":
        named = target.func if isinstance(target, partial) else target
        named = named if hasattr(named, "__name__") else type(named)
        word = re.sub(r"\W", "", named.__name__)
        given = Given(f"{getattr(named, '__module__', None) or '__main__'}:{word}{suffix}")
        given.target = target
        return given


def own_name(name: str) -> str:
    """Without the file or module."""
    return name.rpartition(":")[2]


def load(name: str, role: str) -> Any:
    """`role` says what it is for, such as "the matcher"."""
    if isinstance(name, Given):
        return name.target
    location, _, attribute = name.rpartition(":")
    if not location:
        raise UserError(f"{role} {name} should be `file.py:name` or `module:name`")
    if location == "__main__":
        raise UserError(f"{role} {name} was given in Python; give it again, or name its file")
    try:
        return getattr(module_at(location), attribute)
    except (Exception, SystemExit) as cause:
        reason = f"{type(cause).__name__}: {cause}"
        raise UserError(f"{role} {name} cannot be loaded: {reason}") from cause


class Function:
    """A user's function, plain or async, whose failures name it."""

    def __init__(self, name: str, role: str) -> None:
        self.name, self._role = name, role
        self.target: Callable[..., Any] = load(name, role)
        try:
            self.signature = inspect.signature(self.target)
        except (TypeError, ValueError) as cause:
            raise self.error(f"cannot be loaded: {cause}") from None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            result = self.target(*arguments, **keywords)
            if inspect.isawaitable(result):
                return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop()).result()
            return result
        except (Exception, SystemExit) as cause:
            frame = traceback.extract_tb(cause.__traceback__)[-1]
            place = f"{frame.filename}, line {frame.lineno}"
            raise self.error(f"raised {type(cause).__name__}: {cause} ({place})") from cause

    def error(self, complaint: str) -> UserError:
        return UserError(f"{self._role} {self.name} {complaint}")


@contextmanager
def temporary_imports() -> Iterator[None]:
    """Afterwards sys.path is as it was, and a named file is read anew: it may have been edited."""
    n_folders, files, modules = len(_added_folders), set(_files), set(sys.modules)
    try:
        yield
    finally:
        folders = {file.parent for file in _files.keys() - files}
        for name in sys.modules.keys() - modules if folders else ():
            if (file := vars(sys.modules[name]).get("__file__")) and Path(file).parent in folders:
                _loaded.append(sys.modules.pop(name))
        for file in _files.keys() - files:
            del _files[file]
        sys.path[:] = [entry for entry in sys.path if entry not in _added_folders[n_folders:]]
        del _added_folders[n_folders:]


def module_at(location: str) -> ModuleType:
    """A file or a module, by the part of a name before the colon."""
    _release_at_exit()
    if not location.endswith(".py"):
        # `python -m` looks in the working folder and the `ds-latent` script does not.
        _look_in(Path.cwd())
        if location not in sys.modules:
            _loaded.append(importlib.import_module(location))
        return sys.modules[location]
    if (file := Path(location).resolve()) not in _files:
        # As for a script: the file may import its neighbours.
        _look_in(file.parent)
        _files[file] = _import_file(file)
    return _files[file]


def _import_file(file: Path) -> ModuleType:
    """Under its own name where that leads to it, so that a worker process can import it too."""
    is_free = "." not in file.stem and file.stem != "__main__"
    found = importlib.util.find_spec(file.stem) if is_free else None
    if found and found.origin and Path(found.origin).resolve() == file:
        return importlib.import_module(file.stem)
    spec = importlib.util.spec_from_file_location(f"ds_latent_user_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _look_in(folder: Path) -> None:
    importlib.invalidate_caches()
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _added_folders.append(str(folder))


@cache
def _release_at_exit() -> None:
    """Whatever users' modules hold open then closes itself, after their own exit handlers."""

    def release() -> None:
        for module in _loaded:
            for name in [name for name in reversed(vars(module)) if not name.startswith("__")]:
                del vars(module)[name]

    atexit.register(release)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since clients stay bound to theirs; in a thread, since Jupyter has one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
