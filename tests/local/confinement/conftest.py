"""Hosts with a made-up /dev, for the tests of `enforce.devices`."""

import pytest
from confinement_support import AS_A_USER, CONTROL_FILES, Host


@pytest.fixture
def prefix():
    return AS_A_USER


@pytest.fixture
def host(hardware, tmp_path, prefix):
    host = Host(tmp_path)
    host.prefix = prefix
    yield host
    host.kill()


@pytest.fixture
def nvidia(host, hardware):
    """Three NVIDIA cards, whose minors are 7, 6 and 5, under a policy that confines."""
    hardware.nvidia(3)
    host.add_devices("nvidia7", "nvidia6", "nvidia5", *CONTROL_FILES)
    host.init()
    return host
