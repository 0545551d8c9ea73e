!> Subsets of the ranks that exchange an array, and the memory that they share within a node.
module communicators
  use, intrinsic :: iso_c_binding, only: c_f_pointer, c_ptr
  use mpi_f08, only: MPI_ADDRESS_KIND, MPI_Allgather, MPI_Barrier, MPI_Bcast, MPI_Comm, &
    MPI_Comm_free, MPI_Comm_rank, MPI_Comm_size, MPI_Comm_split, MPI_Comm_split_type, &
    MPI_COMM_TYPE_SHARED, MPI_COMM_WORLD, MPI_INFO_NULL, MPI_INTEGER, MPI_MODE_NOCHECK, MPI_Win, &
    MPI_Win_allocate_shared, MPI_Win_lock_all, MPI_Win_shared_query, MPI_Win_sync
  use kinds, only: value_bytes, wp
  use memory, only: align_array, allocate_aligned, cache_line_length
  use parallel, only: rank
  use profiling, only: begin_wait, count_barrier, end_wait
  use settings, only: shared_memory, shared_memory_ranks
  implicit none (type, external)
  private
  public :: communicator_t, create_communicator, shared_array_t

  !> A node is the subset of a communicator's ranks that share memory.
  type :: communicator_t
    type(MPI_Comm) :: comm, node_comm
    integer :: size = 1, local_rank = 0
    integer :: node_size = 1, node_rank = 0
    integer, allocatable :: node(:)  !< (0:size - 1) each rank's node, identified by its lowest rank
  contains
    procedure :: allocate_shared
  end type communicator_t

  !> An array of which each node of a communicator has one copy.
  type :: shared_array_t
    real(wp), pointer, contiguous :: flat(:) => null()
    logical :: is_shared = .false.  !< whether the node has other ranks
    type(MPI_Comm) :: node_comm
    type(MPI_Win) :: window
  contains
    procedure :: synchronize_node
  end type shared_array_t

contains

  !> Return the communicator of the `size` ranks that pass the same `color`. Collective.
  type(communicator_t) function create_communicator(color, size) result(self)
    integer, intent(in) :: color, size
    type(MPI_Comm) :: host_comm
    integer :: memory_domain, node

    self%size = size
    allocate (self%node(0:size - 1), source=0)
    if (size == 1) return
    call MPI_Comm_split(MPI_COMM_WORLD, color, rank, self%comm)
    call MPI_Comm_rank(self%comm, self%local_rank)

    memory_domain = 0
    if (shared_memory_ranks > 0) memory_domain = rank/shared_memory_ranks
    if (.not. shared_memory) memory_domain = rank
    call MPI_Comm_split_type(self%comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, host_comm)
    call MPI_Comm_split(host_comm, memory_domain, rank, self%node_comm)
    call MPI_Comm_free(host_comm)
    call MPI_Comm_size(self%node_comm, self%node_size)
    call MPI_Comm_rank(self%node_comm, self%node_rank)
    node = self%local_rank
    call MPI_Bcast(node, 1, MPI_INTEGER, 0, self%node_comm)
    call MPI_Allgather(node, 1, MPI_INTEGER, self%node, 1, MPI_INTEGER, self%comm)
  end function create_communicator

  !> Return `length` aligned zeros that the ranks of this node share. Collective.
  type(shared_array_t) function allocate_shared(self, length) result(array)
    class(communicator_t), intent(in) :: self
    integer, intent(in) :: length
    real(wp), pointer, contiguous :: buffer(:)
    type(c_ptr) :: address
    integer(MPI_ADDRESS_KIND) :: byte_count
    integer :: displacement_unit

    if (self%node_size == 1) then
      array%flat => allocate_aligned(length)
      return
    end if
    byte_count = 0
    if (self%node_rank == 0) then
      byte_count = int(length + cache_line_length, MPI_ADDRESS_KIND)*value_bytes
    end if
    array%is_shared = .true.
    array%node_comm = self%node_comm
    call MPI_Win_allocate_shared(byte_count, 1, MPI_INFO_NULL, self%node_comm, address, &
                                 array%window)
    call MPI_Win_shared_query(array%window, 0, byte_count, displacement_unit, address)
    call MPI_Win_lock_all(MPI_MODE_NOCHECK, array%window)
    call c_f_pointer(address, buffer, [length + cache_line_length])
    array%flat => align_array(buffer, length, cache_line_length)
    if (self%node_rank == 0) array%flat = 0
    call array%synchronize_node()
  end function allocate_shared

  !> Wait for the ranks that share `self`, and make their writes to it visible.
  subroutine synchronize_node(self)
    class(shared_array_t), intent(in) :: self

    if (.not. self%is_shared) return
    call MPI_Win_sync(self%window)
    call count_barrier()
    call begin_wait()
    call MPI_Barrier(self%node_comm)
    call end_wait()
    call MPI_Win_sync(self%window)
  end subroutine synchronize_node

end module communicators
