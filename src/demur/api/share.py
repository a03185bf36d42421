"""A copy of a model that is fit to hand over."""

from dataclasses import replace

from demur.base.files import PathLike
from demur.base.host import sparing_the_host
from demur.fitting.fingerprints import with_fingerprints
from demur.model.model import Model, as_model
from demur.model.sources import recalled


@sparing_the_host()
def share(model: Model | PathLike) -> Model:
    """A Model whose file shows no picture, file name or folder name, only the names of its classes.

    It gives the same answers, and can still be calibrated and used for `review`. Only a model that
    was trained with `pictures`, or by demur 0.1, needs this.
    """
    model = as_model(model)
    state = with_fingerprints(recalled(model.state))
    record = {**state.record, "options": {**state.record["options"], "pictures": False}}
    if "taught" in record:
        record["taught"] = {**record["taught"], "forgotten": []}
    examples = state.examples and replace(state.examples, pictures=())
    shared = Model(replace(state, is_private=True, record=record, examples=examples))
    shared.bf16 = model.bf16
    return shared
