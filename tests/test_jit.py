"""Compiled code is never taken from a cache that an edit has made stale."""

import ast
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numba
import pytest

import dask_stability
from dask_stability.jit import compiled
from dask_stability.jit.sources import sources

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
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = sys.executable, "-B", "-c", code
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip()

    assert result_and_hits() == "1 0"
    (package / "unrelated.py").write_text("STEP = 3\n")
    assert result_and_hits() == "1 1"
    (package / "far.py").write_text("STEP = 2\n")
    assert result_and_hits() == "2 0"
    with (package / "jit/decorators.py").open("a") as file:
        file.write("# edited\n")
    assert result_and_hits() == "2 0"
