"""The adapter for CESM and E3SM, which drives the CIME scripts of a case that the user built."""
