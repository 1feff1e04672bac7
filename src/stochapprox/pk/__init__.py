"""Pharmacokinetic models, and their predictions for event tables in NONMEM's convention."""

from stochapprox.pk._compartments import Compartments
from stochapprox.pk._files import read_events
from stochapprox.pk._ode import ODE
from stochapprox.pk._simulate import simulate

__all__ = ["ODE", "Compartments", "read_events", "simulate"]
