// Makes the calls that kernel_libraries.py sends, into the library named on the command line.
// Each request holds a name, blocks of memory, and words that may be offsets into those blocks.

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  void *library = dlopen(argv[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  struct { char name[32]; int64_t blocks, words; } request;
  while (fread(&request, sizeof request, 1, stdin)) {
    char *blocks[request.blocks];
    int64_t sizes[request.blocks], args[request.words];
    for (int i = 0; i < request.blocks; i++) {
      fread(sizes + i, 8, 1, stdin);
      fread(blocks[i] = malloc(sizes[i]), 1, sizes[i], stdin);
    }
    for (int i = 0; i < request.words; i++) {
      struct { int64_t block, value; } word;
      fread(&word, sizeof word, 1, stdin);
      args[i] = word.value + (word.block < 0 ? 0 : (int64_t)blocks[word.block]);
    }
    int (*function)(const int64_t *) = dlsym(library, request.name);
    const int64_t status = function(args);
    fwrite(&status, 8, 1, stdout);
    for (int i = 0; i < request.blocks; i++) {
      fwrite(blocks[i], 1, sizes[i], stdout);
      free(blocks[i]);
    }
    fflush(stdout);
  }
  return 0;
}
