"""Kalman inversion: the update, the ensembles of UKI and ETKI, and the fixed schedules."""
