"""Small chaotic systems that run in the driver's process, for examples and tests."""
