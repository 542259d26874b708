#include "bootstrap/desk.h"

#include "bootstrap/attempt.h"
#include "bootstrap/visit.h"

void cc_split_server_init(cc_split_server_t *server, const cc_group_t *group,
                          cc_message_queues_t *queues)
{
    *server = (cc_split_server_t){.group = group, .queues = queues};
    cc_list_init(&server->incoming_list);
    cc_list_init(&server->ops);
    cc_list_init(&server->rank_tables);
}

static void take_requests(cc_split_server_t *server)
{
    cc_message_queues_t *queues = server->queues;
    pthread_mutex_lock(&queues->lock);
    for (cc_list_t *node; (node = cc_list_take(&queues->split_requests));)
        cc_split_op_open(server, CC_CONTAINER(node, cc_split_request_t, node));
    server->splits = queues->splits;
    server->stops = queues->stops;
    server->stopped = queues->stopped;
    pthread_mutex_unlock(&queues->lock);
}

/* Shrinks have no numbers, so they take turns. */
static cc_split_op_t *find_op(const cc_split_server_t *server, uint32_t split)
{
    CC_LIST_EACH (node, &server->ops) {
        cc_split_op_t *op = CC_CONTAINER(node, cc_split_op_t, node);
        if (op->request->args.split == split)
            return op;
    }
    return NULL;
}

/* What the visitor knows may show which of the two is out of date, and spare the other. */
static ccomm_status_t resolve_mismatch(cc_split_server_t *server, cc_split_op_t *op,
                                       cc_split_incoming_t *incoming)
{
    const cc_split_args_t *mine = &op->request->args;
    const cc_split_args_t *theirs = &incoming->args;
    cc_reader_t losses = incoming->losses;
    cc_losses_merge(&losses, server->group->rank, &server->queues->losses);
    ccomm_status_t status = cc_split_op_check_ranks(server, mine);
    if (status != CCOMM_OK) {
        cc_failure_keep(&op->failure, status);
        return CCOMM_OK;
    }
    status = cc_fail(CCOMM_ERR_MISMATCH,
                     "in a shrink, rank %d excludes %s, and rank %d excludes %s: try again with "
                     "one list",
                     server->group->rank, cc_ranks_text(mine->excluded, mine->excluded_count).text,
                     incoming->rank, cc_ranks_text(theirs->excluded, theirs->excluded_count).text);
    cc_failure_keep(&op->failure, status);
    return status;
}

/* An error is a veto. A visit that is neither vetoed nor seated waits for a later round. */
static ccomm_status_t match_incoming(cc_split_server_t *server, cc_split_incoming_t *incoming)
{
    const cc_split_args_t *theirs = &incoming->args;
    unsigned version = atomic_load(&server->queues->losses.version);
    ccomm_status_t status =
        version == incoming->known_version ? CCOMM_OK : cc_split_op_check_ranks(server, theirs);
    incoming->known_version = version;
    if (status != CCOMM_OK)
        return status;

    cc_split_op_t *op = find_op(server, theirs->split);
    if (!op && theirs->split && (server->stopped || theirs->split <= server->splits))
        return cc_fail(CCOMM_ERR_PEER_LOST, "rank %d has %s: see its error", server->group->rank,
                       server->stopped ? "aborted or destroyed the parent of the split"
                                       : "given up on the split");
    if (!op || op->decided || !cc_split_args_includes(&op->request->args, incoming->rank))
        return CCOMM_OK;
    if (cc_split_args_match(&op->request->args, theirs))
        cc_split_op_add_incoming(op, incoming);
    /* With another count, one of the two is a shrink ahead, and the other will catch up. */
    else if (theirs->shrinks == server->shrinks)
        return resolve_mismatch(server, op, incoming);
    return CCOMM_OK;
}

static void match_all_incoming(cc_split_server_t *server)
{
    CC_LIST_EACH (node, &server->incoming_list) {
        cc_split_incoming_t *incoming = CC_CONTAINER(node, cc_split_incoming_t, node);
        if (!incoming->frame || incoming->slot || incoming->answered)
            continue;
        ccomm_status_t status = match_incoming(server, incoming);
        if (status != CCOMM_OK)
            cc_split_incoming_reject(server, incoming, status);
    }
}

/* Returns whether one has ended, which may change the verdict on a visit. */
static bool step_ops(cc_split_server_t *server, const cc_poller_t *poller)
{
    bool any_ended = false;
    bool shrinking = false;
    CC_LIST_EACH (node, &server->ops) {
        cc_split_op_t *op = CC_CONTAINER(node, cc_split_op_t, node);
        bool is_shrink = op->request->args.split == 0;
        if (cc_split_op_step(op, !(is_shrink && shrinking), poller))
            shrinking |= is_shrink;
        else
            any_ended = true;
    }
    return any_ended;
}

void cc_split_server_serve(cc_split_server_t *server, const cc_poller_t *poller)
{
    take_requests(server);
    CC_LIST_EACH (node, &server->incoming_list)
        cc_split_incoming_receive(server, CC_CONTAINER(node, cc_split_incoming_t, node), poller);
    do
        match_all_incoming(server);
    while (step_ops(server, poller));
    if (!cc_split_server_sending(server))
        cc_frames_free(&server->rank_tables);
}

void cc_split_server_watch(cc_split_server_t *server, cc_poller_t *poller)
{
    CC_LIST_EACH (node, &server->incoming_list)
        cc_framed_socket_watch(CC_CONTAINER(node, cc_split_incoming_t, node)->sock, poller);
    CC_LIST_EACH (node, &server->ops)
        cc_split_op_watch(CC_CONTAINER(node, cc_split_op_t, node), poller);
}

bool cc_split_server_sending(const cc_split_server_t *server)
{
    CC_LIST_EACH (node, &server->incoming_list) {
        const cc_split_incoming_t *incoming = CC_CONTAINER(node, cc_split_incoming_t, node);
        if (incoming->answered && !cc_list_empty(&incoming->sock->output))
            return true;
    }
    return false;
}

void cc_split_server_close(cc_split_server_t *server)
{
    CC_LIST_EACH (node, &server->incoming_list)
        cc_split_incoming_close(CC_CONTAINER(node, cc_split_incoming_t, node));
    cc_frames_free(&server->rank_tables);
}
