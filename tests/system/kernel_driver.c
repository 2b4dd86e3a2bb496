/* Runs one kernel where there is no Python, such as under an emulator.
 *
 * The arguments are its name and numbers. Standard input has five buffers, each after its size.
 * Standard output gets the last of them, which the kernel filled, and then what it returned.
 */
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

int main(int count, char **words) {
    size_t n[8] = {0}, size = 0;
    char *in[5];
    for (int i = 2; i < count; i++) n[i - 2] = strtoull(words[i], NULL, 10);
    for (int i = 0; i < 5; i++) {
        if (fread(&size, 8, 1, stdin) != 1) return 1;
        in[i] = (char *)malloc(size + 1) + 1; /* unaligned, as a file's data may be */
        if (fread(in[i], 1, size, stdin) != size) return 1;
    }
    const uint8_t *codes = (const uint8_t *)in[0];
    char *out = in[4];
    int over = 0;
    if (!strcmp(words[1], "cast")) {
        over = cast_values(0, in[0], n[0], out, n[1], size / WIDTH[n[1]]);
    } else if (!strcmp(words[1], "blocks")) {
        size_t blocks = size / WIDTH[n[1]] / size_of_block(n[0]).values;
        over = decode_blocks(0, n[0], codes, blocks, out, n[1]);
    } else {
        size_t columns = size / WIDTH[n[0]] / n[2], groups = (n[5] + columns - 1) / n[4] + 1;
        scaled_rows rows = {codes, in[1], in[2], n[6] ? in[3] : NULL, n[1], n[2], columns,
                            n[3],  n[4],  n[5],  groups};
        over = decode_scaled(0, &rows, out, n[0]);
    }
    fwrite(out, 1, size, stdout);
    putchar(over != 0);
    return 0;
}
