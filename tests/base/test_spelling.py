import pytest

from demur import DemurError
from demur.base.spelling import speaking_of_flags


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("Add --one-class, or --no-turns.", "Add one_class=True, or turns=False."),
        ("Lower --batch-size or --size.", "Lower batch_size= or size=."),
        ("Use --recipe scratch (--device cpu).", 'Use recipe="scratch" (device="cpu").'),
        ("--false-alarm 0.1 or --encoding cp1252.", 'false_alarm=0.1 or encoding="cp1252".'),
        ('--label-column NAME, --group-column "".', 'label_column=NAME, group_column="".'),
        ("--layout splits/table to go on", 'layout="splits/table" to go on'),
        ("--split-column set, --path-column and more", 'split_column="set", path_column= and more'),
        ("--one-class takes a folder.", "one_class=True takes a folder."),
        ("Run `demur review --sort out` with --json.", None),
        ("The class '--size' in a--size or my --size/a.png or b --seed.png", None),
    ],
)
def test_each_caller_reads_its_own_spelling(flags, arguments):
    error = DemurError(flags)
    assert str(error) == (arguments or flags)
    with speaking_of_flags():
        assert str(error) == flags
