"""Every public name has a full NumPy docstring. The quick tests run its example."""

import doctest
import inspect

import pytest

import dask_stability as dst
from dask_stability import ensemble_cv

pytestmark = pytest.mark.slow  # numpydoc comes with the dev extra only

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (dst, ensemble_cv)
    for name in module.__all__
    if callable(getattr(module, name))
}
IGNORED = {
    "ES01": "a summary line may say it all",
    "SA01": "See Also is only for names that are easily confused",
    "EX01": "the test of examples is stricter, and spares exceptions",
}


def is_exception(value):
    return inspect.isclass(value) and issubclass(value, Exception)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_passes_numpydocs_validation(name):
    from numpydoc.validate import validate

    errors = validate(name)["errors"]
    assert [f"{code}: {message}" for code, message in errors if code not in IGNORED] == []


@pytest.mark.parametrize("name", [name for name in PUBLIC if not is_exception(PUBLIC[name])])
def test_a_docstring_has_an_example_that_uses_its_subject(name):
    from numpydoc.docscrape import NumpyDocString

    section = "\n".join(NumpyDocString(PUBLIC[name].__doc__)["Examples"])
    examples = doctest.DocTestParser().get_examples(section)
    code = "".join(example.source for example in examples if not example.options.get(doctest.SKIP))
    assert f"{name.rpartition('.')[2]}(" in code
