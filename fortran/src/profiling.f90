!> Counters of this rank's communication, which the namelist's `profile` reports.
module profiling
  use kinds, only: dp
  implicit none (type, external)
  private
  public :: counters, reset_counters, count_message, count_barrier, begin_wait, end_wait

  type :: counters_t
    real(dp) :: message_count = 0, byte_count = 0  !< sent to other nodes
    real(dp) :: barrier_count = 0                  !< within the node
    real(dp) :: wait_seconds = 0                   !< CPU time of blocking MPI calls
  end type counters_t

  type(counters_t), protected :: counters
  logical :: is_timing = .false.
  real(dp) :: wait_start_time
  !> The CPU time of one call of `cpu_time`, a system call. Of the two calls around a wait, that
  !> much falls outside the measured interval, and would count as work.
  real(dp) :: timer_seconds = 0

contains

  !> Set `counters` to zero. Waits are timed only if `times_waits`, since that needs system calls.
  subroutine reset_counters(times_waits)
    logical, intent(in) :: times_waits

    counters = counters_t()
    is_timing = times_waits
    if (is_timing) timer_seconds = measure_timer_seconds()
  end subroutine reset_counters

  !> Return the CPU time of one call of `cpu_time`, s: the least of several means, with warm caches.
  real(dp) function measure_timer_seconds() result(seconds)
    integer, parameter :: sample_count = 5, call_count = 20
    real(dp) :: times(0:call_count)
    integer :: sample, i

    seconds = huge(seconds)
    do sample = 1, sample_count
      do i = 0, call_count
        call cpu_time(times(i))
      end do
      seconds = min(seconds, (times(call_count) - times(0))/call_count)
    end do
  end function measure_timer_seconds

  !> Add one message of `byte_count` bytes to `counters`.
  subroutine count_message(byte_count)
    integer, intent(in) :: byte_count

    counters%message_count = counters%message_count + 1
    counters%byte_count = counters%byte_count + byte_count
  end subroutine count_message

  !> Add one barrier to `counters`.
  subroutine count_barrier()
    counters%barrier_count = counters%barrier_count + 1
  end subroutine count_barrier

  !> Record the CPU time before a blocking MPI call.
  subroutine begin_wait()
    if (is_timing) call cpu_time(wait_start_time)
  end subroutine begin_wait

  !> Add the CPU time since `begin_wait` to `counters`.
  subroutine end_wait()
    real(dp) :: end_time

    if (.not. is_timing) return
    call cpu_time(end_time)
    counters%wait_seconds = counters%wait_seconds + (end_time - wait_start_time) + timer_seconds
  end subroutine end_wait

end module profiling
