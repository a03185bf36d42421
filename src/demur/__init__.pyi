# The public names. Type checkers read this list, and so does `__init__.py`.

from demur.api.audit import audit as audit
from demur.api.calibrate import calibrate as calibrate
from demur.api.compare import compare as compare
from demur.api.crops import crops as crops
from demur.api.estimator import DemurClassifier as DemurClassifier
from demur.api.evaluate import evaluate as evaluate
from demur.api.label import next_to_label as next_to_label
from demur.api.load import load as load
from demur.api.review import review as review
from demur.api.share import share as share
from demur.api.teach import teach as teach
from demur.api.train import train as train
from demur.api.wrap import wrap as wrap
from demur.augment.fixed_views import View as View
from demur.augment.puzzle_shuffle import PuzzleShuffle as PuzzleShuffle
from demur.base.errors import DemurError as DemurError
from demur.base.keywords import DataKwargs as DataKwargs
from demur.base.keywords import TrainKwargs as TrainKwargs
from demur.features.outputs import Needs as Needs
from demur.features.outputs import Outputs as Outputs
from demur.metrics.records import Figures as Figures
from demur.model.model import Model as Model
from demur.networks.network import NetworkOutput as NetworkOutput
from demur.research.reproduce import reproduce as reproduce
from demur.runtime.exported import ExportedModel as ExportedModel
from demur.runtime.verdicts import Prediction as Prediction
from demur.scores.detector import Detector as Detector
from demur.scores.detector import TestViews as TestViews
from demur.scores.registry import register_score as register_score
from demur.training.losses import TERMS as TERMS
from demur.training.losses import Term as Term
from demur.training.recipes import RECIPES as RECIPES
from demur.training.stage import Augmentation as Augmentation
from demur.training.stage import Optimiser as Optimiser
from demur.training.stage import Recipe as Recipe
from demur.training.stage import Stage as Stage
from demur.training.views import Key as Key
from demur.training.views import Targets as Targets

__version__: str
