/* What the host can see of channels while kernels run: the monitors, which need no GPU call. */
#include "core/inspect.h"

#include <stdlib.h>
#include <string.h>

#include "core/errors.h"
#include "core/handle.h"

static uint64_t peek(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

ccomm_channel_info_t cc_states_inspect(const cc_channel_states_t *states, uint32_t index)
{
    const ccomm_impl_host_state_t *host_state = &states->host[index];
    cc_identity_t identity = states->identity;
    identity.number += index;
    bool is_barrier = identity.type == CC_TYPE_BARRIER;
    bool is_port = identity.link != CCOMM_LINK_AUTO;
    uint64_t poison = peek(&host_state->poison);
    /* Before the tail, so that it never seems to be ahead. */
    uint64_t completed = peek(&host_state->completed);
    ccomm_channel_info_t info = {
        .struct_size = sizeof info,
        .kind = is_port ? CCOMM_CHANNEL_PORT : CCOMM_CHANNEL_MEMORY,
        .link = (ccomm_link_t)identity.link,
        .peer = is_barrier ? -1 : identity.peer,
        .count = (int)states->count,
        .channel = (int)identity.number,
        .status = (ccomm_status_t)(poison ? poison : peek(&host_state->stop)),
        .posted = peek(&host_state->tail) - states->start,
        .completed = completed - states->start,
        .expected = peek(&host_state->awaited),
        .seen = peek(&host_state->seen),
        .waited_ns = peek(&host_state->waited_ns),
    };
    CCOMM_STATIC_ASSERT(sizeof info.name == sizeof(cc_identity_text_t));
    memcpy(info.name, cc_identity_text(identity).text, sizeof info.name);
    return info;
}

static ccomm_status_t inspect_all(cc_comm_t *comm, ccomm_channel_info_t **infos, size_t *count)
{
    size_t total = 1;
    pthread_mutex_lock(&comm->lock);
    CC_LIST_EACH (node, &comm->channel_states)
        total += CC_CONTAINER(node, cc_channel_states_t, node)->count;
    *infos = malloc(total * sizeof **infos);
    *count = 0;
    CC_LIST_EACH (node, &comm->channel_states) {
        const cc_channel_states_t *states = CC_CONTAINER(node, cc_channel_states_t, node);
        for (uint32_t i = 0; *infos && !states->closed && i < states->count; i++)
            /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): `total` counted these. */
            (*infos)[(*count)++] = cc_states_inspect(states, i);
    }
    pthread_mutex_unlock(&comm->lock);
    return *infos ? CCOMM_OK : cc_fail_no_memory("a list of channels");
}

ccomm_status_t ccomm_comm_list_channels(ccomm_comm_t *handle, ccomm_channel_visit_fn visit,
                                        void *data)
{
    if (!visit)
        return cc_fail_null("visit");
    cc_comm_t *comm = cc_handle_use(handle, CC_KIND_COMM);
    if (!comm)
        return CCOMM_ERR_INVALID;
    ccomm_channel_info_t *infos;
    size_t count;
    ccomm_status_t status = inspect_all(comm, &infos, &count);
    cc_handle_unuse(handle);
    for (size_t i = 0; i < count; i++)
        visit(data, &infos[i]);
    free(infos);
    return status;
}
