#include "harness/bare_socket.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/socket.h"
#include "core/comm.h"
#include "core/handle.h"
#include "harness/host.h"
#include "program/fail.h"

/* Returns how many bytes moved, and pauses if none did. */
static uint64_t count_moved(ssize_t moved, uint32_t *pauses)
{
    if (moved > 0) {
        *pauses = 0;
        return (uint64_t)moved;
    }
    if (moved == 0 || (errno != EAGAIN && errno != EINTR))
        bench_fail("the floor's socket failed: %s; check CCOMM_SOCKET_INTERFACE",
                   moved == 0 ? "its peer closed it" : strerror(errno));
    bench_cpu_pause(++*pauses);
    return 0;
}

void bench_socket_send(int socket, const void *data, uint64_t bytes)
{
    uint32_t pauses = 0;
    for (uint64_t done = 0; done < bytes;)
        done += count_moved(send(socket, (const char *)data + done, bytes - done, MSG_NOSIGNAL),
                            &pauses);
}

void bench_socket_receive(int socket, void *data, uint64_t bytes)
{
    uint32_t pauses = 0;
    for (uint64_t done = 0; done < bytes;)
        done += count_moved(recv(socket, (char *)data + done, bytes - done, 0), &pauses);
}

/* The floor uses the same interface as the link that it is compared with. */
static int listen_at(const bench_rank_t *rank, cc_address_t *address)
{
    cc_comm_t *comm;
    int listener = -1;
    bench_must(cc_comm_use(rank->comm, &comm));
    *address = cc_bootstrap_address(comm->bootstrap, comm->rank);
    cc_handle_unuse(rank->comm);
    bench_must(cc_socket_listen(address, &listener));
    return listener;
}

static int accept_partner(const bench_rank_t *rank, int listener)
{
    int socket = -1;
    ccomm_status_t status;
    for (uint32_t pauses = 1; (status = cc_socket_accept(listener, &socket)) == CCOMM_PENDING;)
        bench_cpu_pause(pauses++);
    bench_must(status);
    uint64_t seed = 0;
    bench_socket_receive(socket, &seed, sizeof seed);
    if (seed != rank->seed)
        bench_fail("a stranger connected to the floor's socket; run again");
    cc_socket_close(&listener);
    return socket;
}

int bench_socket_open(const bench_rank_t *rank)
{
    cc_address_t mine = {0};
    int listener = rank->number < rank->peer ? listen_at(rank, &mine) : -1;
    cc_address_t *all = bench_allocate((size_t)rank->start->size, sizeof *all);
    bench_must(ccomm_comm_all_gather(rank->comm, &mine, all, sizeof mine));
    int socket = listener >= 0 ? accept_partner(rank, listener) : -1;
    if (rank->number > rank->peer) {
        bench_must(cc_socket_connect(&all[rank->peer], &socket));
        bench_socket_send(socket, &rank->seed, sizeof rank->seed);
    }
    free(all);
    return socket;
}
