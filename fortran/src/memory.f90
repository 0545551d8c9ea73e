!> Aligned allocation of the arrays that live until the program ends.
module memory
  use, intrinsic :: iso_c_binding, only: c_int, c_intptr_t, c_loc, c_ptr, c_size_t
  use kinds, only: value_bytes, wp
  implicit none (type, external)
  private
  public :: allocate_aligned, align_array, cache_line_length

  integer, parameter :: cache_line_length = 64/value_bytes
  integer, parameter :: huge_page_length = 2*1024**2/value_bytes
  !> Linux's advice to use transparent huge pages. Elsewhere madvise rejects it, which is harmless.
  integer(c_int), parameter :: madv_hugepage = 14

  real(wp), pointer, contiguous :: arena(:) => null()  !< the unused part of the last huge pages

  interface
    !> madvise(2): apply `advice` to `byte_count` bytes from `address`, and return 0 on success.
    integer(c_int) function c_madvise(address, byte_count, advice) bind(c, name="madvise")
      import :: c_int, c_ptr, c_size_t
      implicit none (type, external)
      type(c_ptr), value, intent(in) :: address
      integer(c_size_t), value, intent(in) :: byte_count
      integer(c_int), value, intent(in) :: advice
    end function c_madvise
  end interface

contains

  !> Return `length` zeros that start on a cache line. They are in huge pages where the system has
  !> them, because the transforms access too many small pages for the TLB.
  function allocate_aligned(length) result(array)
    integer, intent(in) :: length
    real(wp), pointer, contiguous :: array(:)
    integer :: padded_length

    padded_length = cache_line_length*(length/cache_line_length + 1)
    if (.not. associated(arena)) call allocate_arena(padded_length)
    if (size(arena) <= padded_length) call allocate_arena(padded_length)
    array => arena(:length)
    arena => arena(padded_length + 1:)
    array = 0
  end function allocate_aligned

  !> Point `arena` at new huge pages with more than `min_length` values.
  subroutine allocate_arena(min_length)
    integer, intent(in) :: min_length
    real(wp), pointer, contiguous :: buffer(:)
    integer :: length, status

    length = huge_page_length*(min_length/huge_page_length + 1)
    allocate (buffer(length + huge_page_length))
    arena => align_array(buffer, length, huge_page_length)
    status = c_madvise(c_loc(arena), int(length, c_size_t)*value_bytes, madv_hugepage)
  end subroutine allocate_arena

  !> Return the first `length` values of `buffer(length + alignment)` whose address is a multiple
  !> of `alignment` values.
  function align_array(buffer, length, alignment) result(array)
    real(wp), pointer, contiguous, intent(in) :: buffer(:)
    integer, intent(in) :: length, alignment
    real(wp), pointer, contiguous :: array(:)
    integer(c_intptr_t) :: address
    integer :: offset

    address = transfer(c_loc(buffer), address)
    offset = int(modulo(-address, int(alignment, c_intptr_t)*value_bytes))/value_bytes
    array => buffer(offset + 1:offset + length)
  end function align_array

end module memory
