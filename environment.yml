# A compiler, MPI and NetCDF for the bundled core, without root:
#   conda env create -f environment.yml && conda activate sigmatune && pip install WHEEL
name: sigmatune
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.15
  - pip
  - gfortran
  - openmpi
  - netcdf-fortran
  - make
