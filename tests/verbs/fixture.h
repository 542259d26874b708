/* Ports between two ranks, driven by the rank's own thread. */
#ifndef TESTS_VERBS_FIXTURE_H
#define TESTS_VERBS_FIXTURE_H

#include <ccomm/device.h>

#include "support/ranks.h"

#define ME ccomm_team_thread()

typedef struct ports {
    ccomm_channel_set_t *set;
    ccomm_channel_t channel;
    ccomm_memory_t *mine;
    ccomm_ref_t local;
    ccomm_ref_t remote;
} ports_t;

/* Gives the rank a context that logs to check_logged(), and a communicator. */
void start_rank(rank_t *rank, ccomm_device_kind_t kind, int index);

/* Destroys both, in step with the other ranks. */
void stop_rank(rank_t *rank);

void check_logged(const rank_t *rank, const char *mention);

ccomm_memory_t *new_region(rank_t *rank, size_t bytes, ccomm_memory_kind_t kind);

/* Swaps regions with rank->peer, and opens ports to it. */
ccomm_status_t try_ports(rank_t *rank, ccomm_memory_t *mine, ccomm_channel_config_t config,
                         ports_t *ports);

/* The same, and they must use verbs. */
ports_t open_ports(rank_t *rank, ccomm_memory_t *mine, ccomm_channel_config_t config);

/* Opens one port, with a small region of the context's usual kind. */
ccomm_status_t try_a_port(rank_t *rank, ports_t *ports);

ccomm_link_t link_of(const ports_t *ports);

/* Each end puts its region's first half into the other's second, piece by piece, and checks. */
void exchange(rank_t *rank, const ports_t *ports, size_t piece_bytes);

#endif
