# The core's transforms beside FFTW and OpenBLAS (Debian: libfftw3-dev libopenblas-dev).
#   FC=mpifort cmake -S benchmarks/kernels -B build -DPRECISION=single && cmake --build build
#   OPENBLAS_NUM_THREADS=1 build/kernels
cmake_minimum_required(VERSION 3.18)
project(kernels LANGUAGES Fortran)
add_subdirectory(../../fortran core EXCLUDE_FROM_ALL)
add_executable(kernels kernels.F90)
target_compile_definitions(kernels PRIVATE $<$<STREQUAL:${PRECISION},single>:SINGLE>)
target_include_directories(kernels PRIVATE /usr/include)
target_link_libraries(kernels core fftw3 fftw3f openblas)
