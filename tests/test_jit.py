"""Compiled code never comes from a stale or damaged cache, and needs no cache to run."""

import ast
import os
import random
import shutil
import subprocess
import sys
from collections import namedtuple
from importlib.util import find_spec
from pathlib import Path

import numba
import pytest

import dask_stability
from dask_stability.jit import compiled
from dask_stability.jit.cache import sources

PACKAGE = Path(dask_stability.__file__).parent


def test_every_import_that_compiled_code_can_reach_is_followed():
    users = [path for path in PACKAGE.rglob("*.py") if b"jit import" in path.read_bytes()]
    assert users
    for path in set().union(*map(sources, users)):
        followed = sources(path)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                assert not any(one.name.startswith("dask_stability") for one in node.names), path
            if not isinstance(node, ast.ImportFrom):
                continue
            assert node.level == 0, path
            if node.module.startswith("dask_stability"):
                origin = find_spec(node.module)
                for one in node.names:
                    is_package = origin.submodule_search_locations
                    inner = is_package and find_spec(f"{node.module}.{one.name}")
                    assert Path((inner or origin).origin) in followed, path


def test_code_runs_where_no_cache_can_be_written(monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    doubled = compiled(lambda x: 2 * x)
    assert doubled(3) == 6
    assert doubled.stats.cache_path is None


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "numba"))
    return tmp_path / "numba"


def files_in(folder):
    found = [path for path in folder.rglob("*") if path.is_file()]
    assert found
    return found


def new_doubler():
    """The same function each time, which knows only what is on disk, as in a new process."""
    return compiled(lambda x: 2 * x)


def is_loaded(number):
    doubled = new_doubler()
    assert doubled(number) == 2 * number
    return bool(doubled.stats.cache_hits)


def zero_the_machine_code(data):
    """This leaves a sound pickle, whose code would crash the process."""
    start = data.index(b"\x7fELF") + 64 if sys.platform == "linux" else len(data) // 4
    return data[:start] + bytes(512) + data[start + 512 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: random.Random(0).randbytes(len(data)),
        zero_the_machine_code,
    ],
)
def test_a_damaged_cache_costs_one_compile(cache, damage):
    assert [is_loaded(3), is_loaded(3)] == [False, True]
    for path in files_in(cache):
        path.write_bytes(damage(path.read_bytes()))
    assert [is_loaded(3), is_loaded(3)] == [False, True]


def test_code_for_another_signature_is_never_run(cache):
    assert not is_loaded(3) and not is_loaded(0.25)
    first, second = files_in(cache)
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    assert not is_loaded(3) and not is_loaded(0.25)


def test_tuples_whose_types_print_alike_are_told_apart(cache):
    for fields, expected in ("a b", 1), ("b a", 2):
        assert compiled(lambda pair: pair.a)(namedtuple("Pair", fields)(1, 2)) == expected


def test_code_runs_when_the_cache_is_lost_after_import(cache):
    doubled = new_doubler()
    shutil.rmtree(cache)
    cache.touch()  # unlike a read-only folder, this stops root too
    assert doubled(3) == 6


def test_errors_of_the_code_itself_are_raised(cache):
    def fail(x):
        raise OSError("its own")

    with pytest.raises(OSError, match="its own"):
        compiled(fail)(1)
    with pytest.raises(numba.TypingError, match="missing"):
        compiled(lambda x: x.missing)(1)


def python(code, folder, **environment):
    command, env = (sys.executable, "-B", "-c", code), os.environ | environment
    return subprocess.check_output(command, cwd=folder, env=env, text=True).strip()


@pytest.mark.slow
def test_each_processor_has_its_own_file(tmp_path):
    (tmp_path / "entry.py").write_text(
        "from dask_stability.jit import compiled\n@compiled\ndef f(): return 1"
    )
    code = "from entry import f; f(); print(len(f.stats.cache_hits))"
    generic = {"NUMBA_CPU_NAME": "generic"}
    processors = {}, generic, generic | {"NUMBA_CPU_FEATURES": "-fma"}
    for hits in "01":
        for processor in processors:
            assert python(code, tmp_path, NUMBA_CACHE_DIR="numba", **processor) == hits
    assert len(files_in(tmp_path / "numba")) == len(processors)


#: Prints the engine, a figure from compiled reducers, and whether anything had to be compiled.
AUDIT = """
import numpy as np, dask_stability as dst
from numba.core.event import install_recorder
from sklearn.linear_model import Ridge
X = np.random.default_rng(0).normal(size=(80, 3))
with install_recorder("numba:compile") as compiles:
    audit = dst.bootstrap_predictions(Ridge(), X, X[:, 0], n_bootstrap=5, random_state=0)
    summary = dst.summarize(audit).compute()
print(audit.attrs["engine"], float(summary["pairwise_mean"]), bool(compiles.buffer))
"""
FULL_QUOTA = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
"""


@pytest.mark.slow
def test_an_audit_outlasts_a_full_quota_and_the_files_that_it_cut_short(tmp_path):
    full, mended, warm = (
        python(code, tmp_path, NUMBA_CACHE_DIR="numba").split()
        for code in (FULL_QUOTA + AUDIT, AUDIT, AUDIT)
    )
    assert full == mended == ["linear", warm[1], "True"]
    assert warm == ["linear", warm[1], "False"]


@pytest.mark.slow
def test_the_cache_is_used_until_any_file_that_is_compiled_in_changes(tmp_path):
    package = tmp_path / "dask_stability"
    shutil.copytree(PACKAGE / "jit", package / "jit", ignore=shutil.ignore_patterns("__pycache__"))
    start = "from dask_stability.jit import compiled, inlined\n"
    files = {
        "__init__": "",
        "far": "STEP = 1\n",
        "near": start + "from dask_stability import far\n@inlined\ndef step(): return far.STEP\n",
        "entry": start + "from dask_stability.near import step\n@compiled\ndef f(): return step()",
    }
    for name, text in files.items():
        (package / f"{name}.py").write_text(text)

    def result_and_hits():
        code = "from dask_stability.entry import f; print(f(), len(f.stats.cache_hits))"
        return python(code, tmp_path, PYTHONPATH=str(tmp_path))

    assert result_and_hits() == "1 0"
    (package / "unrelated.py").write_text("STEP = 3\n")
    assert result_and_hits() == "1 1"
    (package / "far.py").write_text("STEP = 2\n")
    assert result_and_hits() == "2 0"
    with (package / "jit/__init__.py").open("a") as file:
        file.write("# edited\n")
    assert result_and_hits() == "2 0"
