#include "core/bootstrap/group.h"

#include <sys/stat.h>
#include <unistd.h>

#include "base/random.h"
#include "base/socket.h"

ccomm_status_t cc_group_listen(cc_member_t *self, int listeners[CC_LISTENER_COUNT])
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
 * Once a rank has gone, anybody can take its socket's name, and would be sent descriptors of this
 * rank's memory. A uid from another user namespace, or the overflow uid, cannot be checked.
 */
static bool leads_to_member(const cc_group_t *group, const cc_member_t *member,
                            const cc_line_t *line)
{
    const cc_member_t *self = &group->members[group->rank];
    return member->user_namespace != self->user_namespace || member->user == CC_OVERFLOW_UID ||
           cc_peer_is_user(line->fd, member->user);
}

ccomm_status_t cc_group_dial(const cc_group_t *group, int rank, cc_errand_t errand,
                             cc_line_t **line)
{
    const cc_member_t *member = &group->members[rank];
    cc_address_t address =
        cc_group_shares_node(group, rank) ? cc_address_local(member->local_name) : member->address;
    cc_hello_t hello = {CC_PROTOCOL_VERSION, group->rank, group->size, errand, (uint64_t)rank};
    ccomm_status_t status = cc_line_dial(&address, group->token, &hello, line);
    if (status != CCOMM_OK || !cc_group_shares_node(group, rank) ||
        leads_to_member(group, member, *line))
        return status;
    cc_line_close(line);
    return cc_fail(CCOMM_ERR_PEER_LOST, "another user has taken the socket of rank %d", rank);
}
