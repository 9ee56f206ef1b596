import os

import pytest
from hypothesis import HealthCheck, Phase, settings

from fixtures.support import Share

pytest_plugins = ["fixtures.server_fixtures"]

# Deterministic examples by default. HYPOTHESIS_PROFILE=explore runs more, at random.
_COMMON_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile(
    "quick", max_examples=12, derandomize=True, phases=[Phase.generate], **_COMMON_SETTINGS
)
settings.register_profile("explore", max_examples=150, **_COMMON_SETTINGS)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def _isolated_history(tmp_path, monkeypatch):
    monkeypatch.setenv("RESHELVE_HISTORY", str(tmp_path / "history"))


@pytest.fixture
def share(tmp_path):
    return Share(tmp_path)
