#ifndef TESTS_MESH_FIXTURE_H
#define TESTS_MESH_FIXTURE_H

#include "mesh/kernels.h"
#include "support/launch.h"

enum {
    BLOCKS = 2
};

extern const rank_test_t kernel_tests[];
extern const rank_test_t reach_tests[];
extern const rank_test_t setup_tests[];

/* Large enough for an exchange, and of another size on each rank. */
size_t region_bytes(const rank_t *rank, int owner);
ccomm_memory_t *new_region(const rank_t *rank);

/* BLOCKS channels, of this run's kind if the test has kinds. */
ccomm_mesh_config_t usual_config(const rank_t *rank);
ccomm_mesh_t *new_mesh(const rank_t *rank, ccomm_memory_t *memory);

ccomm_peers_t peers_of(ccomm_mesh_t *mesh);
ccomm_peer_info_t peer_info(ccomm_mesh_t *mesh, int peer);

/* These run a kernel to its end. All ranks call the first two. */
void run_exchange(rank_t *rank, exchange_args_t args);
void check_exchange(rank_t *rank, ccomm_mesh_t *mesh);
void check_facts(const rank_t *rank, ccomm_mesh_t *mesh);
void run_probe(const rank_t *rank, probe_args_t args);

#endif
