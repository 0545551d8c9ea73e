"""The `auto` schedule: unscented updates on short runs, then an emulator of the long runs."""
