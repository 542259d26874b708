#ifndef TESTS_PRIMITIVES_FIXTURE_H
#define TESTS_PRIMITIVES_FIXTURE_H

#include "primitives/kernels.h"
#include "support/launch.h"

extern const rank_test_t atomic_tests[];
extern const rank_test_t counter_tests[];
extern const rank_test_t flag_tests[];
extern const rank_test_t put_tests[];

typedef struct fixture {
    ccomm_memory_t *memory;
    ccomm_mesh_t *mesh;
    ccomm_peers_t peers;
} fixture_t;

/* Gives a mesh of this run's kind, with BLOCKS channels, over a new region of zeros on each rank.
 */
fixture_t open_mesh(const rank_t *rank, size_t bytes);

/* Gives the address at which kernels reach this rank's region. */
char *region_address(const fixture_t *fixture);

uint64_t read_word(const fixture_t *fixture, size_t offset);

void write_word(const fixture_t *fixture, size_t offset, uint64_t word);

/* Makes this rank's waits time out soon. */
void shorten_timeout(const rank_t *rank);

/* Runs a kernel to its end, in blocks that have several members on a CPU too. */
void run_blocks(const rank_t *rank, const kernel_t *kernel, uint32_t blocks, const void *args,
                size_t bytes);

#endif
