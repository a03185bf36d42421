import weakref

import pytest
import torch

from demur.base.concat import joined


@pytest.mark.parametrize("size", [1, 3, 10, 64])
def test_it_is_the_concatenation_of_each_column(size):
    columns = torch.randn(10, 2, 3), torch.arange(10)
    found = joined(zip(*(column.split(size) for column in columns), strict=True), 10)
    assert [one.dtype for one in found] == [torch.float32, torch.int64]
    assert all(map(torch.equal, found, columns))


def test_earlier_batches_are_let_go():
    alive = weakref.WeakSet()

    def batch():
        assert len(alive) <= 1
        alive.add(part := torch.ones(1))
        return [part]

    assert joined((batch() for _ in range(5)), 5)[0].sum() == 5


def test_rows_that_never_came_are_not_passed_off_as_results():
    with pytest.raises(ValueError, match="3 rows came, not 4"):
        joined([[torch.ones(3)]], 4)
