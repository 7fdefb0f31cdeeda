import pytest

from ops import test_op_table
from ops.test_op_table import *

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fewer_dtypes(request, monkeypatch):
    """A task takes 25 ms. The rows take turns, so every dtype still travels in many of them."""
    if request.config.getoption("--every-dtype"):
        return
    values, gradients = test_op_table.dtypes_of, test_op_table.gradient_dtypes

    def in_turn(row):
        dtypes = values(row)
        turn = next(index for index, each in enumerate(test_op_table.TABLE) if each is row)
        return {dtypes[turn % len(dtypes)], dtypes[-1]}

    def one(row):
        return [test_op_table.REAL] if test_op_table.REAL in gradients(row) else gradients(row)[-1:]

    monkeypatch.setattr(test_op_table, "dtypes_of", in_turn)
    monkeypatch.setattr(test_op_table, "gradient_dtypes", one)
