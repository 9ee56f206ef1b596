"""`help` and notebooks evaluate annotations, which fails for a name that only mypy imports."""

import inspect

import pytest

import reshelve

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", ["History", "Job", "Mapping", "Run"])
def test_public_methods_have_signatures(name):
    methods = inspect.getmembers(getattr(reshelve, name), inspect.isfunction)
    signatures = [inspect.signature(method) for key, method in methods if not key.startswith("_")]
    assert signatures
