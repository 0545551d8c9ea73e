!> MPI start-up, termination and global reductions.
!>
!> A run on one rank never initialises MPI, which takes longer than a short run.
module parallel
  use, intrinsic :: iso_fortran_env, only: error_unit
  use mpi_f08, only: MPI_Abort, MPI_Allreduce, MPI_Comm_rank, MPI_Comm_size, MPI_COMM_WORLD, &
    MPI_DOUBLE_PRECISION, MPI_Finalize, MPI_IN_PLACE, MPI_Init, MPI_MAX, MPI_Reduce, MPI_SUM
  use kinds, only: dp
  use profiling, only: begin_wait, end_wait
  implicit none (type, external)
  private
  public :: rank, rank_count, initialize_mpi, finalize_run, abort_run, allreduce_max, reduce_sum
  public :: invalid_input, unstable, write_failed, format_integer

  integer, protected :: rank = 0, rank_count = 1

  !> A class of fatal error. Programs read `code` from the log line "ERROR[code]: message".
  type :: error_kind_t
    character(len=13) :: code
    integer :: exit_status
  end type error_kind_t

  type(error_kind_t), parameter :: invalid_input = error_kind_t("invalid_input", 1)
  type(error_kind_t), parameter :: unstable = error_kind_t("unstable", 1)
  !> EX_IOERR: a separate status, because on a full disk the log cannot be written either.
  type(error_kind_t), parameter :: write_failed = error_kind_t("write_failed", 74)

contains

  !> Initialise MPI, and abort unless it has `expected_rank_count` ranks.
  subroutine initialize_mpi(expected_rank_count)
    integer, intent(in) :: expected_rank_count

    if (expected_rank_count == 1) return
    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_size(MPI_COMM_WORLD, rank_count)
    if (rank_count /= expected_rank_count) then
      call abort_run(invalid_input, "groups * team is "//format_integer(expected_rank_count) &
                     //", but the size of MPI_COMM_WORLD is "//format_integer(rank_count))
    end if
  end subroutine initialize_mpi

  !> Finalise MPI and exit with `exit_status`. Collective.
  subroutine finalize_run(exit_status)
    integer, intent(in) :: exit_status

    if (rank_count > 1) call MPI_Finalize()
    stop exit_status, quiet=.true.
  end subroutine finalize_run

  !> Log the code of `error_kind` and `message`, and terminate all ranks. Any one rank may call it.
  subroutine abort_run(error_kind, message)
    type(error_kind_t), intent(in) :: error_kind
    character(len=*), intent(in) :: message

    write (error_unit, "(a)") "ERROR["//trim(error_kind%code)//"]: "//message
    flush (error_unit)
    if (rank_count > 1) call MPI_Abort(MPI_COMM_WORLD, error_kind%exit_status)
    stop error_kind%exit_status, quiet=.true.
  end subroutine abort_run

  !> Return `number` in decimal without padding, for a message.
  pure function format_integer(number) result(text)
    integer, intent(in) :: number
    character(len=:), allocatable :: text
    character(len=range(number) + 2) :: buffer

    write (buffer, "(i0)") number
    text = trim(buffer)
  end function format_integer

  !> Replace each element of `values(:)` by its maximum over all ranks. Collective.
  subroutine allreduce_max(values)
    real(dp), intent(inout), contiguous :: values(:)

    if (rank_count == 1) return
    call begin_wait()
    call MPI_Allreduce(MPI_IN_PLACE, values, size(values), MPI_DOUBLE_PRECISION, MPI_MAX, &
                       MPI_COMM_WORLD)
    call end_wait()
  end subroutine allreduce_max

  !> Replace `values(length)` on rank 0 by its sum over all ranks. Collective.
  !> This is an exact gather if each element is non-zero on at most one rank.
  subroutine reduce_sum(length, values)
    integer, intent(in) :: length
    real(dp), intent(inout) :: values(length)
    real(dp) :: unused(1)

    if (rank_count == 1) return
    if (rank == 0) then
      call MPI_Reduce(MPI_IN_PLACE, values, length, MPI_DOUBLE_PRECISION, MPI_SUM, 0, &
                      MPI_COMM_WORLD)
    else
      call MPI_Reduce(values, unused, length, MPI_DOUBLE_PRECISION, MPI_SUM, 0, MPI_COMM_WORLD)
    end if
  end subroutine reduce_sum

end module parallel
