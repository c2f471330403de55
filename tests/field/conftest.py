import pytest

from tests.support.training import alerts, only_alert


@pytest.fixture(params=[True, False], ids=["broken", "fixed"])
def broken(request):
    return request.param


@pytest.fixture
def diagnosed(broken):
    """The broken run has one alert, of this check and in time. Its fixed twin has none."""

    def assert_diagnosed(monitor, check, by_step=3, saying=""):
        if broken:
            finding = only_alert(monitor, check)
            assert finding.step <= by_step
            assert saying in finding.message
        else:
            assert not alerts(monitor)

    return assert_diagnosed


@pytest.fixture
def noted(broken):
    """For a fault that a sound run can look like: an info in the broken run alone, and no alert in either."""

    def assert_noted(monitor, check, saying):
        assert not alerts(monitor)
        assert any(finding.check == check and saying in finding.message for finding in monitor.findings) == broken

    return assert_noted
