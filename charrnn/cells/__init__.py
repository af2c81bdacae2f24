"""The equations: for each cell type, one hidden unit's step and its derivative.

Every back end runs these same functions, for training, scoring and sampling. A new cell is one
more module in this package.
"""

import importlib
import pkgutil

from charrnn.cells.cell import CELLS, Cell

__all__ = ["CELLS", "Cell"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
