"""The stages of a table model, in the order in which a batch passes through them."""

from gpuanom.model.stages.base import Stage
from gpuanom.model.stages.detection import Detection

STAGES: tuple[type[Stage], ...] = (Detection,)
