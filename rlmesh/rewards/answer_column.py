"""Turn a cell of the column `answer`, as Python, NumPy or pandas holds it, into text."""

import sys
from decimal import Decimal
from typing import Any

import numpy as np


def accepted_answers(cell: Any) -> list[str]:
    """Return each text that the cell stands for, which is none for a missing or empty one.

    A list of texts holds alternatives. A list of several numbers is one answer with several parts.
    """
    if isinstance(cell, np.ndarray):
        cell = list(cell) if cell.ndim else cell[()]
    if isinstance(cell, list | tuple):
        items = [item for item in cell if not _is_missing(item)]
        if len(items) > 1 and not any(isinstance(item, str) for item in items):
            parts = ", ".join(texts[0] for texts in map(accepted_answers, items) if texts)
            return [parts, f"[{parts}]"] if parts else []
        return [text for item in items for text in accepted_answers(item)]
    if _is_missing(cell):
        return []
    if isinstance(cell, float | np.floating) and np.isfinite(cell):
        # pandas makes a column of integers one of floats as soon as one cell is empty.
        plain = format(Decimal(str(cell)).normalize(), "f")
        return list(dict.fromkeys([plain, str(cell)]))
    return [str(cell).strip()] if str(cell).strip() else []


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, float | np.floating | Decimal):
        return bool(cell != cell)
    pandas = sys.modules.get("pandas")  # its values exist only once it has been imported
    return cell is None or (pandas is not None and (cell is pandas.NA or cell is pandas.NaT))
