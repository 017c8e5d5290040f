// Clang turns OpenMP's directives into calls to LLVM's runtime, but PyTorch usually loads GNU's,
// and a second pool of threads would fight the first for the cores. So these pass the calls on to
// GNU's interface, which LLVM's and Intel's runtimes have too. They cover `parallel`, `for` and
// `barrier`. With any other directive, or a reduction, the library does not load.

#ifdef __clang__

#include <stdarg.h>

#include "vectors.h"

void GOMP_parallel(void (*)(void *), void *, unsigned threads, unsigned flags);
void GOMP_parallel_start(void (*)(void *), void *, unsigned threads), GOMP_parallel_end(void);
void GOMP_barrier(void), GOMP_loop_end_nowait(void);
typedef _Bool Start(long first, long end, long step, long chunk, long *from, long *to);
typedef _Bool Next(long *from, long *to);
Start GOMP_loop_dynamic_start, GOMP_loop_guided_start;
Next GOMP_loop_dynamic_next, GOMP_loop_guided_next;

#pragma GCC visibility push(hidden)

#define CALLER void *place, int32_t caller  // for LLVM's own bookkeeping

enum { STATIC_CHUNKS = 33, GUIDED = 36, KIND = 0xFF, MOST_SHARED = 32 };

typedef struct {
  void (*body)();
  void *shared[MOST_SHARED];
} Region;

static _Thread_local unsigned team_size;
static _Thread_local struct { long count, chunk, is_guided, has_started; } loop;

int32_t __kmpc_global_thread_num(void *place) { return 0; }
void __kmpc_push_num_threads(CALLER, int32_t threads) { team_size = threads; }
void __kmpc_serialized_parallel(CALLER) { GOMP_parallel_start(0, 0, 1); }
void __kmpc_end_serialized_parallel(CALLER) { GOMP_parallel_end(); }
void __kmpc_barrier(CALLER) { GOMP_barrier(); }
void __kmpc_for_static_fini(CALLER) {}

// The body takes an argument for each variable that it shares, and ignores any more.
static void enter(void *region) {
  void **s = ((Region *)region)->shared;
  int32_t caller = 0;
#define EIGHT(i) s[i], s[i + 1], s[i + 2], s[i + 3], s[i + 4], s[i + 5], s[i + 6], s[i + 7]
  ((Region *)region)->body(&caller, &caller, EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24));
}

void __kmpc_fork_call(void *place, int32_t count, void (*body)(), ...) {
  if (count > MOST_SHARED) __builtin_trap();
  Region region = {body};
  va_list shared;
  va_start(shared, body);
  for (int i = 0; i < count; i++) region.shared[i] = va_arg(shared, void *);
  va_end(shared);
  GOMP_parallel(enter, &region, team_size, 0);
}

// Clang numbers a loop's rounds from 0 to `last`, in a type that follows the loop's variable.
#define LOOPS(suffix, Round)                                                                     \
  void __kmpc_for_static_init_##suffix(CALLER, int32_t kind, int32_t *is_last, Round *first,     \
                                       Round *last, Round *stride, Round step, Round chunk) {    \
    const long count = *last + 1, own = omp_get_thread_num(), team = omp_get_num_threads();      \
    if ((kind & KIND) == STATIC_CHUNKS) {                                                        \
      *first = own * chunk, *last = *first + chunk - 1, *stride = team * chunk;                  \
      *is_last = (count - 1) / chunk % team == own;                                              \
    } else {                                                                                     \
      const long each = count / team, rest = count % team;                                       \
      *first = own * each + MIN(own, rest), *last = *first + each + (own < rest) - 1;            \
      *is_last = own == MIN(team, count) - 1;                                                    \
    }                                                                                            \
  }                                                                                              \
                                                                                                 \
  void __kmpc_dispatch_init_##suffix(CALLER, int32_t kind, Round first, Round last, Round step,  \
                                     Round chunk) {                                              \
    loop = (typeof(loop)){last + 1, chunk, (kind & KIND) == GUIDED};                             \
  }                                                                                              \
                                                                                                 \
  int __kmpc_dispatch_next_##suffix(CALLER, int32_t *is_last, Round *first, Round *last) {       \
    long from, to;                                                                               \
    if (!take_chunk(&from, &to)) return GOMP_loop_end_nowait(), 0;                               \
    *first = from, *last = to - 1, *is_last = to == loop.count;                                  \
    return 1;                                                                                    \
  }

static int take_chunk(long *from, long *to) {
  Start *start = loop.is_guided ? GOMP_loop_guided_start : GOMP_loop_dynamic_start;
  Next *next = loop.is_guided ? GOMP_loop_guided_next : GOMP_loop_dynamic_next;
  return loop.has_started++ ? next(from, to) : start(0, loop.count, 1, loop.chunk, from, to);
}

LOOPS(4, int32_t)
LOOPS(4u, uint32_t)
LOOPS(8, int64_t)
LOOPS(8u, uint64_t)

// From version 19, Clang says when a thread leaves such a loop.
void __kmpc_dispatch_deinit(CALLER) {}

#endif
