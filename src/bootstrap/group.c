#include "bootstrap/group.h"

#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/random.h"
#include "base/socket.h"
#include "base/status.h"

ccomm_status_t cc_group_listen(cc_group_member_t *self, int listeners[CC_LISTENER_COUNT])
{
    ccomm_status_t status = cc_socket_listen(&self->address, &listeners[CC_LISTENER_TCP]);
    if (status == CCOMM_OK)
        status = cc_random(&self->local_name, sizeof self->local_name);
    if (status != CCOMM_OK)
        return status;
    struct stat about;
    self->user = geteuid();
    self->user_namespace = stat("/proc/self/ns/user", &about) == 0 ? (uint32_t)about.st_ino : 0;
    cc_address_t local = cc_address_local(self->local_name);
    return cc_socket_listen(&local, &listeners[CC_LISTENER_UNIX]);
}

bool cc_group_shares_node(const cc_group_t *group, int rank)
{
    return group->members[rank].node == group->members[group->rank].node;
}

/*
 * On a Unix socket, the kernel shows at once whether another user has taken the rank's name. With
 * the handshake alone, such a listener could stay silent and look like a stopped rank. A uid from
 * another user namespace, or the overflow uid, cannot be checked.
 */
static bool leads_to_member(const cc_group_t *group, const cc_group_member_t *member,
                            const cc_framed_socket_t *sock)
{
    const cc_group_member_t *self = &group->members[group->rank];
    return member->user_namespace != self->user_namespace || member->user == CC_OVERFLOW_UID ||
           cc_peer_is_user(sock->fd, member->user);
}

void cc_group_hello_key(const cc_group_t *group, int rank, unsigned char key[CC_KEY_BYTES])
{
    uint64_t word = htole64((uint64_t)rank);
    memcpy(key, group->token, CC_KEY_BYTES);
    cc_key_mix(key, &word, sizeof word);
}

static void derive_session_key(const cc_group_t *group, int listener, const cc_hello_t *hello,
                               unsigned char key[CC_KEY_BYTES])
{
    uint64_t words[] = {htole64((uint64_t)hello->rank), htole64(hello->attempt),
                        htole64(hello->nonce), htole64(hello->challenge)};
    cc_group_hello_key(group, listener, key);
    cc_key_mix(key, words, sizeof words);
}

ccomm_status_t cc_group_dial(const cc_group_t *group, int rank, cc_dial_purpose_t purpose,
                             uint64_t challenge, cc_framed_socket_t **sock)
{
    const cc_group_member_t *member = &group->members[rank];
    bool is_local = purpose != CC_DIAL_LINK && cc_group_shares_node(group, rank);
    cc_address_t address = is_local ? cc_address_local(member->local_name) : member->address;
    cc_hello_t hello = {CC_PROTOCOL_VERSION, group->rank, group->size, purpose, 0, challenge};
    unsigned char key[CC_KEY_BYTES];
    cc_group_hello_key(group, rank, key);
    ccomm_status_t status = cc_random(&hello.nonce, sizeof hello.nonce);
    if (status == CCOMM_OK)
        status = cc_framed_socket_dial(&address, key, &hello, sock);
    if (status != CCOMM_OK)
        return status;
    if (is_local && !leads_to_member(group, member, *sock)) {
        cc_framed_socket_close(sock);
        return cc_fail(CCOMM_ERR_PEER_LOST, "another user has taken the socket of rank %d", rank);
    }
    derive_session_key(group, rank, &hello, (*sock)->session_key);
    (*sock)->awaits_welcome = true;
    return CCOMM_OK;
}

ccomm_status_t cc_group_welcome(const cc_group_t *group, const cc_hello_t *hello,
                                cc_framed_socket_t *sock)
{
    derive_session_key(group, group->rank, hello, sock->session_key);
    cc_writer_t body = {0};
    cc_mac_append(&body, CC_FRAME_WELCOME, sock->session_key);
    return cc_framed_socket_queue(sock, CC_FRAME_WELCOME, &body);
}

cc_ranks_text_t cc_ranks_text(const int *ranks, int count)
{
    cc_ranks_text_t result = {"no rank"};
    size_t used = 0;
    for (int i = 0; i < count && i < CC_MOST_RANKS_NAMED; i++) {
        const char *first = count > 1 ? "ranks" : "rank";
        used += (size_t)snprintf(result.text + used, sizeof result.text - used, "%s %d",
                                 i == 0 ? first : ",", ranks[i]);
    }
    if (count > CC_MOST_RANKS_NAMED)
        snprintf(result.text + used, sizeof result.text - used, " and %d more",
                 count - CC_MOST_RANKS_NAMED);
    return result;
}

typedef struct host {
    int lowest_rank;
    int rank_count;
    int latest_node;
} host_t;

/*
 * The name differs from the listener's, as some kernels give stream and datagram sockets one
 * namespace.
 */
static cc_address_t host_probe_address(uint64_t local_name)
{
    return cc_address_local(~local_name);
}

