#include "core/bootstrap/group.h"

#include "base/random.h"
#include "base/socket.h"

ccomm_status_t cc_group_listen(cc_member_t *self, int listeners[CC_LISTENER_COUNT])
{
    ccomm_status_t status = cc_socket_listen(&self->address, &listeners[CC_LISTENER_TCP]);
    if (status == CCOMM_OK)
        status = cc_random(&self->local_name, sizeof self->local_name);
    if (status != CCOMM_OK)
        return status;
    cc_address_t local = cc_address_local(self->local_name);
    return cc_socket_listen(&local, &listeners[CC_LISTENER_UNIX]);
}

bool cc_group_shares_node(const cc_group_t *group, int rank)
{
    return group->members[rank].node == group->members[group->rank].node;
}

ccomm_status_t cc_group_dial(const cc_group_t *group, int rank, cc_errand_t errand,
                             cc_line_t **line)
{
    const cc_member_t *member = &group->members[rank];
    cc_address_t address =
        cc_group_shares_node(group, rank) ? cc_address_local(member->local_name) : member->address;
    cc_hello_t hello = {CC_PROTOCOL_VERSION, group->rank, group->size, errand, (uint64_t)rank};
    return cc_line_dial(&address, group->token, &hello, line);
}
