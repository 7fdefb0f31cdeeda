import pytest

from jobs.test_jobs import *

pytestmark = pytest.mark.slow

# These are about the server's own GPU and memory. `test_placement.py` has the workers'.
del test_a_job_on_a_gpu  # noqa: F821
del test_items_that_fit_only_singly_take_turns_and_one_that_never_fits_fails  # noqa: F821
