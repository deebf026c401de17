import importlib.metadata

import pytest

from helpers import edit_json


@pytest.fixture
def stored(stored):
    """The copy's lock file pins the installed packages, since it would rightly refuse every run after an upgrade."""

    def pin_installed(lock):
        versions = lock["models"]["./model"]["oracle"]
        versions |= {name: importlib.metadata.version(name).partition("+")[0] for name in versions}

    edit_json(stored / "parity.lock", pin_installed)
    return stored
