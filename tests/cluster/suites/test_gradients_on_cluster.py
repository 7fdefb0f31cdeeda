import pytest

from remote.test_gradients import *
from remote.test_programs import *

pytestmark = pytest.mark.slow

# A value that is on a worker takes a second round trip to fetch.
del test_later_runs_send_only_ids  # noqa: F821
