import nbformat
import pytest

from tests import manual
from tests.notebook.kernel import ROOT, execute

PATHS = sorted(ROOT.glob("notebooks/*.ipynb"))
WITHOUT_KERNEL = "chat_and_transcription.ipynb"  # see `without_kernel.py`


def marked(path):
    cells = nbformat.read(path, as_version=4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    return pytest.param(path, id=path.stem, marks=manual.marks(code))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.notebooks
@pytest.mark.parametrize("path", [marked(path) for path in PATHS if path.name != WITHOUT_KERNEL])
def test_a_notebook_runs(path, tmp_path):
    shown = outputs(execute(nbformat.read(path, as_version=4), tmp_path))
    # A repr that fails does not fail its cell: it only leaves a traceback.
    assert shown and not [each for each in shown if each.output_type == "error"]


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_notebook_is_valid_and_has_no_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not outputs(notebook)
