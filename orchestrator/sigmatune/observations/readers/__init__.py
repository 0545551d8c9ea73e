"""Readers that present NetCDF files and tables as datasets of decoded variables."""
