"""Lightning comes under two names, whose classes do not know each other. This picks the one that the script uses."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_SEPARATE = ("pytorch_lightning", "lightning_fabric")
_is_unified = "lightning" in sys.modules or (
    not any(name in sys.modules for name in _SEPARATE) and find_spec("lightning") is not None
)
pl: Any
fabric: Any
pl, fabric = map(import_module, ("lightning.pytorch", "lightning.fabric") if _is_unified else _SEPARATE)
