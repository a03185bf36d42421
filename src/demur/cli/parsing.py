"""What every command checks of its arguments."""

from typing import Any

from demur.base.errors import DemurError
from demur.cli.help import GroupedHelp

_TAKE_ONE_SET = ("outliers", "known", "fit", "check_on")


class Command(GroupedHelp):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of an option that is given twice the last counts, which would drop images unsaid."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for one in given:
            if one.name in _TAKE_ONE_SET and given.count(one) > 1:
                raise DemurError(
                    f"{one.opts[0]} takes one set. Put them, or links to them, into one folder."
                )
        return super().parse_args(ctx, args)
