!> The nonlinear terms of the primitive equations, computed on one latitude pair.
module grid_terms
  use constants, only: gas_constant, kappa, reference_temperature, rotation_rate
  use field_indices, only: divergence, energy, flux_u, flux_v, force_u, force_v, &
    heating, temperature, term_count, vorticity, wind_u, wind_v
  use forcing, only: compute_friction_rate, create_relaxation, relaxation_t
  use halos, only: create_halo, halo_t
  use kinds, only: dp, ip, lanes, wp
  use layout, only: get_lane, get_vector, layout_t
  use memory, only: allocate_aligned
  use storage, only: padding_points, row_t
  use vertical, only: compute_interfaces, compute_midpoints
  implicit none (type, external)
  private
  public :: grid_terms_t, create_grid_terms

  !> Columns whose intermediate results stay in cache. Even, as the hemispheres alternate.
  integer, parameter :: block_size = min(16, 2*lanes)
  !> The workspace holds each layer's mass divergence D + v . grad(q), s-1, its sum over the layers
  !> above in the same vector, and T, U and V. It is stored by column, for the vertical stencil,
  !> with one vector of padding that holds the halo.
  integer, parameter :: mass_div = 1, partial_sum = 2
  integer, parameter :: column_t = temperature, column_u = wind_u, column_v = wind_v
  integer, parameter :: workspace_count = 5

  type :: grid_terms_t
    type(layout_t) :: grid
    real(dp), allocatable :: mu(:)                      !< (pair) sin(latitude)
    type(relaxation_t), allocatable :: relaxation(:)    !< (pair)
    real(wp), allocatable :: sigma_top(:), sigma_bottom(:), inverse_sigma(:)  !< (column_length)
    type(halo_t) :: halo
    real(wp), pointer, contiguous :: workspace(:) => null()
  contains
    procedure :: exchange_vector_sums, compute_terms, apply_forcing
  end type grid_terms_t

