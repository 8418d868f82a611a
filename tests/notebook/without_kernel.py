"""Runs the notebook that needs `transformers`, in optimum's environment, which has no Jupyter.

`make test-models` calls `.venv-optimum/bin/python -m tests.notebook.without_kernel`.
"""

import contextlib
import json
import tempfile
import wave
from pathlib import Path

import numpy as np

from benchmarks.optimum_generate import speech

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "chat_and_transcription.ipynb"

if __name__ == "__main__":
    names = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with wave.open("speech.wav", "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((speech().clip(-1, 1) * 32767).astype(np.int16).tobytes())
        for cell in json.loads(NOTEBOOK.read_text())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)
    assert "is very good today" in names["transcript"]
