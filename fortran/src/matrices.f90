!> Dense linear algebra on columns, for the semi-implicit step.
module matrices
  use constants, only: earth_radius
  use kinds, only: dp, ip, lanes, wp
  use layout, only: layout_t
  use vertical, only: build_compression_matrix, build_geopotential_matrix
  implicit none (type, external)
  private
  public :: batch_size, g_index, build_matrices, solve_batch
  public :: predictor, explicit_side, product, increment, workspace_count

  integer, parameter :: batch_size = 4  !< points whose products are interleaved
  !> In a table of vertical matrices, G and C precede the matrices of the total wavenumbers.
  integer, parameter :: g_index = -2, c_index = -1
  integer, parameter :: predictor = 1, explicit_side = 2  !< indices of x* and r in `solve_batch`
  !> Its workspace holds a matrix's operand and its product, and d.
  integer, parameter :: operand = 1, product = 2, increment = 3, workspace_count = 3

contains

  !> Store G, C and, for each total wavenumber of `grid`, the inverse of 1 + h^2 k2 G C in `table`,
  !> with h = `time_step`, s. Each of the ranks that share `table` stores a part.
  pure subroutine build_matrices(grid, time_step, table)
    type(layout_t), intent(in) :: grid
    real(dp), intent(in) :: time_step
    real(wp), intent(inout) :: table(:, :, g_index:)
    real(dp) :: gc(grid%level_count, grid%level_count), k2
    integer :: n

    associate (level_count => grid%level_count, sharing_ranks => grid%level_communicator, &
               g => build_geopotential_matrix(grid%level_count), &
               c => build_compression_matrix(grid%level_count))
      if (sharing_ranks%node_rank == 0) then
        table(:level_count, :, g_index) = real(g, wp)
        table(:grid%surface, :level_count, c_index) = real(c, wp)
      end if
      gc = matmul(g, c)
      do n = sharing_ranks%node_rank, grid%truncation, sharing_ranks%node_size
        k2 = real(n*(n + 1)/earth_radius**2, wp)  ! rounded as in the stencils
        table(:level_count, :level_count, n) = real(invert_identity_plus(time_step**2*k2*gc), wp)
      end do
    end associate
  end subroutine build_matrices

  !> Return the inverse of the identity plus the square `matrix`, by Gauss-Jordan elimination.
  !> The sum is positive definite, so no pivoting is needed.
  pure function invert_identity_plus(matrix) result(a)
    real(dp), intent(in) :: matrix(:, :)
    real(dp) :: a(size(matrix, 1), size(matrix, 1)), pivot_column(size(matrix, 1)), factor
    integer :: i, j

    a = matrix
    do i = 1, size(a, 1)
      a(i, i) = a(i, i) + 1
    end do
    do i = 1, size(a, 1)
      factor = 1/a(i, i)
      a(i, i) = 1
      pivot_column = factor*a(:, i)
      do j = 1, size(a, 1)
        if (j == i) cycle
        factor = a(i, j)
        a(i, j) = 0
        a(:, j) = a(:, j) - factor*pivot_column
      end do
      a(:, i) = pivot_column
    end do
  end function invert_identity_plus

  !> Solve (1 + h^2 k2 G C) d = r + h k2 G x* at up to `batch_size` points of total wavenumber
  !> `n(:)`, with the matrices in `table` and `factors` = h k2. The points follow `offset` among the
  !> `chunk_length` in `terms`. Store d and C d, at this rank's levels of `grid`, as `increment` and
  !> `product` of `work`.
  pure subroutine solve_batch(grid, table, n, factors, chunk_length, offset, terms, work)
    type(layout_t), intent(in) :: grid
    real(wp), intent(in), contiguous :: table(:, :, :)
    integer, intent(in) :: n(:), chunk_length, offset
    real(wp), intent(in) :: factors(batch_size)
    real(wp), intent(in) :: terms(lanes, 2, 2, 1 - offset:chunk_length - offset, grid%vector_count)
    real(wp), intent(inout) :: work(lanes, grid%vector_count, 2, batch_size, workspace_count)
    integer :: indices(batch_size)
    integer(ip) :: i, c, vector, k

    indices = 0
    do i = 1, size(n)
      indices(i) = n(i)
      do c = 1, 2
        do vector = 1, grid%vector_count
          !$omp simd
          do k = 1, lanes
            work(k, vector, c, i, operand) = terms(k, c, predictor, i, vector)
          end do
        end do
      end do
    end do
    call multiply_batch(grid, 1, grid%vector_count, table, spread(g_index, 1, batch_size), &
                        work(:, :, :, :, operand), work(:, :, :, :, product))
    do i = 1, size(n)
      do c = 1, 2
        do vector = 1, grid%vector_count
          !$omp simd
          do k = 1, lanes
            work(k, vector, c, i, operand) = terms(k, c, explicit_side, i, vector) &
                                             + factors(i)*work(k, vector, c, i, product)
          end do
        end do
      end do
    end do
    ! C is lower triangular, so this rank needs no d below its levels.
    call multiply_batch(grid, 1, grid%last_vector, table, indices, work(:, :, :, :, operand), &
                        work(:, :, :, :, increment))
    call multiply_batch(grid, grid%first_vector, grid%last_vector, table, &
                        spread(c_index, 1, batch_size), work(:, :, :, :, increment), &
                        work(:, :, :, :, product))
  end subroutine solve_batch

  !> Compute the vectors `first_vector` to `last_vector` of `y` = A `x`, for a batch of complex
  !> columns of `grid`, each (level, re:im, point). The matrix A of point i is entry `indices(i)` of
  !> `table`.
  pure subroutine multiply_batch(grid, first_vector, last_vector, table, indices, x, y)
    type(layout_t), intent(in) :: grid
    integer, intent(in) :: first_vector, last_vector
    real(wp), intent(in) :: table(lanes, grid%vector_count, grid%surface, &
                                  g_index:grid%truncation + 2)
    integer, intent(in) :: indices(batch_size)
    real(wp), intent(in) :: x(grid%column_length, 2, batch_size)
    real(wp), intent(inout) :: y(lanes, grid%vector_count, 2, batch_size)
    real(wp) :: re(lanes, batch_size), im(lanes, batch_size)
    integer(ip) :: vector, first, last, level, i, k

    do vector = first_vector, last_vector
      ! G is upper triangular and C is lower triangular.
      first = merge(lanes*(vector - 1) + 1, 1_ip, indices(1) == g_index)
      last = grid%surface
      if (indices(1) == c_index) last = min(lanes*vector, last)
      !GCC$ unroll 4
      do i = 1, batch_size
        !$omp simd
        do k = 1, lanes
          re(k, i) = table(k, vector, first, indices(i))*x(first, 1, i)
          im(k, i) = table(k, vector, first, indices(i))*x(first, 2, i)
        end do
      end do
      do level = first + 1, last
        !GCC$ unroll 4
        do i = 1, batch_size
          !$omp simd
          do k = 1, lanes
            re(k, i) = re(k, i) + table(k, vector, level, indices(i))*x(level, 1, i)
            im(k, i) = im(k, i) + table(k, vector, level, indices(i))*x(level, 2, i)
          end do
        end do
      end do
      !GCC$ unroll 4
      do i = 1, batch_size
        !$omp simd
        do k = 1, lanes
          y(k, vector, 1, i) = re(k, i)
          y(k, vector, 2, i) = im(k, i)
        end do
      end do
    end do
  end subroutine multiply_batch

end module matrices
