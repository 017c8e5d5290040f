// Counts each thread's work in a library that is compiled with -fsanitize-coverage=trace-pc, which
// calls the function below in every basic block.

int omp_get_ancestor_thread_num(int level);

long blocks_by_thread[64][8];  // a cache line each

void __sanitizer_cov_trace_pc(void) {
  const int thread = omp_get_ancestor_thread_num(1);  // -1 outside a parallel region
  blocks_by_thread[thread < 0 ? 0 : thread][0]++;
}
