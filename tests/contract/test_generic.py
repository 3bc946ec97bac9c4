"""The contract again, on Llama with `executor="generic"`."""

import pytest

from tests.contract import test_changes, test_dropin

pytestmark = [pytest.mark.usefixtures("generic_only"), test_dropin.pytestmark]
for module in (test_dropin, test_changes):
    globals().update((name, x) for name, x in vars(module).items() if name.startswith("test_"))


@pytest.fixture
def pair(generic_only):
    return test_dropin.build_pair()
