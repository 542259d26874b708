/* The tcp link's floor: a TCP socket between the ranks of a pair, with no frames and no checks. */
#ifndef BENCH_HARNESS_BARE_SOCKET_H
#define BENCH_HARNESS_BARE_SOCKET_H

#include "program/rank.h"

/* All ranks call it. It gives -1 to one that has no partner. */
int bench_socket_open(const bench_rank_t *rank);

/* Both spin until all the bytes have gone, as a proxy would. */
void bench_socket_send(int socket, const void *data, uint64_t bytes);
void bench_socket_receive(int socket, void *data, uint64_t bytes);

#endif
