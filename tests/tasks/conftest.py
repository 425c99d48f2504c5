from tests.training.conftest import translator  # noqa: F401
