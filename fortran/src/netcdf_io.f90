!> NetCDF input and atomic output. Only rank 0 writes; on other ranks the output calls are no-ops.
module netcdf_io
  use, intrinsic :: iso_c_binding, only: c_char, c_int, c_null_char, c_ptr
  use netcdf, only: nf90_64bit_offset, nf90_close, nf90_create, nf90_def_dim, nf90_def_var, &
    nf90_double, nf90_enddef, nf90_get_var, nf90_global, nf90_inq_dimid, nf90_inq_varid, &
    nf90_inquire_dimension, nf90_noerr, nf90_nofill, nf90_nowrite, nf90_open, nf90_put_att, &
    nf90_put_var, nf90_set_fill, nf90_strerror, nf90_unlimited
  use kinds, only: dp
  use parallel, only: abort_run, format_integer, invalid_input, rank, write_failed
  implicit none (type, external)
  private
  public :: output_file_t, create_output_file, input_file_t, open_input_file, unlimited

  integer, parameter :: unlimited = nf90_unlimited
  integer, parameter :: max_variable_count = 40  !< a history file with every field has 22
  character(len=*), parameter :: temporary_suffix = ".part"

  type :: variable_t
    integer :: id
    integer, allocatable :: shape(:)
    real(dp), allocatable :: values(:)
  end type variable_t

  !> Values are buffered until `commit_file`, so that one call defines and fills a variable.
  type :: output_file_t
    character(len=:), allocatable :: path
    integer :: id, variable_count = 0
    type(variable_t) :: variables(max_variable_count)
  contains
    procedure :: add_dimension, add_variable, add_attribute, commit_file
  end type output_file_t

  type :: input_file_t
    character(len=:), allocatable :: path
    integer :: id
  contains
    procedure :: get_dimension_length, require_dimension, has_variable, read_array, read_scalar, &
      close_file
  end type input_file_t

  interface
    !> rename(2): move `old_path` to `new_path` atomically, and return 0 on success.
    integer(c_int) function c_rename(old_path, new_path) bind(c, name="rename")
      import :: c_char, c_int
      implicit none (type, external)
      ! allow(assumed-size)
      character(kind=c_char), intent(in) :: old_path(*), new_path(*)
    end function c_rename
    !> fopen(3): open `path` in `mode`, and return the stream.
    type(c_ptr) function c_fopen(path, mode) bind(c, name="fopen")
      import :: c_char, c_ptr
      implicit none (type, external)
      ! allow(assumed-size)
      character(kind=c_char), intent(in) :: path(*), mode(*)
    end function c_fopen
    !> fileno(3): return the file descriptor of `stream`.
    integer(c_int) function c_fileno(stream) bind(c, name="fileno")
      import :: c_int, c_ptr
      implicit none (type, external)
      type(c_ptr), value, intent(in) :: stream
    end function c_fileno
    !> fclose(3): close `stream`, and return 0 on success.
    integer(c_int) function c_fclose(stream) bind(c, name="fclose")
      import :: c_int, c_ptr
      implicit none (type, external)
      type(c_ptr), value, intent(in) :: stream
    end function c_fclose
    !> fsync(2): flush `descriptor` to storage, and return 0 on success.
    integer(c_int) function c_fsync(descriptor) bind(c, name="fsync")
      import :: c_int
      implicit none (type, external)
      integer(c_int), value, intent(in) :: descriptor
    end function c_fsync
  end interface

