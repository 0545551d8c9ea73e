!> The working precision and the SIMD vector length. CMakeLists.txt defines both macros.
module kinds
  use, intrinsic :: iso_fortran_env, only: int64, real32, real64
  implicit none (type, external)
  private
  public :: wp, dp, ip, lanes, value_bytes

  integer, parameter :: dp = real64
  !> The kind of the kernels' loop indices. With the width of an address they need no conversion.
  integer, parameter :: ip = int64
#ifdef SINGLE
  integer, parameter :: wp = real32
#else
  integer, parameter :: wp = real64
#endif
  integer, parameter :: value_bytes = storage_size(1.0_wp)/8
  !> Values in one vector. Every innermost loop runs over this many levels, and is vectorised.
  integer, parameter :: lanes = VECTOR_BYTES/value_bytes

end module kinds
