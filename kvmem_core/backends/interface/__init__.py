"""What every backend implements, and all that the model and the engine know of a device."""

from kvmem_core.backends.interface.attention import (
    Array,
    GroupKernels,
    Pass,
    Span,
    to_numpy,
)
from kvmem_core.backends.interface.backend import Backend, Replayer, Run, Source, Switch, Verdict
from kvmem_core.backends.interface.recurrence import (
    Rule,
    State,
    StatePass,
    States,
    StateSpan,
    filter_table,
    is_convolution,
)
from kvmem_core.backends.interface.sampling import Choice, DeviceLogits

__all__ = [
    "Array",
    "Backend",
    "Choice",
    "DeviceLogits",
    "GroupKernels",
    "Pass",
    "Replayer",
    "Rule",
    "Run",
    "Source",
    "Span",
    "State",
    "StatePass",
    "StateSpan",
    "States",
    "Switch",
    "Verdict",
    "filter_table",
    "is_convolution",
    "to_numpy",
]
