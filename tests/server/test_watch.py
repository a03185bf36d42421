import numpy as np

from demur.server.watch import LEVEL, DriftAlarm


def readings(stream, usual=0.05):
    alarm = DriftAlarm(usual)
    return np.array([alarm.see(bool(one)) or alarm.is_raised for one in stream])


def test_an_alarm_read_after_every_image_is_seldom_false():
    streams = np.random.default_rng(0).random((200, 1000)) < 0.05
    assert np.mean([readings(stream).any() for stream in streams]) <= LEVEL


def test_its_stake_is_fair():
    """At the usual rate the mean over every outcome is what has been put in so far."""
    mean = 0
    for stream in np.ndindex(*[2] * 6):
        alarm = DriftAlarm(0.2)
        for one in stream:
            alarm.see(bool(one))
        mean += 0.2 ** sum(stream) * 0.8 ** (6 - sum(stream)) * alarm.evidence
    assert np.isclose(mean, 1 - 7**-0.25)


def test_a_change_after_a_long_calm_is_seen_soon_and_the_alarm_clears():
    rates = np.repeat([0.05, 0.3, 0.05], [20_000, 150, 3000])
    raised = readings(np.random.default_rng(1).random(len(rates)) < rates)
    assert not raised[:20_000].any() and raised[20_149] and not raised[-1]
