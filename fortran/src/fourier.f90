!> A complex FFT of `lanes` rows at once, by decimation in time.
!>
!> It computes y(j) = sum over k of x(k) exp(2 pi i j k / n). The first pass, of radix 8 or 4,
!> gathers x into a workspace in digit-reversed order. Radix-4 passes follow in place, and the last
!> scatters y. Since x and y are addressed by offsets, the FFT also pads, truncates and reorders.
module fourier
  use constants, only: pi
  use kinds, only: ip, lanes, wp
  implicit none (type, external)
  private
  public :: fft_t, create_fft

  type :: fft_t
    integer :: n, first_radix
    integer, allocatable :: x_offsets(:), y_offsets(:)  !< of the real parts, in butterfly order
    integer :: x_extent, y_extent                       !< the last element accessed
    !> (3, span:2 span - 1) for the pass that combines four transforms of length `span`.
    complex(wp), allocatable :: twiddles(:, :)
    real(wp), pointer, contiguous :: workspace(:) => null()
  contains
    procedure :: execute_fft
  end type fft_t

contains

  !> Return the plan of an FFT of length `size(x_offsets)`, a power of two from 16.
  !> `x_offsets(k)` and `y_offsets(j)` locate the real parts, in vectors from 0. Each imaginary
  !> part is the next vector. `workspace` has 2 n vectors.
  type(fft_t) function create_fft(x_offsets, y_offsets, workspace) result(self)
    integer, intent(in) :: x_offsets(0:), y_offsets(0:)
    real(wp), pointer, contiguous, intent(in) :: workspace(:)
    integer, allocatable :: order(:)
    integer :: n, span, j, r

    n = size(x_offsets)
    self%n = n
    self%first_radix = merge(8, 4, mod(trailz(n), 2) == 1)
    allocate (self%twiddles(3, n/2))
    order = [(r, r=0, self%first_radix - 1)]
    do while (size(order) < n)
      span = size(order)
      do j = 0, span - 1
        self%twiddles(:, span + j) = [(cmplx(exp((0, 2)*pi*r*j/(4*span)), kind=wp), r=1, 3)]
      end do
      order = [(4*order + r, r=0, 3)]
    end do
    self%x_offsets = lanes*x_offsets(order)
    self%y_offsets = lanes*[((y_offsets(j + r*n/4), r=0, 3), j=0, n/4 - 1)]
    self%x_extent = maxval(self%x_offsets) + 2*lanes
    self%y_extent = maxval(self%y_offsets) + 2*lanes
    self%workspace => workspace
  end function create_fft

  !> Transform `x(:)` into `y(:)`, both addressed as planned.
  subroutine execute_fft(self, x, y)
    class(fft_t), intent(inout) :: self
    real(wp), intent(in), contiguous :: x(:)
    real(wp), intent(inout), contiguous :: y(:)
    integer :: span

    if (self%first_radix == 8) then
      call gather_radix_8(self, self%x_offsets, x, self%workspace)
    else
      call gather_radix_4(self, self%x_offsets, x, self%workspace)
    end if
    span = self%first_radix
    do while (4*span < self%n)
      call apply_radix_4(self%n, span, self%twiddles(:, span:), self%workspace)
      span = 4*span
    end do
    call scatter_radix_4(self, self%y_offsets, self%twiddles(:, span:), self%workspace, y)
  end subroutine execute_fft

  !> Store in `work` the four-point DFTs of the values at `offsets` in `x`.
  pure subroutine gather_radix_4(plan, offsets, x, work)
    type(fft_t), intent(in) :: plan
    integer, intent(in) :: offsets(0:3, plan%n/4)
    real(wp), intent(in) :: x(plan%x_extent)
    real(wp), intent(out) :: work(lanes, 2, 0:3, plan%n/4)
    complex(wp) :: z(0:3)
    integer(ip) :: b, k, r

    do b = 1, plan%n/4
      !GCC$ ivdep
      do k = 1, lanes
        do r = 0, 3
          z(r) = cmplx(x(k + offsets(r, b)), x(k + lanes + offsets(r, b)), wp)
        end do
        call apply_dft_4(z(0), z(1), z(2), z(3))
        do r = 0, 3
          work(k, 1, r, b) = z(r)%re
          work(k, 2, r, b) = z(r)%im
        end do
      end do
    end do
  end subroutine gather_radix_4

  !> Store in `work` the eight-point DFTs of the values at `offsets` in `x`.
  pure subroutine gather_radix_8(plan, offsets, x, work)
    type(fft_t), intent(in) :: plan
    integer, intent(in) :: offsets(0:7, plan%n/8)
    real(wp), intent(in) :: x(plan%x_extent)
    real(wp), intent(out) :: work(lanes, 2, 0:7, plan%n/8)
    complex(wp) :: even(0:3), odd(0:3)
    integer(ip) :: b, k, r

    do b = 1, plan%n/8
      !GCC$ ivdep
      do k = 1, lanes
        do r = 0, 3
          odd(r) = cmplx(x(k + offsets(2*r + 1, b)), x(k + lanes + offsets(2*r + 1, b)), wp)
        end do
        call apply_dft_4(odd(0), odd(1), odd(2), odd(3))
        odd(1) = multiply_by_eighth_root(odd(1))
        odd(2) = multiply_by_i(odd(2))
        odd(3) = multiply_by_i(multiply_by_eighth_root(odd(3)))
        do r = 0, 3
          even(r) = cmplx(x(k + offsets(2*r, b)), x(k + lanes + offsets(2*r, b)), wp)
        end do
        call apply_dft_4(even(0), even(1), even(2), even(3))
        !GCC$ unroll 4
        do r = 0, 3
          work(k, 1, r, b) = even(r)%re + odd(r)%re
          work(k, 1, r + 4, b) = even(r)%re - odd(r)%re
          work(k, 2, r, b) = even(r)%im + odd(r)%im
          work(k, 2, r + 4, b) = even(r)%im - odd(r)%im
        end do
      end do
    end do
  end subroutine gather_radix_8

  !> Combine each four transforms of length `span` among the `n` values of `work`, in place, with
  !> the factors `twiddles`. If its lane loop were unrolled, gfortran would not vectorise it.
  pure subroutine apply_radix_4(n, span, twiddles, work)
    integer, intent(in) :: n, span
    complex(wp), intent(in) :: twiddles(3, span)
    real(wp), intent(inout) :: work(lanes, 2, span, 0:3, n/(4*span))
    complex(wp) :: z(0:3)
    integer(ip) :: j, i, k, r

    do j = 1, span
      do i = 1, n/(4*span)
        !GCC$ ivdep
        !GCC$ unroll 1
        do k = 1, lanes
          z(0) = cmplx(work(k, 1, j, 0, i), work(k, 2, j, 0, i), wp)
          do r = 1, 3
            z(r) = twiddles(r, j)*cmplx(work(k, 1, j, r, i), work(k, 2, j, r, i), wp)
          end do
          call apply_dft_4(z(0), z(1), z(2), z(3))
          do r = 0, 3
            work(k, 1, j, r, i) = z(r)%re
            work(k, 2, j, r, i) = z(r)%im
          end do
        end do
      end do
    end do
  end subroutine apply_radix_4

  !> Combine the four transforms in `work` with the factors `twiddles`, into `y` at `offsets`.
  pure subroutine scatter_radix_4(plan, offsets, twiddles, work, y)
    type(fft_t), intent(in) :: plan
    integer, intent(in) :: offsets(0:3, plan%n/4)
    complex(wp), intent(in) :: twiddles(3, plan%n/4)
    real(wp), intent(in) :: work(lanes, 2, plan%n/4, 0:3)
    real(wp), intent(inout) :: y(plan%y_extent)
    complex(wp) :: z(0:3)
    integer(ip) :: j, k, r

    do j = 1, plan%n/4
      !GCC$ ivdep
      do k = 1, lanes
        z(0) = cmplx(work(k, 1, j, 0), work(k, 2, j, 0), wp)
        do r = 1, 3
          z(r) = twiddles(r, j)*cmplx(work(k, 1, j, r), work(k, 2, j, r), wp)
        end do
        call apply_dft_4(z(0), z(1), z(2), z(3))
        do r = 0, 3
          y(k + offsets(r, j)) = z(r)%re
          y(k + lanes + offsets(r, j)) = z(r)%im
        end do
      end do
    end do
  end subroutine scatter_radix_4

  !> Return exp(i pi / 4) times `z`.
  pure complex(wp) function multiply_by_eighth_root(z) result(product)
    complex(wp), intent(in) :: z

    product = cmplx(sqrt(0.5_wp)*(z%re - z%im), sqrt(0.5_wp)*(z%re + z%im), wp)
  end function multiply_by_eighth_root

  !> Replace `a`, `b`, `c` and `d` by their four-point DFT.
  pure subroutine apply_dft_4(a, b, c, d)
    complex(wp), intent(inout) :: a, b, c, d
    complex(wp) :: even_sum, even_difference, odd_sum, odd_difference

    even_sum = a + c
    even_difference = a - c
    odd_sum = b + d
    odd_difference = multiply_by_i(b - d)
    a = even_sum + odd_sum
    b = even_difference + odd_difference
    c = even_sum - odd_sum
    d = even_difference - odd_difference
  end subroutine apply_dft_4

  !> Return i times `z`.
  pure complex(wp) function multiply_by_i(z) result(product)
    complex(wp), intent(in) :: z

    product = cmplx(-z%im, z%re, wp)
  end function multiply_by_i

end module fourier
