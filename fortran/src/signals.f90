!> Records SIGTERM and SIGUSR1, which request a restart file and termination.
module signals
  use, intrinsic :: iso_c_binding, only: c_funloc, c_funptr, c_int
  implicit none (type, external)
  private
  public :: install_signal_handlers, received_signal

  integer(c_int), volatile, protected :: received_signal = 0  !< its number, or 0 if none
  !> SIGTERM, SIGUSR1 on Linux, and SIGUSR1 on macOS.
  integer(c_int), parameter :: handled_signals(*) = [15, 10, 30]

  interface
    !> signal(2): install `handler` for `signal_number`, and return the previous handler.
    type(c_funptr) function c_signal(signal_number, handler) bind(c, name="signal")
      import :: c_funptr, c_int
      implicit none (type, external)
      integer(c_int), value, intent(in) :: signal_number
      type(c_funptr), value, intent(in) :: handler
    end function c_signal
  end interface

contains

  !> Install `record_signal` as the handler of each of `handled_signals`.
  subroutine install_signal_handlers()
    type(c_funptr) :: previous_handler
    integer :: i

    do i = 1, size(handled_signals)
      previous_handler = c_signal(handled_signals(i), c_funloc(record_signal))
    end do
  end subroutine install_signal_handlers

  !> Store `signal_number` in `received_signal`, which the time loop polls.
  subroutine record_signal(signal_number) bind(c)
    integer(c_int), value, intent(in) :: signal_number

    received_signal = signal_number
  end subroutine record_signal

end module signals
