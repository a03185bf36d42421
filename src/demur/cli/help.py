"""A command's help, with its options in groups."""

from typing import Any

from typer.core import TyperCommand

from demur.base.keywords import DataKwargs

_EVERYDAY = "Options"
_MOST_IN_ONE_LIST = 20
# Whatever is not listed is an everyday option.
_GROUPS = {
    "How to read DATA": " ".join(DataKwargs.__annotations__),
    "Scores and thresholds": "score views max_error coverage wear folds near_copies",
    "The network": "backbone pretrained width size resize head",
    "Training a network": "epochs batch_size optimiser learning_rate weight_decay "
    "crops flips turns",
    "The papers' methods": "losses transforms augment puzzle puzzle_grid puzzle_label "
    "similarity_backbone similarity_size",
    "Speed": "precision compile capture cache",
    "Checkpoints and logs": "checkpoint resume log tensorboard",
}


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        groups = list(_GROUPS)[: None if len(parameters) > _MOST_IN_ONE_LIST else 1]
        group_of = {name: group for group in groups for name in _GROUPS[group].split()}
        sections: dict[str, list[Any]] = {title: [] for title in ("Arguments", _EVERYDAY, *groups)}
        for parameter in parameters:
            title = group_of.get(str(parameter.name), _EVERYDAY)
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                sections["Arguments" if is_argument else title].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
