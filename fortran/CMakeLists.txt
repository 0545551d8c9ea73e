cmake_minimum_required(VERSION 3.18)
project(held_suarez LANGUAGES Fortran)

set(PRECISION double CACHE STRING "single or double")
set(CORE_FLAGS "" CACHE STRING "Compiler flags, in place of the tuned defaults")

find_package(MPI REQUIRED COMPONENTS Fortran)
find_program(NF_CONFIG nf-config REQUIRED)
foreach(query includedir flibs)
  execute_process(COMMAND ${NF_CONFIG} --${query} OUTPUT_VARIABLE netcdf_${query}
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
endforeach()
# Linking the Fortran library alone leaves its own dependencies to the loader.
separate_arguments(netcdf_flibs UNIX_COMMAND "${netcdf_flibs}")
list(FILTER netcdf_flibs INCLUDE REGEX "^-L")
list(TRANSFORM netcdf_flibs REPLACE "^-L" "")
find_library(NETCDF_FORTRAN netcdff HINTS ${netcdf_flibs} ${netcdf_includedir}/../lib REQUIRED)

if(CORE_FLAGS)
  separate_arguments(flags UNIX_COMMAND "${CORE_FLAGS}")
elseif(CMAKE_Fortran_COMPILER_ID STREQUAL GNU)
  set(flags -std=f2018 -O3 -fopenmp-simd)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND flags -march=native -mtune=icelake-server -mprefer-vector-width=512)
  else()
    list(APPEND flags -mcpu=native)
  endif()
elseif(CMAKE_Fortran_COMPILER_ID MATCHES Intel)
  set(flags -O3 -march=native -qopenmp-simd -fp-model=precise)
else()
  set(flags -O3)
endif()

# The kernels' vectors have 64 bytes with AVX-512, and otherwise 32.
set(vector_bytes 32)
if(EXISTS /proc/cpuinfo)
  file(STRINGS /proc/cpuinfo avx512 REGEX " avx512f" LIMIT_COUNT 1)
  if(avx512)
    set(vector_bytes 64)
  endif()
endif()
set(VECTOR_BYTES ${vector_bytes} CACHE STRING "32, or 64 for AVX-512")

file(GLOB modules CONFIGURE_DEPENDS src/*.f90 src/*.F90)
add_library(core STATIC ${modules})
target_compile_options(core PUBLIC ${flags})
target_compile_definitions(core PRIVATE VECTOR_BYTES=${VECTOR_BYTES}
                           $<$<STREQUAL:${PRECISION},single>:SINGLE>)
target_include_directories(core PUBLIC ${netcdf_includedir} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(core PUBLIC MPI::MPI_Fortran ${NETCDF_FORTRAN})

add_executable(held_suarez held_suarez.f90)
target_link_libraries(held_suarez core)
