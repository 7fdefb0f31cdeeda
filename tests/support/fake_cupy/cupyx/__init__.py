from contextlib import contextmanager

from cupy.cuda import current


@contextmanager
def errstate(*, linalg):
    before, current.linalg = current.linalg, linalg
    try:
        yield
    finally:
        current.linalg = before
