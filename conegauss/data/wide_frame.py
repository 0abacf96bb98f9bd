"""The data frame that `repeated_measures` returns. It is a module of its own because importing pandas is slow."""

from typing import ClassVar

import pandas as pd


class WideFrame(pd.DataFrame):
    """A frame of subjects by visits that keeps a reference to its long table when it is copied, sorted or subset."""

    _metadata: ClassVar[list[str]] = ["_long_table"]

    @property
    def _constructor(self) -> type[WideFrame]:
        return WideFrame
