import nbformat
import pytest

from tests.notebook.kernel import ROOT, execute

PATHS = sorted(ROOT.glob("notebooks/*.ipynb"))


def marked(path):
    needs_compiler = 'target=\\"h100' in path.read_text("utf-8")
    return pytest.param(path, id=path.stem, marks=[pytest.mark.gpu_compiler] * needs_compiler)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.notebooks
@pytest.mark.parametrize("path", list(map(marked, PATHS)))
def test_a_notebook_runs(path, tmp_path):
    shown = outputs(execute(nbformat.read(path, as_version=4), tmp_path))
    # A repr that fails does not fail its cell: it only leaves a traceback.
    assert shown and not [each for each in shown if each.output_type == "error"]


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_notebook_is_valid_and_has_no_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not outputs(notebook)
