"""The bundled adapters under the public contract tests."""

import numpy as np
import pytest

from sigmatune import init
from sigmatune.contract import AdapterContract
from support import cime, commands
from test_own_models import FUNCTION, TWIN


class TestToy(AdapterContract):
    @pytest.fixture
    def experiment(self, tmp_path):
        return commands.write_toy_experiment(tmp_path, long_ticks=20)

    def test_contract_detects_an_ignored_parameter(self, experiment, tmp_path, monkeypatch):
        monkeypatch.setattr("toy_model.RESPONSE", np.array([[1, 1, 1, 1], [0, 0, 0, 0]]))
        with pytest.raises(AssertionError, match=r"'b'.* has no effect"):
            self.test_run_is_reproducible_and_depends_on_seed_and_parameters(experiment, tmp_path)


class TestCore(AdapterContract):
    @pytest.fixture
    def experiment(self, tiny_experiment):
        return tiny_experiment


class TestLorenz(AdapterContract):
    @pytest.fixture
    def experiment(self, tmp_path):
        return init("lorenz63", tmp_path)


class TestFunction(AdapterContract):
    @pytest.fixture
    def experiment(self, tmp_path):
        (tmp_path / "model.py").write_text(FUNCTION)
        (tmp_path / "experiment.toml").write_text(TWIN)
        return tmp_path / "experiment.toml"


class TestCesm3(AdapterContract):
    @pytest.fixture
    def experiment(self, tmp_path, core_executables):
        cime.make_case(tmp_path, "3", core_executables["double"])
        (tmp_path / "experiment.toml").write_text(commands.TINY_CASE)
        return tmp_path / "experiment.toml"
