!> Redistribution of an array's cells among the ranks of a communicator.
!>
!> Each node has one copy of the array at full size, and keeps only the cells that its ranks use up
!> to date. Within a node a transpose is therefore a barrier. Between nodes, each rank sends one
!> message to one rank of every node that needs its cells, and that rank unpacks it for the node.
module transposes
  use mpi_f08, only: MPI_Datatype, MPI_DOUBLE_PRECISION, MPI_Irecv, MPI_Isend, MPI_REAL, &
    MPI_Request, MPI_STATUSES_IGNORE, MPI_Waitall
  use communicators, only: communicator_t, shared_array_t
  use kinds, only: dp, value_bytes, wp
  use memory, only: allocate_aligned
  use profiling, only: begin_wait, count_message, end_wait
  implicit none (type, external)
  private
  public :: transpose_t, create_transpose, create_all_gather, no_rank

  integer, parameter :: no_rank = -1  !< the sender of a cell that is never sent

  type :: message_t
    integer :: peer                   !< the rank that receives or sends it
    integer, allocatable :: cells(:)
    real(wp), pointer, contiguous :: buffer(:) => null()
  end type message_t

  type :: transpose_t
    type(communicator_t) :: communicator
    integer :: cell_length  !< values in a cell
    type(message_t), allocatable :: outgoing(:), incoming(:)
  contains
    procedure :: exchange_cells
  end type transpose_t

contains

  !> Return the transpose in which rank `sender(cell)` of `communicator` has written each cell of
  !> `cell_length` values, and ranks `first_reader(cell)` to `last_reader(cell)` read it next.
  type(transpose_t) function create_transpose(communicator, cell_length, sender, first_reader, &
                                              last_reader) result(self)
    type(communicator_t), intent(in) :: communicator
    integer, intent(in) :: cell_length, sender(:), first_reader(:), last_reader(:)
    integer :: peer

    self%communicator = communicator
    self%cell_length = cell_length
    allocate (self%outgoing(0), self%incoming(0))
    do peer = 0, communicator%size - 1
      call append_message(self%outgoing, communicator%local_rank, peer)
      call append_message(self%incoming, peer, communicator%local_rank)
    end do

  contains

    !> Append the message from rank `source` to rank `destination`, if any, to `messages(:)`.
    subroutine append_message(messages, source, destination)
      type(message_t), allocatable, intent(inout) :: messages(:)
      integer, intent(in) :: source, destination
      type(message_t) :: message
      logical, allocatable :: is_sent(:)
      integer :: cell

      if (.not. is_receiver(communicator, source, destination)) return
      is_sent = sender == source
      do cell = 1, size(sender)
        if (.not. is_sent(cell)) cycle
        is_sent(cell) = any(communicator%node(first_reader(cell):last_reader(cell)) &
                            == communicator%node(destination))
      end do
      if (.not. any(is_sent)) return
      message%peer = peer
      message%cells = pack([(cell, cell=1, size(sender))], is_sent)
      message%buffer => allocate_aligned(cell_length*size(message%cells))
      messages = [messages, message]
    end subroutine append_message

  end function create_transpose

  !> Return the transpose in which every rank of `communicator` reads each cell of `cell_length`
  !> values, which rank `sender(cell)` has written.
  type(transpose_t) function create_all_gather(communicator, cell_length, sender) result(self)
    type(communicator_t), intent(in) :: communicator
    integer, intent(in) :: cell_length, sender(:)

    self = create_transpose(communicator, cell_length, sender, spread(0, 1, size(sender)), &
                            spread(communicator%size - 1, 1, size(sender)))
  end function create_all_gather

  !> Return whether rank `destination` of `communicator` receives the cells of rank `source` for its
  !> node. Ranks with the same index within their nodes are paired, which balances the unpacking.
  pure logical function is_receiver(communicator, source, destination)
    type(communicator_t), intent(in) :: communicator
    integer, intent(in) :: source, destination
    integer :: source_index, destination_index, node_size

    source_index = count(communicator%node(:source - 1) == communicator%node(source))
    destination_index = count(communicator%node(:destination - 1) == communicator%node(destination))
    node_size = count(communicator%node == communicator%node(destination))
    is_receiver = communicator%node(source) /= communicator%node(destination) &
                  .and. mod(source_index, node_size) == destination_index
  end function is_receiver

  !> Make the cells of `array` available to their readers. Collective.
  subroutine exchange_cells(self, array)
    class(transpose_t), intent(in) :: self
    type(shared_array_t), intent(inout) :: array

    if (self%communicator%size == 1) return
    call exchange_messages(self, size(array%flat)/self%cell_length, array%flat)
    call array%synchronize_node()
  end subroutine exchange_cells

  !> Send and receive the messages of `self` for `array(cell_length, cell_count)`.
  subroutine exchange_messages(self, cell_count, array)
    type(transpose_t), intent(in) :: self
    integer, intent(in) :: cell_count
    real(wp), intent(inout) :: array(self%cell_length, cell_count)
    type(MPI_Request) :: receives(size(self%incoming)), sends(size(self%outgoing))
    type(MPI_Datatype) :: datatype
    real(wp), pointer, contiguous :: buffer(:, :)
    integer :: i

    datatype = merge(MPI_DOUBLE_PRECISION, MPI_REAL, wp == dp)
    do i = 1, size(self%incoming)
      associate (message => self%incoming(i))
        call MPI_Irecv(message%buffer, size(message%buffer), datatype, message%peer, 0, &
                       self%communicator%comm, receives(i))
      end associate
    end do
    do i = 1, size(self%outgoing)
      associate (message => self%outgoing(i))
        buffer(1:self%cell_length, 1:size(message%cells)) => message%buffer
        buffer = array(:, message%cells)
        call MPI_Isend(message%buffer, size(buffer), datatype, message%peer, 0, &
                       self%communicator%comm, sends(i))
        call count_message(size(buffer)*value_bytes)
      end associate
    end do
    call wait_for_requests(receives)
    do i = 1, size(self%incoming)
      associate (message => self%incoming(i))
        buffer(1:self%cell_length, 1:size(message%cells)) => message%buffer
        array(:, message%cells) = buffer
      end associate
    end do
    call wait_for_requests(sends)
  end subroutine exchange_messages

  !> Block until all of `requests(:)` have completed.
  subroutine wait_for_requests(requests)
    type(MPI_Request), intent(inout) :: requests(:)

    if (size(requests) == 0) return
    call begin_wait()
    call MPI_Waitall(size(requests), requests, MPI_STATUSES_IGNORE)
    call end_wait()
  end subroutine wait_for_requests

end module transposes
