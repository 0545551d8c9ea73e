"""Programs that some tests need, and that a developer's machine may lack."""

import os

import pytest


def require_installed(is_installed, name):
    """Skip the test visibly unless the program `name` `is_installed`. In CI, fail it."""
    if not is_installed:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
