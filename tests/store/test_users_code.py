"""A store resumes under the user's code only if that code would have made every stored refit."""

import importlib
import json
import shutil
import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

import dask_stability as dst
from dask_stability.study.disclosure import public
from dask_stability.study.plan import PYTHON
from dask_stability.study.users_code import fingerprints
from tests.data import released_functions
from tests.helpers import Probe, audit, contents, fits, resample

pytestmark = pytest.mark.usefixtures("serial")
X = np.random.default_rng(0).normal(size=(120, 4))
Y = X[:, 0] + np.random.default_rng(1).normal(size=120)

PROGRAM = """
import argparse, dataclasses, functools, logging, random, threading
import numpy as np, pandas as pd
from sklearn.base import BaseEstimator

SETTINGS, KINDS = {"least": 0.1}, {"kept": {"a", "b", "c"}}
ARGUMENTS = argparse.Namespace(power=2, n_refits=30)
WEIGHTS, TABLE = np.ones(3), pd.DataFrame({"site": ["north"]})
API_KEY, URL, UNUSED = "first", "https://me:first@models.invalid", 7
LOG, LOGGER, LOCK, RANDOM = [], logging.getLogger("fits"), threading.Lock(), random.Random()

@dataclasses.dataclass(slots=True)
class Limits:
    top: float = 9.5

LIMITS = Limits(top=8.5)

@functools.lru_cache
def cached(x, shift=0.25, *, scale=1.5):
    return (x + shift) * scale

def closure(cut):
    return lambda x: x > cut

is_large = closure(3.5)

class Base(BaseEstimator):
    floor = 0.75

    @property
    def ceiling(self):
        return LIMITS.top

class Model(Base):
    def fit(self, X, y):
        # here
        class Local:
            # within
            pass
        with LOCK:
            LOG.append(RANDOM.random())
        LOGGER.info("fit", API_KEY, URL)
        if X in {"p", "q", "r"} or X in KINDS["kept"]:
            return np.sum(WEIGHTS, axis=0), TABLE, is_large(ARGUMENTS.power)
        return [cached(x) for x in X if x > SETTINGS["least"]]
"""


def run(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names


def code_of(source):
    return fingerprints([run(source)["Model"]()])[0]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"least": 0.1', '"least": 0.104', "SETTINGS['least'] in Model.fit"),
        ('"b", "c"', '"b", "d"', "KINDS in Model.fit"),
        ("power=2", "power=3", "ARGUMENTS.power in Model.fit"),
        ("np.ones(3)", "np.ones(4)", "WEIGHTS in Model.fit"),
        ("north", "south", "TABLE in Model.fit"),
        ("top=8.5", "top=8.6", "LIMITS in Base.ceiling"),
        ("shift=0.25", "shift=0.5", "shift in cached"),
        ("scale=1.5", "scale=2.5", "scale in cached"),
        ("x + shift", "x - shift", "cached"),
        ("closure(3.5)", "closure(4.5)", "cut in <lambda>"),
        ("floor = 0.75", "floor = 0.5", "floor in Base"),
        ("x > SETTINGS", "x >= SETTINGS", "Model.fit"),
        ("np.sum", "np.max", "Model.fit"),
        ("axis=0", "dtype=0", "the text in Model.fit"),
        ('"q"', '"s"', "the text in Model.fit"),
    ],
)
def test_each_edit_is_seen_and_named(old, new, named):
    assert code_of(PROGRAM.replace(old, new)).changes(code_of(PROGRAM).digests) == [named]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\n\n# a comment\n"),
        ("# here", '"""A docstring."""'),
        ("# within", '"""A docstring."""'),
        ("    floor", '    """A docstring."""\n    floor'),
        ("first", "second"),
        ("n_refits=30", "n_refits=60"),
        (", 7", ", 8"),
        ("= [],", "= [0.5],"),
    ],
)
def test_what_changes_no_fit_changes_no_fingerprint(old, new):
    assert old in PROGRAM and code_of(PROGRAM.replace(old, new)) == code_of(PROGRAM)


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_any_process_and_file(tmp_path, monkeypatch):
    ending = (
        "import json; from dask_stability.study.users_code import fingerprints\n"
        "print(json.dumps(fingerprints([Model()])[0].digests))"
    )
    (tmp_path / "moved.py").write_text(PROGRAM + ending)
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    printed = subprocess.check_output([sys.executable, tmp_path / "moved.py"])
    assert json.loads(printed) == code_of(PROGRAM).digests