ccomm_status_t cc_host_probe_open(uint64_t local_name, int *host_probe)
{
    cc_address_t address = host_probe_address(local_name);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, &address.any, cc_address_length(&address)) != 0) {
        cc_socket_close(&fd);
        return cc_fail_errno("cannot create a Unix socket");
    }
    *host_probe = fd;
    return CCOMM_OK;
}

ccomm_status_t cc_lowest_rank_on_host(const cc_group_member_t *members, int rank, int *lowest)
{
    int probe = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return cc_fail_errno("cannot create a Unix socket");

    ccomm_status_t status = CCOMM_OK;
    for (*lowest = 0; *lowest < rank; ++*lowest) {
        cc_address_t address = host_probe_address(members[*lowest].local_name);
        if (connect(probe, &address.any, cc_address_length(&address)) == 0)
            break;
        if (errno == ENOMEM || errno == ENOBUFS) {
            status = cc_fail_errno("cannot look for rank %d on this host", *lowest);
            break;
        }
    }
    cc_socket_close(&probe);
    return status;
}

ccomm_status_t cc_number_nodes(int *ranks, int size, int ranks_per_node)
{
    host_t *hosts = calloc((size_t)size, sizeof *hosts);
    if (!hosts)
        return cc_fail_no_memory("the list of nodes");

    int node_count = 0;
    for (int rank = 0; rank < size; rank++) {
        hosts[rank].lowest_rank = ranks[rank] == rank ? rank : hosts[ranks[rank]].lowest_rank;
        host_t *host = &hosts[hosts[rank].lowest_rank];
        if (host->rank_count == 0 || (ranks_per_node > 0 && host->rank_count % ranks_per_node == 0))
            host->latest_node = node_count++;
        host->rank_count++;
        ranks[rank] = host->latest_node;
    }
    free(hosts);
    return CCOMM_OK;
}

ccomm_status_t cc_losses_init(cc_losses_t *losses, int size)
{
    *losses = (cc_losses_t){.size = size, .version = 1};
    losses->by_rank = calloc((size_t)size, sizeof *losses->by_rank);
    return losses->by_rank ? CCOMM_OK : cc_fail_no_memory("the list of lost ranks");
}

void cc_losses_destroy(cc_losses_t *losses)
{
    free((void *)losses->by_rank);
}

unsigned cc_losses_of(const cc_losses_t *losses, int rank)
{
    return atomic_load(&losses->by_rank[rank]);
}

/*
 * Orders the losses, and returns 0 for anything but one ccomm_loss_t. CLOSED outranks DIED, because
 * a rank that vanished without a goodbye may later prove to have closed.
 */
static int severity(unsigned loss)
{
    static const unsigned by_severity[] = {CCOMM_LOST_ABORTED, CCOMM_LOST_SILENT,
                                           CCOMM_LOST_EXCLUDED, CCOMM_LOST_DIED, CCOMM_LOST_CLOSED};
    for (int i = 0; i < (int)(sizeof by_severity / sizeof *by_severity); i++)
        if (by_severity[i] == loss)
            return i + 1;
    return 0;
}

void cc_losses_note(cc_losses_t *losses, int rank, ccomm_loss_t loss)
{
    unsigned char known = atomic_load(&losses->by_rank[rank]);
    while (severity(loss) > severity(known))
        if (atomic_compare_exchange_weak(&losses->by_rank[rank], &known, (unsigned char)loss)) {
            atomic_fetch_add(&losses->version, 1);
            return;
        }
}

void cc_losses_note_answer(cc_losses_t *losses, int rank)
{
    unsigned char silent = CCOMM_LOST_SILENT;
    atomic_compare_exchange_strong(&losses->by_rank[rank], &silent, 0);
}

const char *cc_loss_text(unsigned loss)
{
    switch (loss) {
    case CCOMM_LOST_ABORTED:
        return "has aborted";
    case CCOMM_LOST_CLOSED:
        return "has destroyed its communicator";
    case CCOMM_LOST_EXCLUDED:
        return "was excluded by a shrink";
    default:
        return "has died, has destroyed its communicator or cannot be reached";
    }
}

void cc_losses_write(cc_writer_t *body, const cc_losses_t *losses)
{
    for (int rank = 0; rank < losses->size; rank++) {
        unsigned loss = cc_losses_of(losses, rank);
        /* An abort is not passed on: a rank that gave up on this one may still serve the others. */
        if (loss == 0 || loss == CCOMM_LOST_ABORTED)
            continue;
        cc_write_u32(body, loss);
        cc_write_u32(body, (uint32_t)rank);
    }
    cc_write_u32(body, 0);
}

void cc_losses_merge(cc_reader_t *body, int self, cc_losses_t *losses)
{
    for (uint32_t loss; (loss = cc_read_u32(body)) != 0;) {
        uint32_t rank = cc_read_u32(body);
        body->failed |= rank >= (uint32_t)losses->size || severity(loss) == 0;
        if (body->failed)
            return;
        if ((int)rank != self || loss == CCOMM_LOST_EXCLUDED)
            cc_losses_note(losses, (int)rank, (ccomm_loss_t)loss);
    }
}