contains

  !> Return the coefficients for this rank's latitude pairs of `grid`, at sin(latitude) `mu(pair)`.
  type(grid_terms_t) function create_grid_terms(grid, mu) result(self)
    type(layout_t), intent(in) :: grid
    real(dp), intent(in) :: mu(:)
    real(dp) :: midpoints(grid%level_count), interfaces(0:grid%level_count)
    real(wp), pointer, contiguous :: buffer(:)
    integer :: pair

    self%grid = grid
    self%mu = mu
    midpoints = compute_midpoints(grid%level_count)
    interfaces = compute_interfaces(grid%level_count)
    allocate (self%relaxation(grid%first_pair:grid%last_pair))
    do pair = grid%first_pair, grid%last_pair
      self%relaxation(pair) = create_relaxation(midpoints, grid%column_length, mu(pair))
    end do
    allocate (self%sigma_top(grid%column_length), self%sigma_bottom(grid%column_length), &
              self%inverse_sigma(grid%column_length), source=0.0_wp)
    self%sigma_top(:grid%level_count) = real(interfaces(:grid%level_count - 1), wp)
    self%sigma_bottom(:grid%level_count) = real(interfaces(1:), wp)
    self%inverse_sigma(:grid%level_count) = real(1/midpoints, wp)
    self%halo = create_halo(grid)
    buffer => allocate_aligned( &
      lanes*(1 + (grid%local_vector_count + 1)*block_size*workspace_count))
    self%workspace => buffer(lanes:)  ! aligns the first level, which follows the halo
  end function create_grid_terms

  !> Give every rank of the group each vector's sum of the mass divergence in `rows(:)`, the batch
  !> from `first_pair`. Collective within the group.
  subroutine exchange_vector_sums(self, first_pair, rows)
    class(grid_terms_t), intent(inout) :: self
    integer, intent(in) :: first_pair
    type(row_t), intent(in) :: rows(:)
    real(wp) :: sums(block_size, self%grid%vector_count)
    integer :: i, offset

    if (self%grid%group_size == 1) return
    associate (grid => self%grid, first => self%grid%first_vector, last => self%grid%last_vector)
      do i = 1, size(rows)
        do offset = 0, 2*grid%nlon - 1, block_size
          call sum_mass_divergence(grid, offset, self%mu(first_pair + i - 1), &
                                   self%halo%surface(:, :, i), rows(i)%flat, self%workspace, sums)
          self%halo%vector_sums(offset + 1:offset + block_size, i, first:last) = sums(:, first:last)
        end do
      end do
    end associate
    call self%halo%exchange_vector_sums()
  end subroutine exchange_vector_sums

  !> Replace the fields in `row` of latitude `pair`, which has `batch_index` in the halo, by the
  !> terms.
  subroutine compute_terms(self, pair, batch_index, row)
    class(grid_terms_t), intent(inout) :: self
    integer, intent(in) :: pair, batch_index
    type(row_t), intent(inout) :: row
    real(wp) :: sums(block_size, self%grid%vector_count)
    integer :: offset

    associate (grid => self%grid, relaxation => self%relaxation(pair), halo => self%halo)
      do offset = 0, 2*grid%nlon - 1, block_size
        if (grid%group_size > 1) then
          sums = halo%vector_sums(offset + 1:offset + block_size, batch_index, :)
        end if
        call sum_mass_divergence(grid, offset, self%mu(pair), halo%surface(:, :, batch_index), &
                                 row%flat, self%workspace, sums)
        call load_columns(grid, offset, halo, batch_index, row%flat, self%workspace)
        call compute_block( &
          grid, offset, self%mu(pair), self%sigma_top, self%sigma_bottom, self%inverse_sigma, &
          relaxation%rate, relaxation%intercept, relaxation%slope, relaxation%min_temperature, &
          halo%surface(:, :, batch_index), sums, self%workspace, row%flat)
      end do
    end associate
  end subroutine compute_terms

  !> Apply one forward step of `seconds` of the forcing alone to the `fields` of latitude `pair`,
  !> which has `batch_index` in the halo.
  subroutine apply_forcing(self, pair, batch_index, seconds, fields)
    class(grid_terms_t), intent(in) :: self
    integer, intent(in) :: pair, batch_index
    real(dp), intent(in) :: seconds
    type(row_t), intent(inout) :: fields
    real(wp) :: wind_factor(self%grid%level_count)
    real(wp), dimension(2, self%grid%nlon) :: q, surface_exner
    integer :: k

    associate (grid => self%grid, nlon => self%grid%nlon, relaxation => self%relaxation(pair))
      wind_factor = real(1 - seconds*compute_friction_rate(compute_midpoints(grid%level_count)), wp)
      q = reshape(self%halo%surface(:, temperature, batch_index), shape(q))
      surface_exner = exp(real(kappa, wp)*q)
      do k = grid%first_index, grid%last_level
        associate (t => fields%values(get_lane(k), :, :nlon, get_vector(k), temperature), &
                   wind => fields%values(get_lane(k), :, :nlon, get_vector(k), wind_u:wind_v))
          t = t - real(seconds, wp)*relaxation%rate(k)*(t - compute_equilibrium_anomaly( &
            relaxation%min_temperature, relaxation%intercept(k), relaxation%slope(k), q, &
            surface_exner))
          wind = wind_factor(k)*wind
        end associate
      end do
    end associate
  end subroutine apply_forcing

  !> Return Teq minus the reference temperature, K, at log surface pressure `q`. `surface_exner` is
  !> exp(kappa q), and `min_temperature`, `intercept` and `slope` are those of `relaxation_t`.
  elemental real(wp) function compute_equilibrium_anomaly(min_temperature, intercept, slope, q, &
                                                          surface_exner) result(anomaly)
    real(wp), intent(in) :: min_temperature, intercept, slope, q, surface_exner

    anomaly = max(min_temperature, (intercept - slope*q)*surface_exner) &
              - real(reference_temperature, wp)
  end function compute_equilibrium_anomaly

  !> Compute the mass divergence and its partial sums in `work`, and this rank's vectors of their
  !> totals `sums`, in `block_size` columns after `offset` of the row `f` of `grid` at asin(`mu`).
  !> `surface` is that of `halo_t`. Summing by vector makes the result independent of the ranks.
  pure subroutine sum_mass_divergence(grid, offset, mu, surface, f, work, sums)
    type(layout_t), intent(in) :: grid
    integer, intent(in) :: offset
    real(dp), intent(in) :: mu
    real(wp), intent(in) :: surface(1 - offset:2*grid%nlon - offset, temperature:wind_v)
    real(wp), intent(in) :: f(lanes, 1 - offset:2*(grid%nlon + padding_points) - offset, &
                              grid%first_vector:grid%last_vector, term_count)
    real(wp), intent(inout) :: work(grid%first_index - 1:grid%last_index + lanes - 1, block_size, &
                                    workspace_count)
    real(wp), intent(inout) :: sums(block_size, grid%vector_count)
    real(wp) :: secant2, total
    integer(ip) :: c, vector, k

    secant2 = real(1/(1 - mu**2), wp)
    do vector = grid%first_vector, grid%last_level_vector
      do c = 1, block_size
        !$omp simd
        do k = 1, lanes
          work(lanes*(vector - 1) + k, c, mass_div) = &
            f(k, c, vector, divergence) + secant2*surface(c, wind_u)*f(k, c, vector, wind_u) &
            + secant2*surface(c, wind_v)*f(k, c, vector, wind_v)
        end do
      end do
    end do
    if (grid%has_surface) then
      work(grid%surface, :, mass_div) = 0
      sums(:, grid%vector_count) = 0  ! that vector may have no level
    end if
    do vector = grid%first_vector, grid%last_level_vector
      do c = 1, block_size
        total = work(lanes*(vector - 1) + 1, c, mass_div)
        do k = 2, lanes
          work(lanes*(vector - 1) + k, c, partial_sum) = total
          total = total + work(lanes*(vector - 1) + k, c, mass_div)
        end do
        sums(c, vector) = total
      end do
    end do
  end subroutine sum_mass_divergence

  !> Copy T, U and V to `work` from `block_size` columns after `offset` of the row `f` of `grid`,
  !> and from the adjacent levels of other ranks at `batch_index` of `halo`.
  pure subroutine load_columns(grid, offset, halo, batch_index, f, work)
    type(layout_t), intent(in) :: grid
    integer, intent(in) :: offset, batch_index
    type(halo_t), intent(in) :: halo
    real(wp), intent(in) :: f(lanes, 1 - offset:2*(grid%nlon + padding_points) - offset, &
                              grid%first_vector:grid%last_vector, term_count)
    real(wp), intent(inout) :: work(grid%first_index - 1:grid%last_index + lanes - 1, block_size, &
                                    workspace_count)
    integer(ip) :: c, vector, k

    do vector = grid%first_vector, grid%last_level_vector
      do c = 1, block_size
        !$omp simd
        do k = 1, lanes
          work(lanes*(vector - 1) + k, c, column_t) = f(k, c, vector, temperature)
          work(lanes*(vector - 1) + k, c, column_u) = f(k, c, vector, wind_u)
          work(lanes*(vector - 1) + k, c, column_v) = f(k, c, vector, wind_v)
        end do
      end do
    end do
    if (grid%first_vector > 1) work(grid%first_index - 1, :, column_t:column_v) = &
      halo%level_above(offset + 1:offset + block_size, :, batch_index)
    if (.not. grid%has_surface) work(grid%last_index + 1, :, column_t:column_v) = &
      halo%level_below(offset + 1:offset + block_size, :, batch_index)
  end subroutine load_columns

  !> Replace the fields by the terms in `block_size` columns after `offset` of the row `f` of
  !> `grid`, at asin(`mu`). The odd columns are northern. The profiles are those of `grid_terms_t`
  !> and `relaxation_t`, and `surface`, `sums` and `work` those of `sum_mass_divergence`.
  !> The vertical stencil reads one value beyond each end of a column, with a weight of zero.
  pure subroutine compute_block(grid, offset, mu, sigma_top, sigma_bottom, inverse_sigma, rate, &
                                intercept, slope, min_temperature, surface, sums, work, f)
    type(layout_t), intent(in) :: grid
    integer, intent(in) :: offset
    real(dp), intent(in) :: mu
    real(wp), dimension(lanes, grid%vector_count), intent(in) :: sigma_top, sigma_bottom, &
      inverse_sigma, rate, intercept, slope
    real(wp), intent(in) :: min_temperature, sums(block_size, grid%vector_count)
    real(wp), intent(in) :: surface(1 - offset:2*grid%nlon - offset, temperature:wind_v)
    real(wp), intent(in) :: work(grid%first_index - 1:grid%last_index + lanes - 1, block_size, &
                                 workspace_count)
    real(wp), intent(inout) :: f(lanes, 1 - offset:2*(grid%nlon + padding_points) - offset, &
                                 grid%first_vector:grid%last_vector, term_count)
    real(wp), parameter :: r = real(gas_constant, wp), t0 = real(reference_temperature, wp)
    ! q, R times its gradient, exp(kappa q), the Coriolis parameter, and the mass divergence summed
    ! over all vectors and those above. Separate arrays would exhaust the loop's address registers.
    integer, parameter :: q = 1, r_qx = 2, r_qy = 3, exner = 4, coriolis = 5, total = 6, above = 7
    real(wp) :: column(block_size, above)
    real(wp) :: secant2, thickness, sum_above, sum_through
    real(wp) :: u, v, t, div, absolute_vor, w_top, w_bottom, omega_by_p, equilibrium
    integer(ip) :: c, vector, k, j

    secant2 = real(1/(1 - mu**2), wp)
    thickness = 1.0_wp/grid%level_count
    column(:, coriolis) = real(2*rotation_rate*mu, wp)*[(1, -1, c=1, block_size/2)]
    column(:, q) = surface(1:block_size, temperature)
    column(:, r_qx) = r*surface(1:block_size, wind_u)
    column(:, r_qy) = r*surface(1:block_size, wind_v)
    column(:, exner) = exp(real(kappa, wp)*surface(1:block_size, temperature))
    column(:, total) = 0
    do vector = 1, grid%vector_count
      if (vector == grid%first_vector) column(:, above) = column(:, total)
      column(:, total) = column(:, total) + sums(:, vector)
    end do

    do vector = grid%first_vector, grid%last_level_vector
      do c = 1, block_size
        !$omp simd private(j, u, v, t, div, absolute_vor, sum_above, sum_through, w_top, w_bottom) &
        !$omp private(omega_by_p, equilibrium)
        do k = 1, lanes
          j = lanes*(vector - 1) + k
          u = work(j, c, column_u)
          v = work(j, c, column_v)
          t = work(j, c, column_t)
          div = f(k, c, vector, divergence)
          absolute_vor = f(k, c, vector, vorticity) + column(c, coriolis)
          sum_above = column(c, above) + work(j, c, partial_sum)
          sum_through = column(c, above) + (work(j, c, partial_sum) + work(j, c, mass_div))
          ! Sigma-dot at the layer's interfaces, divided by twice its thickness.
          w_top = 0.5_wp*(sigma_top(k, vector)*column(c, total) - sum_above)
          w_bottom = 0.5_wp*(sigma_bottom(k, vector)*column(c, total) - sum_through)
          omega_by_p = work(j, c, mass_div) - div - thickness*inverse_sigma(k, vector) &
                       *(sum_above + 0.5_wp*work(j, c, mass_div))
          equilibrium = compute_equilibrium_anomaly( &
            min_temperature, intercept(k, vector), slope(k, vector), column(c, q), column(c, exner))

          f(k, c, vector, force_u) = secant2*( &
            absolute_vor*v - column(c, r_qx)*t &
            - w_top*(u - work(j - 1, c, column_u)) - w_bottom*(work(j + 1, c, column_u) - u))
          f(k, c, vector, force_v) = secant2*( &
            -absolute_vor*u - column(c, r_qy)*t &
            - w_top*(v - work(j - 1, c, column_v)) - w_bottom*(work(j + 1, c, column_v) - v))
          f(k, c, vector, flux_u) = secant2*t*u
          f(k, c, vector, flux_v) = secant2*t*v
          f(k, c, vector, heating) = &
            t*div + real(kappa, wp)*(t + t0)*omega_by_p &
            - w_top*(t - work(j - 1, c, column_t)) - w_bottom*(work(j + 1, c, column_t) - t) &
            - rate(k, vector)*(t - equilibrium)
          f(k, c, vector, energy) = 0.5_wp*secant2*(u**2 + v**2)
        end do
      end do
      column(:, above) = column(:, above) + sums(:, vector)
    end do
    if (.not. grid%has_surface) return
    k = get_lane(grid%surface)
    f(k, 1:block_size, grid%vector_count, flux_v:flux_u) = 0
    f(k, 1:block_size, grid%vector_count, heating) = -thickness*column(:, total)
    f(k, 1:block_size, grid%vector_count, energy) = exp(surface(1:block_size, temperature)) - 1
  end subroutine compute_block

end module grid_terms
