"""`loopprof run` puts this folder on PYTHONPATH, so this runs before the script, and in its children."""

import os
import sys
from contextlib import suppress
from importlib import import_module

_folder, _this = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
try:
    with suppress(ModuleNotFoundError):  # a child may be another environment's Python
        _path = [os.path.dirname(sys.argv[0]), *sys.path]  # Python adds the script's folder after this
        with import_module("composer_loopprof.imports").own_imports(_path):
            _script = import_module("composer_loopprof.auto.script")
        _script.watch()
    try:
        import_module("sitecustomize")  # the one that this one hides
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
finally:
    sys.modules.setdefault(__name__, _this)
