import numpy as np

from demur.fitting.strays import are_strays


def test_of_the_last_images_those_far_out_are_strays_unless_all_score_high():
    # The median is about 1.5 and the 85th percentile 1.9, so the fence lies near 3.
    scores, looks = np.append(np.linspace(1, 2, 47), [9, 1.5, 9]), np.eye(50)
    assert are_strays(scores, looks).nonzero()[0].tolist() == [47, 49]
    assert are_strays(scores, looks[-2:]).tolist() == [False, True]
    assert are_strays(scores, looks[-1:]).tolist() == [False]
