import os
import re
from pathlib import Path

import pytest

from tests.support.training import only_alert


@pytest.fixture
def named(request, tmp_path):
    """The monitor's only alert is this check's, in time, and reads as pinned. UPDATE_MESSAGES=1 pins it anew."""

    def assert_named(monitor, by_step=3):
        check = request.path.stem.removeprefix("test_").replace("_", "-")
        finding = only_alert(monitor, check)
        assert finding.step <= by_step
        text = f"{finding.headline()}\n{finding.message}\nFix: {finding.fix}\n".replace(str(tmp_path), "")
        # Measured values differ in their last digits between processors.
        text = re.sub(
            r"\d+%|[\d,]+ times the|(?<=is )\d[\d.e+]+(?=,)", lambda m: re.sub(r"\d[\d,.e+]*", "N", m[0]), text
        )
        pinned = Path(__file__).parent / "messages" / f"{check}.{request.node.name.removeprefix('test_')}.txt"
        if os.environ.get("UPDATE_MESSAGES"):
            pinned.write_text(text)
        assert text == pinned.read_text()
        return finding

    return assert_named
