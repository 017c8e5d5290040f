// Each kind of loop that clang.c serves. Every round counts its visit, and notes its thread.

#include <stdint.h>

int gettid(void);

#define PRAGMA(text) _Pragma(#text)
#define VISIT(place) __sync_add_and_fetch(visits + place, 1), visitors[place] = gettid()
#define LOOP(Type, ...)                                 \
  PRAGMA(omp for schedule(__VA_ARGS__) nowait)          \
  for (Type i = 0; i < (Type)count; i++) VISIT(at + i); \
  at += count
#define LOOPS(T) LOOP(T, static); LOOP(T, static, 3); LOOP(T, dynamic, 2); LOOP(T, guided)

// Both arrays are (16, count).
void visit(int32_t *visits, int32_t *visitors, int count, int threads, int is_parallel) {
#pragma omp parallel num_threads(threads) if (is_parallel)
  {
    int at = 0;
    LOOPS(int32_t); LOOPS(uint32_t); LOOPS(int64_t); LOOPS(uint64_t);
  }
}

// Each thread has its own 16 rows, as it has its own replica in a replay.
void visit_inside(int32_t *visits, int32_t *visitors, int count, int threads, int is_parallel) {
#pragma omp parallel for num_threads(threads)
  for (int i = 0; i < threads; i++)
    visit(visits + 16 * i * count, visitors + 16 * i * count, count, 1, is_parallel);
}
