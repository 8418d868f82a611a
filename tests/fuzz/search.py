"""Runs a target on a range of seeds. To see one finding's traceback:

python -c "from tests.fuzz.search import attempt; attempt('hlo', 17)"
"""

import faulthandler
import random
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import jaxgraph
from jaxgraph.converters.importing.importer import ConverterError
from tests.fuzz import targets

_SECONDS_TO_HANG = 120


def attempt(target, seed):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        targets.ALL[target](random.Random(f"{target} {seed}"), Path(folder))


def search(target, seeds):
    """Prints a line for each seed. After a crash or a hang, the last line has the seed."""
    faulthandler.enable()
    for seed in seeds:
        print(target, seed, end=" ", flush=True)
        faulthandler.dump_traceback_later(_SECONDS_TO_HANG, exit=True, file=sys.stderr)
        try:
            attempt(target, seed)
            print("accepted")
        except ConverterError as error:
            print("FINDING", f"{_place(error.__cause__)} {error.__cause__!r:.200}")
        except jaxgraph.Error:
            print("refused")
        except Exception as error:
            print("FINDING", f"{_place(error)} {error!r:.200}")
    faulthandler.cancel_dump_traceback_later()


def _place(error):
    root = str(targets.TESTS.parent)
    frames = traceback.extract_tb(error.__traceback__)
    last = [f for f in frames if f.filename.startswith(root) and "site-packages" not in f.filename][
        -1
    ]
    return f"{Path(last.filename).relative_to(root)}:{last.lineno}"
