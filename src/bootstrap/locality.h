/*
 * Which ranks share a host. Each binds a datagram socket with a random abstract name, its beacon,
 * and looks for the lowest rank whose beacon it can reach. Host names play no part.
 */
#ifndef CC_BOOTSTRAP_LOCALITY_H
#define CC_BOOTSTRAP_LOCALITY_H

#include "bootstrap/protocol.h"

/* The beacon must stay open until every rank has looked for it. */
ccomm_status_t cc_host_probe_open(uint64_t local_name, int *host_probe);

/* Gives `rank` itself if it reaches no lower one. */
ccomm_status_t cc_lowest_rank_on_host(const cc_group_member_t *members, int rank, int *lowest);

/*
 * Turns each rank's lowest neighbour into its node, in place. Nodes are numbered in the order of
 * their lowest ranks, and hold at most `ranks_per_node` ranks unless that is 0.
 */
ccomm_status_t cc_number_nodes(int *ranks, int size, int ranks_per_node);

#endif
