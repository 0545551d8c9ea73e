!> Times the transforms of one T42 L30 step, with the data in cache, in the core and in libraries.
!> The libraries are timed alone, and with the copying that their layouts would need in the model.
#ifdef SINGLE
#define PLAN fftwf_plan_many_dft
#define EXECUTE fftwf_execute_dft
#define GEMM sgemm
#else
#define PLAN fftw_plan_many_dft
#define EXECUTE fftw_execute_dft
#define GEMM dgemm
#endif
module fftw
  ! allow(use-all)
  use, intrinsic :: iso_c_binding
  implicit none (type, external)
  public
  include "fftw3.f03"
end module fftw

program kernels
  use, intrinsic :: iso_c_binding, only: c_f_pointer, c_loc, c_ptr
  use fftw, only: EXECUTE, FFTW_PATIENT, PLAN
  use fourier, only: fft_t, create_fft
  use fourier_cells, only: combine_parities
  use kinds, only: dp, lanes, wp
  use memory, only: allocate_aligned
  use legendre, only: synthesize_strip
  implicit none (type, external)

  integer, parameter :: nlon = 128, pair_count = 32, field_count = 11
  integer, parameter :: slice_count = field_count*32/lanes, repeat_count = 200
  ! allow(external-procedure)
  external :: GEMM
  real(wp), pointer, contiguous :: x(:), y(:), p(:)
  complex(wp), pointer, contiguous :: rows(:), waves(:)
  type(fft_t) :: fft
  type(c_ptr) :: library_plan
  real(dp) :: start_time
  integer :: i, m, slice, parity

  x => allocate_aligned(100000)
  y => allocate_aligned(100000)
  p => allocate_aligned(pair_count*50)
  call c_f_pointer(c_loc(x), rows, [nlon*lanes])
  call c_f_pointer(c_loc(y), waves, [nlon*lanes])

  fft = create_fft([(2*i, i=0, nlon - 1)], [(2*i, i=0, nlon - 1)], allocate_aligned(2*lanes*nlon))
  call cpu_time(start_time)
  do i = 1, repeat_count*slice_count*pair_count
    call fft%execute_fft(x, y)
  end do
  call print_time("core FFT")
  library_plan = PLAN(1, [nlon], lanes, rows, [nlon], lanes, 1, waves, [nlon], lanes, 1, 1, &
                      FFTW_PATIENT)
  call time_fftw("FFTW alone, levels innermost")
  call time_fftw_with_copies()
  library_plan = PLAN(1, [nlon], lanes, rows, [nlon], 1, nlon, waves, [nlon], 1, nlon, 1, &
                      FFTW_PATIENT)
  call time_fftw("FFTW alone, longitudes innermost")

  call cpu_time(start_time)
  do i = 1, repeat_count
    do m = 0, 42
      do slice = 1, slice_count
        call synthesize_strip(1, pair_count, 2*((45 - m)/2), 1, 1, p, x, y)
        call combine_parities(pair_count, y)
      end do
    end do
  end do
  call print_time("core Legendre transform")
  call time_openblas("OpenBLAS alone", is_combined=.false.)
  call time_openblas("OpenBLAS, parities combined", is_combined=.true.)

contains

  !> Time the Legendre synthesis as one GEMM for each wavenumber and parity, and print it with
  !> `label`. If `is_combined`, the parities are also combined into hemispheres.
  subroutine time_openblas(label, is_combined)
    character(len=*), intent(in) :: label
    logical, intent(in) :: is_combined

    do i = 1, repeat_count
      do m = 0, 42
        do parity = 0, 1
          call GEMM("n", "t", 64*field_count, pair_count, (45 - m - parity)/2, 1.0_wp, x, &
                    64*field_count, p, pair_count, 0.0_wp, &
                    y(1 + parity*64*field_count*pair_count:), 64*field_count)
        end do
        if (is_combined) call combine_hemispheres(y)
      end do
    end do
    call print_time(label)
  end subroutine time_openblas

  !> Time FFTW with the copies between its interleaved layout and the model's split layout.
  subroutine time_fftw_with_copies()
    do i = 1, repeat_count*slice_count*pair_count
      call interleave_parts(x(50001:), rows)
      call EXECUTE(library_plan, rows, waves)
      call split_parts(waves, y(50001:))
    end do
    call print_time("FFTW, from and to the model's columns")
  end subroutine time_fftw_with_copies

  !> Convert `parts(lanes, re:im, nlon)` to complex `values(lanes, nlon)`.
  subroutine interleave_parts(parts, values)
    real(wp), intent(in) :: parts(lanes, 2, nlon)
    complex(wp), intent(out) :: values(lanes, nlon)

    values = cmplx(parts(:, 1, :), parts(:, 2, :), wp)
  end subroutine interleave_parts

  !> Convert complex `values(lanes, nlon)` to `parts(lanes, re:im, nlon)`.
  subroutine split_parts(values, parts)
    complex(wp), intent(in) :: values(lanes, nlon)
    real(wp), intent(out) :: parts(lanes, 2, nlon)
    integer :: j

    do j = 1, nlon
      parts(:, 1, j) = real(values(:, j))
      parts(:, 2, j) = aimag(values(:, j))
    end do
  end subroutine split_parts

  !> Replace the even and odd `sums(:, parity)` by the northern and southern values.
  subroutine combine_hemispheres(sums)
    real(wp), intent(inout) :: sums(64*field_count*pair_count, 2)
    real(wp) :: even
    integer :: j

    do j = 1, size(sums, 1)
      even = sums(j, 1)
      sums(j, 1) = even + sums(j, 2)
      sums(j, 2) = even - sums(j, 2)
    end do
  end subroutine combine_hemispheres

  !> Time `library_plan` without copies, and print it with `label`.
  subroutine time_fftw(label)
    character(len=*), intent(in) :: label

    x = 0
    call cpu_time(start_time)
    do i = 1, repeat_count*slice_count*pair_count
      call EXECUTE(library_plan, rows, waves)
    end do
    call print_time(label)
  end subroutine time_fftw

  !> Print the CPU time per step since `start_time`, ms, with `label`, and reset `start_time`.
  subroutine print_time(label)
    character(len=*), intent(in) :: label
    real(dp) :: end_time

    call cpu_time(end_time)
    print "(f6.3,2a)", 1e3_dp*(end_time - start_time)/repeat_count, " ms  ", label
    start_time = end_time
  end subroutine print_time

end program kernels
