"""Importing the heavy libraries quickly."""

import atexit
import gc
import sys
from importlib import import_module
from types import ModuleType


def import_without_collecting_garbage(module: str) -> ModuleType:
    """The libraries create millions of lasting objects, and searching them for garbage takes seconds."""
    imports_the_libraries = "torch" not in sys.modules
    gc.disable()
    try:
        return import_module(module)
    finally:
        if imports_the_libraries:
            gc.freeze()  # Later collections leave these objects out too.
            atexit.register(gc.unfreeze)  # At exit, extension modules would report frozen objects as leaks.
        gc.enable()
