"""Redraw the pictures of the manual by running the code of the pages that save them."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

import matplotlib
from PIL import Image

FIGURES = Path(__file__).resolve().parent


def redraw(code: str) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(FIGURES.parents[1] / "tests" / "cases", "tests/cases")
        exec(code, {})
        for picture in Path().glob("*.png"):
            # A palette makes the file a third of the size.
            with Image.open(picture) as image:
                image.convert("RGB").quantize(255, Image.Quantize.MAXCOVERAGE).save(
                    FIGURES / picture.name, optimize=True
                )


if __name__ == "__main__":
    matplotlib.use("Agg")
    for page in sorted(FIGURES.parent.glob("*.md")):
        code = "".join(re.findall(r"(?s)```python\n(.*?)```", page.read_text(encoding="utf-8")))
        if ".savefig(" in code:
            redraw(code)
