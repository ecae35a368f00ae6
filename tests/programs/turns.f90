! Gives the size of a team of `wanted` threads, or 0 if they did not share a loop, and the id of its last thread.
subroutine turn(wanted, size, last) bind(c)
  use omp_lib
  use iso_c_binding
  implicit none
  integer(c_int), value :: wanted
  integer(c_int) :: size, last, steps, index
  interface
    integer(c_int) function gettid() bind(c)
      import
    end function
  end interface
  call omp_set_num_threads(int(wanted, 8))
  steps = 0
  !$omp parallel reduction(+: steps)
  !$omp do schedule(runtime)
  do index = 1, 1000
    steps = steps + 1
  end do
  if (omp_get_thread_num() == omp_get_max_threads() - 1) then
    size = omp_get_num_threads()
    last = gettid()
  end if
  !$omp end parallel
  if (steps /= 1000) size = 0
end subroutine
