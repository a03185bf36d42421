import numpy as np
import pytest

from demur import DemurError
from demur.datasets.checks import refuse_copied_classes
from demur.datasets.dataset import Dataset


def test_a_class_that_is_mostly_a_copy_of_another_is_refused():
    dataset = Dataset.of("set", [b""] * 9, ["cat"] * 6 + ["cat (2)"] * 3)
    refuse_copied_classes(dataset, np.array(list("abcdefaxy")))
    with pytest.raises(DemurError, match=r"2 of the 3 images of 'cat \(2\)' are copies"):
        refuse_copied_classes(dataset, np.array(list("abcdefaby")))
