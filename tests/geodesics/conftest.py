import numpy as np
import pytest


@pytest.fixture(params=[float, complex], ids=["real", "complex"])
def noise(request):
    """Seeded standard Gaussian arrays, real or circular complex."""
    rng = np.random.default_rng(0)

    def make(*shape):
        values = rng.standard_normal(shape)
        return values if request.param is float else (values + 1j * rng.standard_normal(shape)) / np.sqrt(2)

    return make


@pytest.fixture
def definite(noise):
    """Seeded positive definite matrices: Wishart, or with eigenvalues from 1 down to 1 / condition."""

    def make(d, condition=None):
        if condition is None:
            factor = noise(d, 2 * d + 2) / np.sqrt(2 * d + 2)
        else:
            factor = np.linalg.qr(noise(d, d))[0] * np.geomspace(1, condition**-0.5, d)
        return factor @ factor.conj().T

    return make
