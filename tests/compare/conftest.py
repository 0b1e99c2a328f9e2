import pytest

from stepwatch.experiments import compare


@pytest.fixture(autouse=True)
def on_shared_workers(monkeypatch, lend_workers):
    monkeypatch.setattr(compare, "Workers", lend_workers)
