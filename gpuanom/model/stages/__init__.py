"""The stages of a table model, in the order in which a batch passes through them."""

from gpuanom.model.stages.base import Stage
from gpuanom.model.stages.calibration import Calibration
from gpuanom.model.stages.groups import GroupBaseline
from gpuanom.model.stages.later_rows import MEASURES, LaterRows

STAGES: tuple[type[Stage], ...] = (GroupBaseline, *MEASURES, LaterRows, Calibration)
