"""A pytest plugin that writes each outcome as it arrives, so that a run that is cut short keeps them."""

import json
import os
from collections.abc import Sequence

import pytest


def _write(name: str, outcome: str, text: str = "") -> None:
    if not os.environ.get("PYTEST_XDIST_WORKER"):  # workers send their reports to the main process
        with open(os.environ["GPU_CHECK_OUTCOMES"], "a") as file:
            print(json.dumps([name, outcome, text]), file=file)


def _write_report(report: pytest.TestReport | pytest.CollectReport) -> None:
    text = report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else report.longreprtext
    _write(report.nodeid, report.outcome, text)


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        _write(item.nodeid, "waiting")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids: Sequence[str]) -> None:
    for name in ids:
        _write(name, "waiting")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _write_report(report)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _write_report(report)