@pytest.mark.parametrize(
    "use",
    ["import their_limits as m\ndef fit(): m.cut()", "def fit():\n from their_limits import cut"],
)
def test_the_users_other_modules_are_followed(use, tmp_path, monkeypatch):
    (tmp_path / "their_limits.py").write_text("LEAST = [1]\ndef cut(): return LEAST[0]")
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("their_limits", None)
    fit = run(use)["fit"]
    [before] = fingerprints([fit])
    importlib.import_module("their_limits").LEAST[0] = 2
    assert fingerprints([fit])[0].changes(before.digests) == ["LEAST in cut"]
    del sys.modules["their_limits"]


def test_a_secret_leaves_no_more_than_it_does_as_a_parameter():
    [code] = fingerprints([run("DSN = 'HUSH'\nf = lambda: (DSN, 'HUSH too')")["f"]])
    assert public(Probe("HUSH"))["log"] == f"<str {code.digests['DSN in <lambda>']}>"
    assert {len(text) for name, text in code.digests.items() if name != PYTHON} == {4}


SELECTION = """
import numpy as np, dask_stability as dst
SETTINGS, n_fits = {"least": 0.1}, 0

def select(X, y):
    coef = np.linalg.lstsq(X, y)[0]
    return np.where(np.abs(coef) > SETTINGS["least"], coef, 0)

def counted(X, y):
    global n_fits
    n_fits += 1
    return select(X, y)

def noisy(X, y):
    return counted(X, y) + 0.5 * generator.random()

generator = np.random.default_rng()
models = {f.__name__: dst.FunctionModel(f, lambda c, X: X @ c) for f in (select, counted, noisy)}
"""


def bootstrap(model, n=30, **options):
    return audit(model, X, Y, n, resampling="bootstrap", **options)["bootstrap"].values


@pytest.mark.parametrize("least", [0.104, 0.100001])
def test_a_changed_setting_in_a_dict_is_refused(tmp_path, least):
    """A selection often gives the same original and last refit, while others change."""
    theirs = run(SELECTION)
    model, settings = theirs["models"]["select"], theirs["SETTINGS"]
    bootstrap(model, store=tmp_path / "store")
    settings["least"], before = least, contents(tmp_path)
    with pytest.raises(dst.StoreMismatchError, match=r"change to SETTINGS\['least'\] in select"):
        bootstrap(model, 40, store=tmp_path / "store")
    assert contents(tmp_path) == before
    settings |= {"least": 0.1, "unread": 1}
    assert_array_equal(bootstrap(model, 40, store=tmp_path / "store"), bootstrap(model, 40))


def odd_at(refit, value):
    """A function of a resample's outcomes that is ``value`` in one refit, and otherwise 1."""
    total, odd = Y[resample(refit, len(Y))].sum(), np.array(value)  # a number would be a setting
    return lambda y: odd if y.sum() == total else 1.0


class Scaled(Probe):
    def __init__(self, factor, log=None):
        super().__init__(log)
        self.factor = factor

    def fit(self, X, y):
        self.y_ = y
        return super().fit(X, y * self.factor(y))


def test_a_recorded_function_that_changes_in_one_refit_is_refused(tmp_path):
    def call(value):
        odd = odd_at(11, value)
        bootstrap(Scaled(odd_at(0, 1)), record={"odd": lambda m: odd(m.y_)}, store=tmp_path)

    call(2.0), call(2.0)
    with pytest.raises(dst.StoreMismatchError, match=r"refit 11 .* odd in <lambda>"):
        call(3.0)


def test_a_harmless_edit_replays_every_refit_once(tmp_path):
    log, counts = tmp_path / "log", []
    for value in 2, 2, 3, 3:
        bootstrap(Scaled(odd_at(99, value), log), store=tmp_path / "run")
        counts.append(len(fits(log)))
    assert counts == [1 + 30, 1 + 5, 1 + 30, 1 + 5]


def test_a_call_for_fewer_refits_does_not_vouch_for_the_rest(tmp_path):
    bootstrap(Scaled(odd_at(11, 2)), store=tmp_path)
    bootstrap(Scaled(odd_at(11, 3)), 8, store=tmp_path)
    with pytest.raises(dst.StoreMismatchError, match="refit 11 "):
        bootstrap(Scaled(odd_at(11, 3)), store=tmp_path)
    assert len(bootstrap(Scaled(odd_at(11, 2)), store=tmp_path)) == 30


def test_code_that_keeps_count_resumes(tmp_path):
    models = run(SELECTION)["models"]
    bootstrap(models["counted"], 6, store=tmp_path)
    assert_array_equal(
        bootstrap(models["counted"], 9, store=tmp_path), bootstrap(models["select"], 9)
    )


