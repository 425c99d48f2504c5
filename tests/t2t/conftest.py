import itertools
import sys
import textwrap
from pathlib import Path

import pytest

from tfmgpu import registry
from tfmgpu.data.text.lines import say_once
from tfmgpu.t2t import provide_import_names

_NUMBERS = itertools.count()


@pytest.fixture(autouse=True)
def fresh_names(monkeypatch):
    """Keep what a test registers, imports and has been told from the tests after it."""
    provide_import_names()
    for table in (registry._problems, registry._hparams_sets):
        table.names()
        monkeypatch.setattr(table, "_entries", dict(table._entries))
    for name in [name for name in sys.modules if name.startswith("enit")]:
        del sys.modules[name]
    say_once.cache_clear()


@pytest.fixture
def user_folder(tmp_path, monkeypatch):
    """Work in an empty folder, and write a user's package there from its code."""
    monkeypatch.chdir(tmp_path)

    def write(*code):
        folder = Path(f"mine_{next(_NUMBERS)}")
        folder.mkdir()
        (folder / "__init__.py").write_text("from . import code_of_mine\n")
        (folder / "code_of_mine.py").write_text("\n".join(map(textwrap.dedent, code)))
        return str(folder)

    return write
