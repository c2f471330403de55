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
