import numpy as np
import pytest
import torch

from demur.base.products import dot_products


@pytest.mark.parametrize("shape", [(24,), (1, 24), (70, 24), (3, 50, 24)])
def test_dot_products_are_those_of_numpy(shape):
    random = np.random.default_rng(0)
    vectors, others = (random.normal(size=one).astype(np.float32) for one in (shape, (90, 24)))
    found = dot_products(torch.from_numpy(vectors), torch.from_numpy(others))
    assert found.numpy() == pytest.approx(vectors @ others.T, abs=1e-4)
