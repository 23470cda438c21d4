/* Stands in for libFuzzer in ordinary builds: runs a target once on each file that is named. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
__attribute__((weak)) int LLVMFuzzerInitialize(int *argc, char ***argv);

static bool replay(FILE *file)
{
    struct stat status;
    if (fstat(fileno(file), &status) != 0)
        return false;

    /* The buffer is exact, so that a sanitizer sees any read past the input. */
    size_t size = (size_t)status.st_size;
    uint8_t *data = malloc(size ? size : 1);
    bool whole = data && fread(data, 1, size, file) == size;
    if (whole)
        LLVMFuzzerTestOneInput(data, size);
    free(data);
    return whole;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        fprintf(stderr, "usage: %s SEED...\nEach target needs seeds in tests/fuzz/corpus/.\n",
                argv[0]);
        return 2;
    }
    if (LLVMFuzzerInitialize)
        LLVMFuzzerInitialize(&argc, &argv);

    for (int i = 1; i < argc; i++) {
        FILE *file = fopen(argv[i], "rbe");
        bool replayed = file && replay(file);
        if (!replayed)
            perror(argv[i]);
        if (file)
            fclose(file);
        if (!replayed)
            return 1;
    }
    printf("replayed %d inputs\n", argc - 1);
    return 0;
}
