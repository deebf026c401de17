import itertools
import os
import shutil
from pathlib import Path

import pytest

import forked

ROOT = Path(__file__).parent.parent
os.environ["PYTHONPATH"] = os.pathsep.join(str(ROOT / folder) for folder in ("python", "tools", "tests"))
# Two test workers share two cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def parity(tmp_path):
    """Runs the command in the test's own folder. A command that writes a report gets a new folder for it."""
    numbers = itertools.count()

    def call(*words, **options):
        if words[0] in ("run", "hunt", "compare", "gate", "weights") and "--out" not in words:
            words = (*words, "--out", tmp_path / f"out{next(numbers)}")
        return forked.run(*words, "--threads", 1, **{"cwd": tmp_path, **options})

    return call


@pytest.fixture
def own_cache(tmp_path):
    """An environment with no qualification on record. It shares the compiled programs, to save time."""
    programs = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "parity/programs"
    programs.mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache/parity").mkdir(parents=True)
    (tmp_path / "cache/parity/programs").symlink_to(programs)
    return {"XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.fixture(scope="session")
def shared_checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("fixtures")

    def folder(family, geometry="shallow"):
        path = root / f"{family}-{geometry}"
        if not path.exists():
            assert forked.run("fixture", "--family", family, "--geometry", geometry, "--out", path).code == 0
        return path

    return folder


@pytest.fixture
def checkpoint(shared_checkpoint, tmp_path):
    """A copy of a shallow fixture, which the test may change."""
    return lambda family, name="model": Path(shutil.copytree(shared_checkpoint(family), tmp_path / name))


@pytest.fixture
def stored(tmp_path):
    """A copy of what the first release stored, in the folder where the `parity` fixture runs."""
    return Path(shutil.copytree(ROOT / "tests/released/v1", tmp_path, dirs_exist_ok=True))


@pytest.fixture(scope="session")
def seeded(shared_checkpoint, tmp_path_factory):
    """A small checkpoint of any model type, which other runtimes can load. Tests must not change it."""
    root = tmp_path_factory.mktemp("seeded")

    def folder(model_type, **settings):
        from runtimes.seeded import save_seeded

        path = root / "-".join([model_type, *(f"{key}={value}" for key, value in settings.items())])
        return path if path.exists() else save_seeded(path, model_type, shared_checkpoint("llama"), **settings)

    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a seeded model that parity has no family for."""
    import tracing

    root = tmp_path_factory.mktemp("tiny")
    return lambda name: root / name if (root / name).exists() else tracing.save_tiny(name, root / name)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The folder of one of the sweep's architectures."""
    import sweep

    root = tmp_path_factory.mktemp("sweep")

    def folder(name):
        if not (root / name).exists():
            sweep.save_checkpoint(sweep.ARCHITECTURES[name], root / name, seed=3)
        return root / name

    return folder


@pytest.fixture
def judge_trace(parity, tmp_path):
    """Judges a recorder, or a dict of tensors, with a map if its text is given."""
    import tracing

    def call(folder, trace, *words, map=None):
        path = tmp_path / "judged.safetensors"
        tracing.write_trace(trace, path) if isinstance(trace, dict) else trace.save(path)
        if map is not None:
            (tmp_path / "map.toml").write_text(map)
            words = (*words, "--map", "map.toml")
        return parity("run", "--model", folder, "--trace", path, *words)

    return call


@pytest.fixture(scope="session")
def llama_cpp():
    """The build in LLAMA_CPP, or else the one that `./dev llama-cpp` installs."""
    folder = Path(os.environ.get("LLAMA_CPP") or ROOT / "target/llama.cpp")
    if not (folder / "include/llama.h").exists():
        pytest.skip("llama.cpp is not installed: `./dev llama-cpp` does that, and needs micromamba")
    return folder
