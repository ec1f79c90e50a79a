// A large graph is millions of small allocations, which take a quarter of the time with glibc's
// allocator. Only a program may replace it, so the libraries do without.

#include <mimalloc-new-delete.h>
