"""The bundled Fortran Held-Suarez core."""

from sigmatune_models.held_suarez.adapter import HeldSuarez

__all__ = ["HeldSuarez"]
