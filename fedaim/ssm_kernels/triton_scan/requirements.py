"""What Triton needs of a machine. It builds a small C extension the first time that it starts a kernel."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path


def what_triton_lacks() -> str | None:
    if not find_spec("triton"):
        return "Triton"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "a C compiler for Triton (gcc or clang, or name one in CC)"
    if not Path(sysconfig.get_config_var("INCLUDEPY") or "", "Python.h").is_file():
        return "Python's header files for Triton (python3-dev on Debian)"
    return None
