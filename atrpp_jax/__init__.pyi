from . import sweep as sweep
from .analysis import plots as plots
from .analysis import stats as stats
from .analysis.results import load as load
from .errors import InputError as InputError
from .experiment import run as run
from .interventions.attribution import attribution as attribution
from .interventions.inspector.any_model import patch_module as patch_module
from .interventions.inspector.at import At as At
from .interventions.inspector.inspector import Inspector as Inspector
from .interventions.pairs import Pairs as Pairs
from .models.layers import Site as Site
from .models.mixer import Mixer as Mixer
from .models.pytorch.adapter import from_torch as from_torch
from .models.registry import register_mixer as register_mixer
from .running.history import over_training as over_training
from .running.loading import load_model as load_model
from .running.resolve.defaults import default_config as default_config
from .settings import SHARED as SHARED
from .settings import option as option
from .tasks.automata.table_files import read_table as read_table
from .tasks.base import Task as Task
from .tasks.curriculum import aid as aid
from .tasks.examples import Lookups as Lookups
from .tasks.ladder import Ladder as Ladder
from .tasks.registry import register_task as register_task

__version__: str
