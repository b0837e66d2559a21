"""Prints the path of this Python, or of the system's build of its version if that is faster.

pyenv builds without profile-guided optimisation, which distributions use. The tests spend nearly
half of their time in the interpreter.
"""

import os
import subprocess
import sys
import sysconfig

SYSTEM = f"/usr/bin/python{sys.version_info.major}.{sys.version_info.minor}"
# A virtual environment needs ensurepip, and Triton's launchers need the headers.
IS_COMPLETE = """
import ensurepip, os, sys, sysconfig
sys.exit(not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")))
"""


def faster_python():
    optimised = "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or "")
    if optimised or sys.platform != "linux" or not os.path.exists(SYSTEM):
        return sys.executable
    if subprocess.run([SYSTEM, "-c", IS_COMPLETE], capture_output=True).returncode:
        return sys.executable
    return SYSTEM


print(faster_python())
