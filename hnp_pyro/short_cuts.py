"""Short cuts that are safe only in the package's own training step, where it is known what reads the results."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ALLOWED = ContextVar("short_cuts_allowed", default=False)


@contextmanager
def allowed() -> Iterator[None]:
    """For an `SVI` step whose optimiser already holds the weights, and that needs gradients for nothing else."""
    token = ALLOWED.set(True)
    try:
        yield
    finally:
        ALLOWED.reset(token)
