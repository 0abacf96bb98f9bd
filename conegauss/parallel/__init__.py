"""Many fits at once, on whatever joblib is set to use: one core, all of them, or a Dask cluster."""

from conegauss.parallel.many import fit_many
from conegauss.parallel.resampling import Bootstrap, bootstrap

__all__ = ["Bootstrap", "bootstrap", "fit_many"]
