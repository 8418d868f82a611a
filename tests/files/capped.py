"""Runs Python in a process of its own, where a crash, a hang or a huge allocation fails."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

_CAP = "import resource; resource.setrlimit(resource.RLIMIT_DATA, ({0}, {0}))\n"


def run_capped(code, *arguments, gigabytes=2, seconds=300):
    """What a process prints under a memory cap. Files mapped for reading do not count."""
    command = [sys.executable, "-c", _CAP.format(gigabytes << 30) + code, *map(str, arguments)]
    # Each thread's stack counts, and the libraries would start one for each core.
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1", "NPROC": "2"}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=seconds
    )
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout
