"""Every way to name a store leads to the right place, and is as safe there as a plain folder."""

import errno
import json
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from sklearn.linear_model import Ridge
from zarr.storage import FsspecStore, MemoryStore

import dask_stability as dst
from dask_stability.store.backends import open_backend
from dask_stability.store.encoding import array_metadata
from dask_stability.study.plan import Field
from tests.helpers import audit, contents

pytestmark = pytest.mark.usefixtures("serial")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_extends(store, regression):
    audit(Ridge(), *regression, 5, store=store)
    audit(Ridge(), *regression, store=store)
    xr.testing.assert_equal(dst.open_predictions(store), audit(Ridge(), *regression))


def check_one_of_many_creates(store, keys="abcdefghij"):
    """Eight writers race for each key."""
    together = threading.Barrier(8)

    def create(key, data):
        backend = open_backend(store)
        together.wait()
        try:
            backend.create(key, data)
        except dst.StoreError as error:
            assert "Another process" in str(error)
            return None
        return data

    with ThreadPoolExecutor(8) as threads:
        for key in keys:
            won = threads.map(create, [key] * 8, [b"%d" % i for i in range(8)])
            assert list(filter(None, won)) == open_backend(store).get([key])


def check_works_after_a_fork(store):
    backend = open_backend(store)
    backend.put({"parent": b"1"})

    def child():
        for each in backend, open_backend(store):
            each.put({"child": b"2"})
            assert each.get(["parent", "child"]) == [b"1", b"2"]

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


@pytest.mark.parametrize(
    "store",
    [
        Path("memory://me:hunter2@bucket/run"),
        str(Path("memory://bucket/run")),
        Path("results") / "memory://bucket/run",
        Path("simplecache::memory://bucket/run"),
        Path("file:///run"),
        "file://elsewhere/run",
        "file://localhost.example/run",
    ],
)
def test_a_url_never_becomes_a_stray_folder(regression, tmp_path, store):
    with pytest.raises(dst.InputError, match="://") as caught:
        audit(Ridge(), *regression, store=store)
    assert not os.listdir(tmp_path) and "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "spell",
    [
        lambda path: f"file://localhost{path}",
        lambda path: path.as_uri(),
        lambda path: f"local://{path}",
        lambda path: f"simplecache::file://localhost{path}",
        lambda path: FsspecStore.from_url(f"file://{path}"),
    ],
)
def test_a_local_url_is_the_folder_and_shares_its_lock(regression, tmp_path, spell):
    path = tmp_path / "my run 12:30"
    check_extends(spell(path), regression)
    assert os.listdir(tmp_path) == [path.name]
    with open_backend(path).lock(), pytest.raises(dst.StoreError, match="Another process"):
        audit(Ridge(), *regression, 20, store=spell(path))


def test_a_folder_with_a_percent_sign_is_still_found(regression, tmp_path):
    audit(Ridge(), *regression, store="a%20b")
    assert dst.open_predictions(f"file://{tmp_path}/a%20b").sizes["refit"] == 12


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
@pytest.mark.parametrize("wrap", [str, FsspecStore.from_url])
def test_a_cache_never_serves_an_old_run(regression, tmp_path, cache, wrap):
    url = f"memory://{tmp_path.name}"
    check_extends(wrap(f"{cache}::{url}"), regression)
    audit(Ridge(), *regression, 20, store=url)
    assert dst.open_predictions(wrap(f"{cache}::{url}")).sizes["refit"] == 20


@pytest.mark.parametrize("name", [".DS_Store", "Thumbs.db", ".gitkeep", "lost+found/"])
def test_clutter_is_nobodys_work_and_stays(regression, name):
    Path("run").mkdir()
    (Path.mkdir if name.endswith("/") else Path.touch)(Path("run", name))
    check_extends("run", regression)
    assert Path("run", name).exists()


@pytest.mark.parametrize("name", ["run/.env", "run/lost+found/#12", "run/old/.DS_Store", ".keep"])
def test_other_hidden_files_are_somebodys(regression, tmp_path, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    with pytest.raises(dst.StoreError, match="not a dask_stability store"):
        audit(Ridge(), *regression, store=Path(name).parts[0])
    assert list(contents(tmp_path).values()) == [b"mine"]


def failing(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_run_warns_and_finishes(regression, monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", failing(code))
    with pytest.warns(dst.StabilityWarning, match="one run on it at a time"):
        check_extends("run", regression)
    audit(Ridge(), *regression, store="run")  # a call that only reads says nothing


@pytest.mark.parametrize("store", ["run", MemoryStore()])
def test_of_drivers_that_start_together_one_gets_the_store(store):
    check_one_of_many_creates(store)


def test_without_hard_links_a_key_is_still_created_once(monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    backend = open_backend("run")
    backend.create("key", b"first")
    with pytest.raises(dst.StoreError, match="Another process"):
        backend.create("key", b"second")
    assert backend.get(["key"]) == [b"first"] and os.listdir("run") == ["key"]


@pytest.mark.parametrize("scheme", ["memory", "file"])
def test_a_read_only_url_is_not_written(regression, tmp_path, scheme):
    url = f"{scheme}://{tmp_path}/run"
    audit(Ridge(), *regression, store=url)
    locked = FsspecStore.from_url(url, read_only=True)
    assert audit(Ridge(), *regression, store=locked).sizes["refit"] == 12
    with pytest.raises(dst.StoreError, match="read-only"):
        audit(Ridge(), *regression, 20, store=locked)


def test_a_prefix_is_part_of_the_path(regression, tmp_path):
    files = AsyncFileSystemWrapper(DirFileSystem(tmp_path), asynchronous=True)
    check_extends(FsspecStore(files, path="run"), regression)
    assert dst.open_predictions("run").sizes["refit"] == 12


class Strict(fsspec.AbstractFileSystem):
    """Local files, served as by SFTP: with no unknown options, and with folders to be made."""

    protocol, root_marker = "strict", "/"

    def __init__(self):
        super().__init__()

    def ls(self, path, detail=True, **options):
        return LocalFileSystem().ls(self._strip_protocol(path), detail=detail)

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    def _open(self, path, mode="rb", **options):
        return open(path, mode)


class Remembering(Strict):
    """It caches listings unless told not to, as S3 does."""

    protocol = "remembering"

    def __init__(self, **options):
        fsspec.AbstractFileSystem.__init__(self, **options)

    def ls(self, path, detail=True, **options):
        self.dircache[path] = found = self.dircache.get(path) or super().ls(path)
        return found if detail else [each["name"] for each in found]

    def invalidate_cache(self, path=None):
        self.dircache.clear()


for kind in Strict, Remembering:
    fsspec.register_implementation(kind.protocol, kind, clobber=True)


@pytest.mark.parametrize("cache", ["", "simplecache::"])
def test_a_file_system_gets_no_option_that_it_does_not_take(regression, tmp_path, cache):
    check_extends(f"{cache}strict://{tmp_path}/run", regression)
    assert dst.open_predictions("run").sizes["refit"] == 12


def test_listings_show_at_once_what_another_client_wrote(tmp_path):
    prefixed = AsyncFileSystemWrapper(DirFileSystem(tmp_path, Remembering()), asynchronous=True)
    stores = f"remembering://{tmp_path}/run", FsspecStore(prefixed, path="run")
    backends = [open_backend(store) for store in stores]
    for keys in ["a"], ["a", "b"]:
        open_backend("run").put({keys[-1]: b""})
        assert [sorted(backend.keys()) for backend in backends] == [keys, keys]


def test_threads_do_not_share_a_blocking_connection(tmp_path, monkeypatch):
    used, opener = [], Strict._open
    monkeypatch.setattr(Strict, "_open", lambda *a, **k: used.append(a[0]) or opener(*a, **k))
    backend = open_backend(f"strict://{tmp_path}")
    backend.put({"key": b"1"})
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(backend.get, ["key"]).result() == [b"1"]
    assert used[0] is not used[1]


def test_another_writer_may_make_each_folder_first(tmp_path, monkeypatch):
    def lose_a_race(self, path, exist_ok):
        for level in reversed([Path(path), *Path(path).parents]):
            if not level.exists():
                level.mkdir()
                raise OSError("Failure")

    monkeypatch.setattr(Strict, "makedirs", lose_a_race)
    open_backend(f"strict://{tmp_path}/run").put({"a/b/key": b"1"})
    assert Path("run/a/b/key").read_bytes() == b"1"


def test_a_backend_survives_pickling_and_forking(tmp_path):
    url = f"memory://{tmp_path.name}"
    check_works_after_a_fork(url)
    assert pickle.loads(pickle.dumps(open_backend(url))).get(["parent", "none"]) == [b"1", None]


@pytest.mark.parametrize("dtype", ["float64", "int16", "uint16", "bool", "object"])
def test_array_metadata_is_what_zarr_would_write(dtype):
    field, files = Field(("refit", "point"), (7, 3), dtype), {}
    expected = zarr.create_array(
        MemoryStore(),
        shape=field.shape,
        chunks=(2, 3),
        dtype=str if dtype == "object" else dtype,
        fill_value="" if dtype == "object" else np.dtype(dtype).type(field.fill),
        compressors=zarr.codecs.Crc32cCodec(),
        dimension_names=field.dims,
    )
    open_backend(MemoryStore(files)).put({"zarr.json": array_metadata(field, (2, 3))})
    found = zarr.open_array(MemoryStore(files), mode="r")
    assert json.dumps(found.metadata.to_dict()) == json.dumps(expected.metadata.to_dict())
