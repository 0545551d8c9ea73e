"""From an experiment and its target data to an inverse problem, a method and a `Calibrator`."""
