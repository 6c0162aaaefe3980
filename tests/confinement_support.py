"""What the tests of `enforce.devices` share."""

import pytest

from rverify.local.confine.namespaces import ConfinementError
from rverify.local.confine.plan import require_namespaces


def skip_without_namespaces():
    try:
        require_namespaces()
    except ConfinementError as error:
        pytest.skip(str(error))
