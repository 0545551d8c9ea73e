"""Uses of the emulator beyond the best fit: prediction, screening and history matching."""
