"""Find the user's functions, and tell their errors from ours."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from whale.errors import InputError, UserCodeError, WhaleError

_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, str(Path(__file__).parents[1]))
_loaded: dict[Path, tuple[bytes, ModuleType]] = {}


@contextmanager
def blaming(what: str, way_out: str) -> Iterator[None]:
    """Turn an error inside into bad input. Its traceback is worth showing only if it passes through the user's code."""
    try:
        yield
    except WhaleError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = isinstance(error, SyntaxError) or any(not f.filename.startswith((*_LIBRARIES, "<")) for f in frames)
        cause = re.sub(r"\x1b\[\d+m", "", str(error)).split("\n\nArguments received")[0]
        cause = re.sub(r"\{\{function_node .*?\}\}", "", cause).split("\nTraceback (most recent call last)")[0]
        message = f"{what}. {type(error).__name__}: {' '.join(cause.split())[:800].rstrip('.')}. {way_out}."
        raise (UserCodeError if theirs else InputError)(message) from error


def is_library_file(path: str | None) -> bool:
    """A module without a file is built into Python."""
    return path is None or path.startswith(_LIBRARIES)


def load_function(reference: str) -> Callable[[], Any]:
    """Resolve `file.py:function` or `module:function`."""
    where, _, name = reference.rpartition(":")
    if not where or not name.isidentifier():
        raise InputError(f"{reference} names no function. Write it as {reference.rstrip(':')}:FUNCTION.")
    module = load_file(Path(where)) if where.endswith(".py") else _import(where)
    function = getattr(module, name, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{where} has no function {name}. It defines: {', '.join(own) or 'nothing'}.")
    return function


def load_file(path: Path) -> ModuleType:
    path = path.expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path, which starts from {Path.cwd()}.")
    path, source = path.resolve(), path.read_bytes()
    if path not in _loaded or _loaded[path][0] != source:
        taken = sys.modules.get(path.stem) or importlib.util.find_spec(path.stem.partition(".")[0] or "sys")
        origin = getattr(taken, "__file__", None) or getattr(taken, "origin", None)
        module = ModuleType(path.stem if not taken or origin == str(path) else f"whale_user_{path.stem}")
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:  # as when Python runs the file, its neighbours can be imported
            sys.path.insert(0, str(path.parent))
        sys.modules[module.__name__] = module
        with blaming(f"{path.name} raised an error when it was imported", "Mend the file"):
            # From the source, since cached bytecode misses an edit that keeps the size within one second.
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        _loaded[path] = source, module
    return _loaded[path][1]


def _import(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    with blaming(f"The module {name} could not be imported", "Name a module on Python's path, or a file.py"):
        return importlib.import_module(name)