def test_a_model_that_no_replay_can_check_resumes_unless_it_was_edited(tmp_path, monkeypatch):
    model, edited = (run(s)["models"]["noisy"] for s in (SELECTION, SELECTION.replace(".5", ".6")))
    bootstrap(model, 4, store=tmp_path)
    with pytest.warns(dst.StabilityWarning, match="each time .* n_fits in counted"):
        bootstrap(model, 6, store=tmp_path)
    with pytest.raises(dst.StoreMismatchError, match="change to noisy"):
        bootstrap(edited, 6, store=tmp_path)
    monkeypatch.setattr("dask_stability.study.users_code._PYTHON_VERSION", "4.0")
    with pytest.warns(dst.StabilityWarning, match="version of Python"):
        bootstrap(edited, 6, store=tmp_path)


@pytest.mark.parametrize(
    "holder",
    [
        "types.SimpleNamespace(lambda_={})",
        "collections.ChainMap({{'cut': {}}})",
        "collections.UserDict(cut={})",
        "functools.singledispatch(abs); held.register(int, lambda x: {})",
    ],
)
def test_a_setting_is_seen_in_whatever_holds_it(holder):
    def digests(cut):
        source = f"import collections, functools, types\nheld = {holder.format(cut)}\n"
        [code] = fingerprints([run(source + "def fit():\n    return print(held)")["fit"]])
        return code.digests

    assert digests(0.24) == digests(0.24) != digests(0.243)


def test_a_start_time_is_no_setting(tmp_path):
    source = SELECTION.replace("    return select(X, y)", "    str(START)\n    return select(X, y)")
    for n_refits, start in (4, 1.8e9 + 0.25), (6, 1.8e9 + 60.5):
        model = run(f"START = {start}\n{source}")["models"]["counted"]
        assert len(bootstrap(model, n_refits, store=tmp_path)) == n_refits


def test_any_edit_that_no_replay_can_check_is_refused(tmp_path):
    source = SELECTION.replace("0.5 * generator", "max(OPTIONS.values()) * generator")
    bootstrap(run(f"OPTIONS = dict(depth=1)\n{source}")["models"]["noisy"], 4, store=tmp_path)
    with pytest.raises(dst.StoreMismatchError, match="OPTIONS in noisy"):
        bootstrap(run(f"OPTIONS = dict(depth=2)\n{source}")["models"]["noisy"], 4, store=tmp_path)


def test_a_factory_does_not_vouch_for_a_fitted_object_that_it_wraps():
    class Total:
        seen = 0

        def fit(self, X, y):
            self.seen += y.mean()

    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def fit(self, X, y):
            self.inner.fit(X, y)

        def predict(self, X):
            return np.full(len(X), self.inner.seen)

    fitted = Total()
    fitted.fit(X, Y)
    assert bootstrap(lambda: Wrapper(Total()), 2)[0, 0] == pytest.approx(
        Y[resample(0, len(Y))].mean()
    )
    with pytest.raises(dst.InputError, match="fitted already"):
        bootstrap(lambda: Wrapper(fitted), 2)


def test_another_version_of_a_functions_library_resumes_if_fits_replay(tmp_path, monkeypatch):
    library = ModuleType("their_booster")
    vars(library).update(__file__="/site-packages/their_booster.py", __version__="1.0", gain=1)
    monkeypatch.setitem(sys.modules, "their_booster", library)
    model = Scaled(lambda y: library.gain)
    bootstrap(model, 4, store=tmp_path)
    library.__version__, library.gain = "2.0", 2
    with pytest.raises(dst.StoreMismatchError, match=r"their_booster was 1.0, is 2.0"):
        bootstrap(model, 6, store=tmp_path)
    library.gain = 1
    bootstrap(model, 6, store=tmp_path)
    assert "their_booster 1.0 and 2.0" in dst.open_predictions(tmp_path).versions


def test_a_model_with_no_code_of_the_users_has_no_digests():
    [code] = fingerprints([Ridge()])
    assert not code.digests and "sklearn" in code.libraries


@pytest.mark.parametrize("name", released_functions.CALLS)
def test_a_released_store_of_functions_resumes_once_all_its_refits_replay(
    name, tmp_path, monkeypatch
):
    shutil.unpack_archive(released_functions.ARCHIVE, tmp_path)
    store, call = tmp_path / name, released_functions.CALLS[name]
    if f"scikit-learn {sklearn.__version__}," not in dst.open_predictions(store).versions:
        pytest.skip("Another scikit-learn has other parameters.")
    with monkeypatch.context() as changed:
        changed.setitem(released_functions.SETTINGS, "least", 0.12)
        with pytest.raises(dst.StoreMismatchError, match="no longer gives"):
            call(14, store=store, resampling="bootstrap")
    for n_refits in 14, 16:
        call(n_refits, store=store, resampling="bootstrap")
    expected = call(16, resampling="bootstrap")
    assert_allclose(dst.open_predictions(store)["bootstrap"], expected["bootstrap"])
