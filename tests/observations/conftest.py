import pytest


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[False, True], ids=["case", "control"])
def control(request):
    """Whether to build the conventional form of the input, which checks the test's arithmetic."""
    return request.param
