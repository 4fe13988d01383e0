import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Add the end of the `server` fixture's log to the report of a test that failed."""
    report = yield
    if report.when == "call" and report.failed and "server" in item.funcargs:
        report.sections.append(("The server's log", item.funcargs["server"].log[-6000:]))
    return report
