import jax
import pytest

from tests.support.training import counting_mixture

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def strict_ranks():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    return counting_mixture(tmp_path_factory.mktemp("tokens"))
