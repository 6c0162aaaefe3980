import pytest
from flux_support import starter

from rverify import FluxInstance


@pytest.fixture
def start(flux_instance):
    if FluxInstance.missing():
        pytest.skip(FluxInstance.missing())
    return starter(flux_instance)