contains

  !> Abort if the NetCDF `status` is an error, naming the file `path` and the `context`.
  subroutine check_status(status, path, context)
    integer, intent(in) :: status
    character(len=*), intent(in) :: path, context

    if (status == nf90_noerr) return
    call abort_run(invalid_input, path//": "//context//": "//trim(nf90_strerror(status)))
  end subroutine check_status

  !> Abort if the NetCDF `status` of a write to `path` is an error. A positive status is an errno.
  subroutine check_write_status(status, path)
    integer, intent(in) :: status
    character(len=*), intent(in) :: path

    if (status > 0) then
      call abort_run(write_failed, path//": cannot write: "//trim(nf90_strerror(status)))
    end if
    call check_status(status, path, "cannot write")
  end subroutine check_write_status

  !> Create a temporary file that `commit_file` renames to `path`.
  type(output_file_t) function create_output_file(path) result(self)
    character(len=*), intent(in) :: path
    integer :: previous_fill_mode

    self%path = path
    if (rank > 0) return
    call check_write_status(nf90_create(path//temporary_suffix, nf90_64bit_offset, self%id), path)
    call check_write_status(nf90_set_fill(self%id, nf90_nofill, previous_fill_mode), path)
  end function create_output_file

  !> Define the dimension `name` with `length` elements, which may be `unlimited`.
  subroutine add_dimension(self, name, length)
    class(output_file_t), intent(inout) :: self
    character(len=*), intent(in) :: name
    integer, intent(in) :: length
    integer :: id

    if (rank == 0) call check_status(nf90_def_dim(self%id, name, length, id), self%path, name)
  end subroutine add_dimension

  !> Define the variable `name` with `units` and `long_name`, and buffer its flattened `values(:)`.
  !> `dimensions` are blank-separated, fastest-varying first. An unlimited one gets one record.
  subroutine add_variable(self, name, dimensions, values, units, long_name)
    class(output_file_t), intent(inout) :: self
    character(len=*), intent(in) :: name, dimensions, units, long_name
    real(dp), intent(in) :: values(:)
    character(len=:), allocatable :: remaining
    integer, allocatable :: dimension_ids(:)
    integer :: id, length, separator

    if (rank > 0) return
    self%variable_count = self%variable_count + 1
    associate (variable => self%variables(self%variable_count))
      allocate (dimension_ids(0), variable%shape(0))
      remaining = dimensions//" "
      do while (len_trim(remaining) > 0)
        separator = index(remaining, " ")
        call check_status(nf90_inq_dimid(self%id, remaining(:separator - 1), id), self%path, name)
        call check_status(nf90_inquire_dimension(self%id, id, len=length), self%path, name)
        dimension_ids = [dimension_ids, id]
        variable%shape = [variable%shape, max(length, 1)]
        remaining = remaining(separator + 1:)
      end do
      call check_status(nf90_def_var(self%id, name, nf90_double, dimension_ids, variable%id), &
                        self%path, name)
      variable%values = values
    end associate
    if (units /= "") call self%add_attribute("units", units)
    call self%add_attribute("long_name", long_name)
  end subroutine add_variable

  !> Set the attribute `name` of the last variable to `text`. Before any variable, it is global.
  subroutine add_attribute(self, name, text)
    class(output_file_t), intent(inout) :: self
    character(len=*), intent(in) :: name, text
    integer :: variable_id

    if (rank > 0) return
    variable_id = nf90_global
    if (self%variable_count > 0) variable_id = self%variables(self%variable_count)%id
    call check_status(nf90_put_att(self%id, variable_id, name, text), self%path, name)
  end subroutine add_attribute

  !> Write the buffered values, fsync the temporary file and rename it to `self%path`.
  subroutine commit_file(self)
    class(output_file_t), intent(inout) :: self
    character(len=:), allocatable :: temporary_path
    type(c_ptr) :: stream
    integer :: i, close_status

    if (rank > 0) return
    call check_write_status(nf90_enddef(self%id), self%path)
    do i = 1, self%variable_count
      associate (variable => self%variables(i))
        call check_write_status( &
          nf90_put_var(self%id, variable%id, variable%values, count=[variable%shape, 1]), self%path)
      end associate
    end do
    call check_write_status(nf90_close(self%id), self%path)
    temporary_path = self%path//temporary_suffix//c_null_char
    stream = c_fopen(temporary_path, "r+"//c_null_char)
    if (c_fsync(c_fileno(stream)) /= 0) call abort_run(write_failed, self%path//": fsync failed")
    close_status = c_fclose(stream)
    if (c_rename(temporary_path, self%path//c_null_char) /= 0) then
      call abort_run(write_failed, self%path//": rename failed")
    end if
  end subroutine commit_file

  !> Open the NetCDF file `path` for reading.
  type(input_file_t) function open_input_file(path) result(self)
    character(len=*), intent(in) :: path

    self%path = path
    call check_status(nf90_open(path, nf90_nowrite, self%id), path, "cannot open")
  end function open_input_file

  !> Return the length of the dimension `name`.
  integer function get_dimension_length(self, name) result(length)
    class(input_file_t), intent(in) :: self
    character(len=*), intent(in) :: name
    integer :: id

    call check_status(nf90_inq_dimid(self%id, name, id), self%path, name)
    call check_status(nf90_inquire_dimension(self%id, id, len=length), self%path, name)
  end function get_dimension_length

  !> Abort unless the dimension `name` has `expected_length` elements.
  subroutine require_dimension(self, name, expected_length)
    class(input_file_t), intent(in) :: self
    character(len=*), intent(in) :: name
    integer, intent(in) :: expected_length
    integer :: length

    length = self%get_dimension_length(name)
    if (length == expected_length) return
    call abort_run(invalid_input, self%path//": dimension "//name//" has length " &
                   //format_integer(length)//", but the model's truncation and levels require " &
                   //format_integer(expected_length))
  end subroutine require_dimension

  !> Return whether the file contains the variable `name`.
  logical function has_variable(self, name)
    class(input_file_t), intent(in) :: self
    character(len=*), intent(in) :: name
    integer :: id

    has_variable = nf90_inq_varid(self%id, name, id) == nf90_noerr
  end function has_variable

  !> Return the flattened hyperslab of the variable `name` that starts at its first element and has
  !> the shape `extent(:)`, fastest-varying dimension first.
  function read_array(self, name, extent) result(values)
    class(input_file_t), intent(in) :: self
    character(len=*), intent(in) :: name
    integer, intent(in) :: extent(:)
    real(dp), allocatable :: values(:)
    integer :: id

    allocate (values(product(extent)))
    call check_status(nf90_inq_varid(self%id, name, id), self%path, name)
    call check_status(nf90_get_var(self%id, id, values, count=[extent, 1]), self%path, name)
  end function read_array

  !> Return the value of the scalar variable `name`.
  real(dp) function read_scalar(self, name) result(scalar)
    class(input_file_t), intent(in) :: self
    character(len=*), intent(in) :: name

    scalar = sum(self%read_array(name, [1]))
  end function read_scalar

  !> Close the input file `self`.
  subroutine close_file(self)
    class(input_file_t), intent(inout) :: self

    call check_status(nf90_close(self%id), self%path, "cannot close")
  end subroutine close_file

end module netcdf_io
