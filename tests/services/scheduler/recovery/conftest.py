import pytest

from support.rollback_bench import RollbackBench


@pytest.fixture
def head():
    """A head with one host of one GPU, which is named box."""
    head = RollbackBench()
    head.add_host("box")
    return head
