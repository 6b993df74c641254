// For LD_PRELOAD: a file system that has no locks, as Lustre is when mounted without them.
#include <cerrno>

extern "C" [[gnu::visibility("default")]] int flock(int /*descriptor*/, int /*operation*/) {
  errno = ENOSYS;
  return -1;
}
