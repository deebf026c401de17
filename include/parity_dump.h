/* Dumps a C or C++ port's tensors as a folder of .npy files, for `parity run --trace` and
 * `parity compare`. C99 or C++11, and no dependency. The folder must exist.
 *
 *     size_t shape[] = {tokens, width};
 *     parity_dump("dump", "model.layers.0", PARITY_F32, shape, 2, hidden);
 */
#ifndef PARITY_DUMP_H
#define PARITY_DUMP_H

#include <errno.h>
#include <stdio.h>
#include <string.h>

typedef enum { PARITY_F32, PARITY_F16, PARITY_BF16, PARITY_F64, PARITY_I32, PARITY_I64, PARITY_U8, PARITY_BOOL } parity_dtype;

/* Writes row-major `data` to FOLDER/NAME.npy, whole or not at all. Returns 0, or -1 with errno set. */
static inline int parity_dump(const char *folder, const char *name, parity_dtype dtype, const size_t *shape,
                              size_t rank, const void *data) {
    static const char *const codes[] = {"f4", "f2", "V2", "f8", "i4", "i8", "u1", "b1"};
    const unsigned short probe = 1;
    char path[4096], draft[4096], header[512];
    size_t bytes, length, axis;
    int is_whole, cause;
    FILE *file;

    if ((size_t)dtype >= sizeof codes / sizeof *codes || rank > 16 || !*name || strpbrk(name, "/\\") ||
        snprintf(path, sizeof path, "%s/%s.npy", folder, name) < 0 ||
        snprintf(draft, sizeof draft, "%s/.%s.draft", folder, name) >= (int)sizeof draft) {
        errno = EINVAL;
        return -1;
    }
    /* Ten bytes of magic, version and length come first, and are filled in below. */
    length = 10 + (size_t)sprintf(header + 10, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                                  *(const char *)&probe ? '<' : '>', codes[dtype]);
    bytes = (size_t)(codes[dtype][1] - '0');
    for (axis = 0; axis < rank; axis++) {
        length += (size_t)sprintf(header + length, "%zu,", shape[axis]);
        bytes *= shape[axis];
    }
    length += (size_t)sprintf(header + length, ")}");
    while (length % 64 != 63) header[length++] = ' ';
    header[length++] = '\n';
    memcpy(header, "\x93NUMPY\x01\x00", 8);
    header[8] = (char)((length - 10) & 0xFF);
    header[9] = (char)((length - 10) >> 8);

    if (!(file = fopen(draft, "wb"))) return -1;
    is_whole = fwrite(header, 1, length, file) == length && (!bytes || fwrite(data, 1, bytes, file) == bytes);
    if (fclose(file) == 0 && is_whole && rename(draft, path) == 0) return 0;
    cause = errno;
    remove(draft);
    errno = cause;
    return -1;
}

#endif
