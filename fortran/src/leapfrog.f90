!> The semi-implicit leapfrog step in spectral space (Hoskins and Simmons 1975).
!>
!> With x = (T, q), divergence D, time step h and k2 = n (n + 1) / radius^2, the gravity-wave terms
!> are averaged over the previous and the next time level:
!>
!>   x* = x_previous + h dx/dt
!>   (1 + h^2 k2 G C) d = D_previous - D + h (dD/dt + k2 G x*)
!>   D_next = 2 (D + d) - D_previous,    x_next = x_previous + 2 h (dx/dt - C d)
!>
!> Diffusion and the Robert-Asselin filter follow. Only G and C couple the levels, so the ranks of
!> a group exchange just x* and the right-hand side without G x*, and each solves for d.
module leapfrog
  use communicators, only: shared_array_t
  use diffusion, only: compute_diffusion_rate
  use field_indices, only: divergence, energy, field_count, flux_v, force_u, force_v, heating, &
    prognostic_count, temperature, vorticity, wind_u, wind_v
  use forcing, only: compute_friction_rate
  use kinds, only: dp, ip, lanes, wp
  use memory, only: allocate_aligned
  use layout, only: layout_t, strip_range_t
  use matrices, only: batch_size, build_matrices, explicit_side, g_index, increment, &
    predictor, product, solve_batch, workspace_count
  use operators, only: compute_divergence_and_curl, compute_winds, create_stencils, stencil_t
  use storage, only: columns_t, padding_points
  use transposes, only: create_all_gather, transpose_t
  use vertical, only: compute_midpoints
  implicit none (type, external)
  private
  public :: leapfrog_t, create_leapfrog

  integer, parameter :: wind_damping = 1, temperature_damping = 2  !< indices in `damping`
  !> Indices in `tendencies`: d(vorticity)/dt without friction, and dx/dt.
  integer, parameter :: vorticity_tendency = 1, temperature_tendency = 2

  type :: leapfrog_t
    type(layout_t) :: grid
    type(stencil_t), allocatable :: stencils(:)     !< (point)
    real(dp) :: time_step = 0                       !< h, s
    integer, allocatable :: limiter_wavenumbers(:)  !< (level) for which `damping` was computed
    real(wp), allocatable :: friction(:)            !< (column_length) s-1
    !> (column_length, surface, g_index:truncation + 2): G, C and the inverse for each n.
    real(wp), pointer, contiguous :: matrices(:, :, :) => null()
    type(shared_array_t) :: matrix_memory  !< one copy for a node's ranks with the same levels
    !> (column_length, 2, 0:truncation + 2) diffusion's factor for each n. It is zero in padding.
    real(wp), pointer, contiguous :: damping(:, :, :) => null()
    !> The points between two exchanges: one batch, which stays in cache, or all if the group has
    !> several ranks.
    integer :: chunk_length
    !> (first_index:last_index, re:im, 2, chunk_length)
    real(wp), pointer, contiguous :: tendencies(:) => null()
    !> (lanes, re:im, 2, chunk_length, vector) x* and the explicit part of the right-hand side.
    !> The work on the grid, which needs every level's new state, separates a step's reads from the
    !> next step's writes.
    type(shared_array_t) :: coupled_terms
    type(transpose_t) :: all_gather  !< of `coupled_terms`, within the group
    real(wp), pointer, contiguous :: workspace(:) => null()
  contains
    procedure :: update_coefficients, advance_state, derive_winds
  end type leapfrog_t

