"""What a version of Triton outside the tested ones gets. The tested ones run the other files."""

import runpy
import warnings

import pytest
import triton

from attncc import triton_versions


def imported_with(version, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    return runpy.run_path(triton_versions.__file__)


def test_a_newer_version_warns_and_is_taken_for_the_newest(monkeypatch):
    with pytest.warns(UserWarning, match=r"tested with Triton 3\.6 to 3\.9, and Triton 3\.10\.0 is untested"):
        assert imported_with("3.10.0", monkeypatch)["REINTERPRET"] == "reinterpret"


def test_an_older_version_is_refused(monkeypatch):
    with pytest.raises(ImportError, match=r"cannot work with 3\.5\.1: upgrade PyTorch"):
        imported_with("3.5.1", monkeypatch)


@pytest.mark.parametrize("version", ["3.6.0", "3.7.1+git1a2b3c", "3.9.0rc1"])
def test_a_tested_version_is_silent(version, monkeypatch):
    with warnings.catch_warnings(action="error"):
        assert imported_with(version, monkeypatch)["VERSION"] == (3, int(version[2]))
