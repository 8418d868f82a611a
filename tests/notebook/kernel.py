"""Runs notebooks in a kernel of this Python, on this checkout."""

import os
from pathlib import Path

from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]


def execute(notebook, folder):
    # With no folder to look in, "python3" is this interpreter, whatever the user has registered.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder / "ipython")}
    environment.pop("MPLBACKEND", None)
    client = NotebookClient(notebook, manager, timeout=600)
    return client.execute(cwd=folder, env=environment, cleanup_kc=True)
