import os

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _unskipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _unskipped((yield))


def _unskipped(report):
    """In CI nothing may be missing, so any skip is a failure."""
    if report.skipped and os.environ.get("TRACEMILL_SKIP_NOTHING"):
        report.outcome, report.longrepr = "failed", f"skipped under TRACEMILL_SKIP_NOTHING: {report.longrepr}"
    return report
