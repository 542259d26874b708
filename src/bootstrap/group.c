#include "bootstrap/group.h"

#include <endian.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/random.h"
#include "base/socket.h"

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
 * On a Unix socket the kernel shows at once that another user has taken the name, where the
 * handshake would leave a silent listener looking like a stopped rank. A uid from another user
 * namespace, or the overflow uid, cannot be checked.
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
                        htole64(hello->nonce)};
    cc_group_hello_key(group, listener, key);
    cc_key_mix(key, words, sizeof words);
}

ccomm_status_t cc_group_dial(const cc_group_t *group, int rank, cc_dial_purpose_t purpose,
                             cc_framed_socket_t **sock)
{
    const cc_group_member_t *member = &group->members[rank];
    bool is_local = cc_group_shares_node(group, rank);
    cc_address_t address = is_local ? cc_address_local(member->local_name) : member->address;
    cc_hello_t hello = {CC_PROTOCOL_VERSION, group->rank, group->size, purpose, 0};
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
