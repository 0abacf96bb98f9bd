"""Write covariance CSVs, and the same fits as JSON, with conegauss 0.1.0: python make.py PATH_OF_ITS_COMMAND"""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
REAL = rng.standard_normal((30, 4)) * [1e-9, 1, 1e3, 1e12]
CASES = {
    "real": (REAL, "a,b,c,d"),
    "unnamed": (REAL, None),
    "complex": (REAL + 1j * REAL[::-1], "a,b,c,d"),
    "one_variable": (REAL[:, :1], "a;b c"),
    "formula_labels": (REAL, "=A1,+b,-1,@d"),
    "separator_labels": (REAL, 'a;1;2,b\t3\t4,say "x",two\nlines'),
    "numeric_labels": (REAL, "007,1.50,1e3,NA"),
    "keyword_labels": (REAL, "# id,TRUE,Total,température"),
}

if __name__ == "__main__":
    for name, (samples, labels) in CASES.items():
        np.save(stream := io.BytesIO(), samples)
        command = [sys.argv[1], "fit", "-", *(["--labels", labels] if labels else [])]
        csv, record = (
            subprocess.check_output([*command, form], input=stream.getvalue()) for form in ("--csv", "--json")
        )
        path = Path(__file__).with_name(name)
        path.with_suffix(".csv").write_bytes(csv)
        fit = json.loads(record)
        path.with_suffix(".json").write_text(json.dumps({key: fit[key] for key in ("labels", "covariance")}) + "\n")