contains

  !> Return the integrator of this rank's spectral points of `grid`.
  type(leapfrog_t) function create_leapfrog(grid) result(self)
    type(layout_t), intent(in) :: grid
    real(wp), pointer, contiguous :: buffer(:)

    self%grid = grid
    self%stencils = create_stencils(grid)
    associate (level_count => grid%level_count, max_n => grid%truncation + 2)
      allocate (self%limiter_wavenumbers(level_count), source=0)
      allocate (self%friction(grid%column_length), source=0.0_wp)
      self%friction(:level_count) = real(compute_friction_rate(compute_midpoints(level_count)), wp)
      self%matrix_memory = grid%level_communicator%allocate_shared( &
        grid%column_length*grid%surface*(max_n - g_index + 1))
      self%matrices(1:grid%column_length, 1:grid%surface, g_index:max_n) => self%matrix_memory%flat
      buffer => allocate_aligned(grid%column_length*2*(max_n + 1))
      self%damping(1:grid%column_length, 1:2, 0:max_n) => buffer
    end associate
    self%workspace => allocate_aligned(grid%column_length*2*batch_size*workspace_count)
    self%chunk_length = merge(batch_size, max(grid%point_count, 1), grid%group_size == 1)
    associate (cell_length => 4*lanes*self%chunk_length)
      self%tendencies => allocate_aligned(cell_length*grid%local_vector_count)
      self%coupled_terms = grid%group_communicator%allocate_shared(cell_length*grid%vector_count)
      self%all_gather = create_all_gather(grid%group_communicator, cell_length, grid%vector_owner)
    end associate
  end function create_leapfrog

  !> Recompute the damping factors and the implicit matrices if `time_step` (s) or
  !> `limiter_wavenumbers(level)` has changed. Collective.
  subroutine update_coefficients(self, time_step, limiter_wavenumbers)
    class(leapfrog_t), intent(inout) :: self
    real(dp), intent(in) :: time_step
    integer, intent(in) :: limiter_wavenumbers(:)
    integer :: n, k

    if (abs(time_step - self%time_step) > 0) then
      call build_matrices(self%grid, time_step, self%matrices)
      call self%matrix_memory%synchronize_node()
    else if (all(limiter_wavenumbers == self%limiter_wavenumbers)) then
      return
    end if
    self%time_step = time_step
    self%limiter_wavenumbers = limiter_wavenumbers
    associate (level_count => self%grid%level_count, levels => [(k, k=1, self%grid%level_count)])
      do n = minval(self%grid%n), self%grid%truncation
        self%damping(:level_count, wind_damping, n) = compute_damping_factor( &
          compute_diffusion_rate(levels, n, limiter_wavenumbers, is_wind=.true.), time_step)
        self%damping(:level_count, temperature_damping, n) = compute_damping_factor( &
          compute_diffusion_rate(levels, n, limiter_wavenumbers, is_wind=.false.), time_step)
        self%damping(level_count + 1, temperature_damping, n) = 1
      end do
    end associate
  end subroutine update_coefficients

  !> Return the factor of implicit damping at `rate` (s-1) over twice `time_step` (s).
  elemental real(wp) function compute_damping_factor(rate, time_step) result(factor)
    real(dp), intent(in) :: rate, time_step

    factor = real(1/(1 + 2*time_step*rate), wp)
  end function compute_damping_factor

  !> Advance `strips` of the spectral states `previous` and `current` by one step, from the
  !> nonlinear `terms`, the surface geopotential `phis(2, point)` and the time `filter` coefficient.
  !> Collective within the group.
  subroutine advance_state(self, strips, filter, terms, phis, previous, current)
    class(leapfrog_t), intent(inout) :: self
    type(strip_range_t), intent(in) :: strips
    real(dp), intent(in) :: filter
    type(columns_t), intent(in) :: terms
    real(wp), intent(in), contiguous :: phis(:, :)
    type(columns_t), intent(inout) :: previous, current
    integer :: first, last

    do first = strips%first_point, strips%last_point, self%chunk_length
      last = min(first + self%chunk_length - 1, strips%last_point)
      call compute_explicit_terms(self, self%grid, first, last, strips%point_offset, &
                                  self%friction, terms%flat, phis, previous%flat, current%flat, &
                                  self%tendencies, self%coupled_terms%flat, self%workspace)
      call self%all_gather%exchange_cells(self%coupled_terms)
      call advance_points(self, self%grid, first, last, real(filter, wp), self%damping, &
                          self%friction, self%tendencies, self%coupled_terms%flat, &
                          previous%flat, current%flat, self%workspace)
    end do
    call self%derive_winds(strips, current)
  end subroutine advance_state

  !> Compute this rank's levels of `tendencies` and `coupled_terms` at the points `first` to `last`
  !> of `grid`. Point p of `terms` is stored at p - `point_offset`. The other arrays are those of
  !> `advance_state` and `leapfrog_t`; `force_divergence` is workspace.
  pure subroutine compute_explicit_terms(self, grid, first, last, point_offset, friction, terms, &
                                         phis, previous, current, tendencies, coupled_terms, &
                                         force_divergence)
    type(leapfrog_t), intent(in) :: self
    type(layout_t), intent(in) :: grid
    integer, intent(in) :: first, last, point_offset
    real(wp), intent(in) :: friction(grid%column_length), phis(2, grid%point_count)
    real(wp), intent(in) :: terms(grid%first_index:grid%last_index, 2, &
      point_offset:point_offset + grid%point_count + padding_points, field_count)
    real(wp), dimension(grid%first_index:grid%last_index, 2, 0:grid%point_count + padding_points, &
                        prognostic_count), intent(in) :: previous, current
    real(wp), intent(inout) :: tendencies(grid%first_index:grid%last_index, 2, 2, first:last)
    real(wp), intent(inout) :: coupled_terms(lanes, 2, 2, first:first + self%chunk_length - 1, &
                                             grid%vector_count)
    real(wp), intent(inout) :: force_divergence(grid%first_index:grid%last_index, 2)
    real(wp) :: h, k2, lower, higher
    integer(ip) :: p, c, vector, lane, k

    h = real(self%time_step, wp)
    do p = first, last
      k2 = self%stencils(p)%wavenumber_squared
      lower = self%stencils(p)%derivative%lower
      higher = self%stencils(p)%derivative%higher
      call compute_divergence_and_curl( &
        grid%local_vector_count, self%stencils(p)%derivative, terms(:, :, p - 1:p + 1, force_u), &
        terms(:, :, p - 1:p + 1, force_v), force_divergence, &
        tendencies(:, :, vorticity_tendency, p))
      do c = 1, 2
        do vector = grid%first_vector, grid%last_vector
          !$omp simd private(k)
          do lane = 1, lanes
            k = lanes*(vector - 1) + lane
            tendencies(k, c, temperature_tendency, p) = terms(k, c, p, heating) &
              + lower*terms(k, c, p - 1, flux_v) - higher*terms(k, c, p + 1, flux_v)
            coupled_terms(lane, c, predictor, p, vector) = &
              previous(k, c, p, temperature) + h*tendencies(k, c, temperature_tendency, p)
            coupled_terms(lane, c, explicit_side, p, vector) = &
              previous(k, c, p, divergence) - current(k, c, p, divergence) &
              + h*(force_divergence(k, c) - friction(k)*previous(k, c, p, divergence) &
                   + k2*(terms(k, c, p, energy) + phis(c, p)))
          end do
        end do
      end do
    end do
  end subroutine compute_explicit_terms

  !> Update this rank's levels of `previous` and `current` at the points `first` to `last` of
  !> `grid`, in batches. The arrays are those of `advance_state` and `leapfrog_t`.
  pure subroutine advance_points(self, grid, first, last, filter, damping, friction, tendencies, &
                                 coupled_terms, previous, current, work)
    type(leapfrog_t), intent(in) :: self
    type(layout_t), intent(in) :: grid
    integer, intent(in) :: first, last
    real(wp), intent(in) :: filter, friction(grid%column_length)
    real(wp), intent(in) :: damping(grid%column_length, 2, 0:grid%truncation + 2)
    real(wp), intent(in) :: tendencies(grid%first_index:grid%last_index, 2, 2, first:last)
    real(wp), intent(in), contiguous :: coupled_terms(:)
    real(wp), dimension(grid%first_index:grid%last_index, 2, 0:grid%point_count + padding_points, &
                        prognostic_count), intent(inout) :: previous, current
    real(wp), intent(inout) :: work(grid%column_length, 2, batch_size, workspace_count)
    real(wp) :: h, factors(batch_size), unfiltered, next(prognostic_count)
    integer :: batch_start, point_count
    integer(ip) :: i, p, n, c, offset, k, field

    h = real(self%time_step, wp)
    do batch_start = first, last, batch_size
      point_count = min(batch_size, last - batch_start + 1)
      do i = 1, point_count
        factors(i) = h*self%stencils(batch_start + i - 1)%wavenumber_squared
      end do
      call solve_batch(grid, self%matrices, grid%n(batch_start:batch_start + point_count - 1), &
                       factors, self%chunk_length, batch_start - first, coupled_terms, work)
      do i = 1, point_count
        p = batch_start + i - 1
        n = grid%n(p)
        do c = 1, 2
          do offset = grid%first_index - 1, grid%last_index - 1, lanes
            !GCC$ ivdep
            do k = offset + 1, offset + lanes
              next(vorticity) = damping(k, wind_damping, n)*(previous(k, c, p, vorticity) &
                + 2*h*(tendencies(k, c, vorticity_tendency, p) &
                       - friction(k)*previous(k, c, p, vorticity)))
              next(divergence) = damping(k, wind_damping, n) &
                *(2*(current(k, c, p, divergence) + work(k, c, i, increment)) &
                  - previous(k, c, p, divergence))
              next(temperature) = damping(k, temperature_damping, n) &
                *(previous(k, c, p, temperature) &
                  + 2*h*(tendencies(k, c, temperature_tendency, p) - work(k, c, i, product)))
              do field = 1, prognostic_count
                unfiltered = current(k, c, p, field)
                previous(k, c, p, field) = unfiltered &
                  + filter*((previous(k, c, p, field) - unfiltered) + (next(field) - unfiltered))
                current(k, c, p, field) = next(field)
              end do
            end do
          end do
        end do
      end do
    end do
  end subroutine advance_points

  !> Compute U, V and the gradient of q in `strips` of the spectral `state` from its prognostic
  !> fields.
  subroutine derive_winds(self, strips, state)
    class(leapfrog_t), intent(in) :: self
    type(strip_range_t), intent(in) :: strips
    type(columns_t), intent(inout) :: state
    integer :: p

    if (self%grid%has_surface) then
      do p = strips%first_point, strips%last_point
        state%values(self%grid%surface, :, p, divergence) = &
          -self%stencils(p)%wavenumber_squared*state%values(self%grid%surface, :, p, temperature)
      end do
    end if
    call compute_local_winds(self%grid, strips, self%stencils, state%flat)
  end subroutine derive_winds

  !> Compute U and V in the fields `f` of `grid` at the points of `strips`, with `stencils(point)`.
  pure subroutine compute_local_winds(grid, strips, stencils, f)
    type(layout_t), intent(in) :: grid
    type(strip_range_t), intent(in) :: strips
    type(stencil_t), intent(in) :: stencils(:)
    real(wp), intent(inout) :: f(lanes*grid%local_vector_count, 2, &
                                 0:grid%point_count + padding_points, field_count)
    integer :: p

    do p = strips%first_point, strips%last_point
      call compute_winds( &
        grid%local_vector_count, stencils(p)%wind, f(:, :, p - 1:p + 1, vorticity), &
        f(:, :, p - 1:p + 1, divergence), f(:, :, p, wind_u), f(:, :, p, wind_v))
    end do
  end subroutine compute_local_winds

end module leapfrog
