"""The stages of a table model, in the order in which a batch passes through them."""

from gpuanom.model.stages.base import Stage
from gpuanom.model.stages.calibration import Calibration
from gpuanom.model.stages.detection import Detection
from gpuanom.model.stages.fences import Fences
from gpuanom.model.stages.groups import GroupBaseline
from gpuanom.model.stages.missing import MissingValues
from gpuanom.model.stages.rarity import Rarity

STAGES: tuple[type[Stage], ...] = (GroupBaseline, Rarity, MissingValues, Detection, Fences, Calibration)
