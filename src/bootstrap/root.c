/*
 * A joiner is a rank that has passed the handshake. Its JOIN gives it the slot of its rank number.
 * Once every slot is taken, each joiner gets the RANK_TABLE, works out the lowest rank on its host,
 * and reports that in LOCATED. The root then numbers the nodes, and sends NODES. After any failure,
 * all joiners get the same REFUSAL instead.
 */
#include "bootstrap/root.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/random.h"
#include "base/socket.h"
#include "base/thread.h"
#include "bootstrap/group.h"

/* After a disagreement, the root waits this long for more ranks, so that they learn of it too. */
#define MISMATCH_GRACE CC_SECOND

/* The root waits this long for its NODES or REFUSAL to be sent. */
#define LINGER CC_SECOND

typedef enum joiner_stage {
    WELCOMED,
    JOINED,
    LOCATED,
} joiner_stage_t;

typedef struct joiner {
    cc_list_t node;
    cc_framed_socket_t *sock; /* It is null once the joiner has left. */
    joiner_stage_t stage;
    cc_session_t session;
    cc_address_t reached; /* The address at which it found the root, if it is on another host. */
    cc_hello_t hello;
    cc_join_t join;
    int lowest_rank_on_host;
    bool has_slot;
} joiner_t;

struct cc_root {
    cc_handshake_server_t handshakes;
    cc_poller_t poller;
    _Atomic(const char *) cancelled;

    cc_list_t joiners;
    const joiner_t *first; /* The first to join, with which the others must agree. */
    joiner_t **rank_slots; /* Indexed by rank. */
    int joined;
    int located;
    int arrivals; /* This also counts the ranks that disagree. */
    int largest_size;
    uint64_t deadline;
    uint64_t timeout;

    cc_writer_t rank_table;
    cc_writer_t outcome;
    cc_refusal_t refusal;
    uint64_t refuse_at;
};

/* Keeps the first failure, with this thread's error text. The ranks are told within `delay`. */
static void schedule_failure(cc_root_t *root, uint64_t delay, ccomm_status_t status)
{
    if (status == CCOMM_OK)
        return;
    cc_failure_keep(&root->refusal.failure, status);
    uint64_t time = cc_deadline_after(delay);
    if (time < root->refuse_at)
        root->refuse_at = time;
}

static void fail_locally(cc_root_t *root, ccomm_status_t status)
{
    if (status != CCOMM_OK)
        schedule_failure(
            root, 0,
            cc_fail(status, "the process that serves the meeting failed: %s", ccomm_last_error()));
}

static bool has_failed(const cc_root_t *root)
{
    return root->refusal.failure.status != CCOMM_OK;
}

static bool all_located(const cc_root_t *root)
{
    return root->first && root->located == root->first->hello.size;
}

static void count_arrival(cc_root_t *root, const cc_hello_t *hello)
{
    root->arrivals++;
    if (hello->size > root->largest_size)
        root->largest_size = hello->size;
}

/*
 * Ends this rendezvous, because a rank has already gone on to a later attempt. That rank gets no
 * answer, so it goes on dialling until the next root listens.
 */
static void yield_to_newer_group(cc_root_t *root, const cc_hello_t *hello)
{
    if (hello->attempt > root->refusal.next_attempt)
        root->refusal.next_attempt = hello->attempt;
    schedule_failure(
        root, 0,
        cc_fail(CCOMM_ERR_MISMATCH,
                "rank 0 is late: rank %d gave up on its group and is forming a new one. "
                "Create the communicator again to join it",
                hello->rank));
}

/* Takes over the socket. */
static void add_joiner(cc_root_t *root, cc_framed_socket_t *sock, const cc_hello_t *hello,
                       const cc_session_t *session)
{
    joiner_t *joiner = calloc(1, sizeof *joiner);
    if (!joiner) {
        cc_framed_socket_close(&sock);
        fail_locally(root, cc_fail_no_memory("a rank that joins"));
        return;
    }
    joiner->sock = sock;
    joiner->hello = *hello;
    joiner->session = *session;
    cc_list_append(&root->joiners, &joiner->node);
}

static void on_authenticated(void *data, cc_framed_socket_t *sock, const cc_hello_t *hello,
                             const cc_session_t *session)
{
    cc_root_t *root = data;
    if (hello->attempt <= root->handshakes.attempt) {
        add_joiner(root, sock, hello, session);
        return;
    }
    yield_to_newer_group(root, hello);
    cc_framed_socket_close(&sock);
}

static void on_other_version(void *root, const cc_hello_t *hello)
{
    count_arrival(root, hello);
    schedule_failure(root, MISMATCH_GRACE, CCOMM_ERR_MISMATCH);
}

static ccomm_status_t check_agreement(const cc_root_t *root, const joiner_t *joiner)
{
    const joiner_t *first = root->first;
    int rank = joiner->hello.rank;
    if (joiner->hello.size != first->hello.size)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d gave size %d, and rank %d gave size %d: give every rank the same",
                       rank, joiner->hello.size, first->hello.rank, first->hello.size);
    if (root->rank_slots[rank])
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d joined twice, from %s and %s: give each rank its own number, and "
                       "each job its own address or CCOMM_TOKEN",
                       rank, cc_address_text(&root->rank_slots[rank]->join.member.address).text,
                       cc_address_text(&joiner->join.member.address).text);
    if (joiner->join.ranks_per_node != first->join.ranks_per_node)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d gave ranks_per_node %d, and rank %d gave %d: give every rank the "
                       "same, or the same CCOMM_RANKS_PER_NODE",
                       rank, joiner->join.ranks_per_node, first->hello.rank,
                       first->join.ranks_per_node);
    return CCOMM_OK;
}

static void record_route(joiner_t *joiner)
{
    cc_address_t here = cc_address_of_socket(joiner->sock->fd);
    cc_address_t peer = cc_address_of_peer(joiner->sock->fd);
    if (cc_address_is_routable(&here) && !cc_address_is_own(&peer))
        joiner->reached = cc_address_with_port(&here, 0);
}

/*
 * Returns the address at which ranks on other hosts found the root, or loopback if there are none.
 * If they used different addresses, Boyer and Moore's vote finds that of the majority.
 */
static cc_address_t reached_address(const cc_root_t *root)
{
    cc_address_t leader = cc_address_loopback();
    int lead = 0;
    for (int rank = 0; rank < root->first->hello.size; rank++) {
        const cc_address_t *reached = &root->rank_slots[rank]->reached;
        if (reached->any.sa_family == AF_UNSPEC)
            continue;
        if (lead == 0)
            leader = *reached;
        lead += cc_address_same_host(&leader, reached) ? 1 : -1;
    }
    return leader;
}

static ccomm_status_t send_rank_table(cc_root_t *root)
{
    int size = root->first->hello.size;
    cc_address_t reached = reached_address(root);
    cc_write_address(&root->rank_table, &reached);
    for (int rank = 0; rank < size; rank++)
        cc_group_member_write(&root->rank_table, &root->rank_slots[rank]->join.member);
    cc_mac_append(&root->rank_table, CC_FRAME_RANK_TABLE, root->handshakes.token);
    ccomm_status_t status = CCOMM_OK;
    for (int rank = 0; rank < size && status == CCOMM_OK; rank++)
        status = cc_framed_socket_queue_shared(root->rank_slots[rank]->sock, CC_FRAME_RANK_TABLE,
                                               &root->rank_table);
    return status;
}

static void assign_slot(cc_root_t *root, joiner_t *joiner)
{
    count_arrival(root, &joiner->hello);
    uint64_t deadline = cc_deadline_after(joiner->join.time_left);
    if (deadline < root->deadline) {
        root->deadline = deadline;
        root->timeout = joiner->join.timeout;
    }
    if (!root->first) {
        root->rank_slots = calloc((size_t)joiner->hello.size, sizeof(joiner_t *));
        if (!root->rank_slots) {
            fail_locally(root, cc_fail_no_memory("the list of ranks"));
            return;
        }
        root->first = joiner;
    }
    schedule_failure(root, MISMATCH_GRACE, check_agreement(root, joiner));
    if (has_failed(root))
        return;
    root->rank_slots[joiner->hello.rank] = joiner;
    joiner->has_slot = true;
    record_route(joiner);
    if (++root->joined == joiner->hello.size)
        fail_locally(root, send_rank_table(root));
}

static bool handle_join(cc_root_t *root, joiner_t *joiner, cc_reader_t body)
{
    if (!cc_join_parse(body, &joiner->join))
        return false;
    if (joiner->hello.attempt < root->handshakes.attempt) {
        cc_describe("rank %d is late: the others gave up on its group and are forming a new one. "
                    "Create the communicator again to join them",
                    joiner->hello.rank);
        cc_handshake_server_refuse(&root->handshakes, joiner->sock, true);
        return false;
    }
    joiner->stage = JOINED;
    assign_slot(root, joiner);
    return true;
}

static bool handle_location(cc_root_t *root, joiner_t *joiner, cc_reader_t body)
{
    uint32_t lowest = cc_read_u32(&body);
    cc_address_t address = cc_read_address(&body);
    if (!joiner->has_slot || root->joined < joiner->hello.size || body.failed ||
        lowest > (uint32_t)joiner->hello.rank)
        return false;
    joiner->stage = LOCATED;
    joiner->lowest_rank_on_host = (int)lowest;
    joiner->join.member.address = address;
    root->located++;
    return true;
}

/* Returns false if the joiner must be dropped. */
static bool handle_frame(cc_root_t *root, joiner_t *joiner, const cc_frame_t *frame)
{
    cc_frame_type_t type = frame->header.type;
    cc_reader_t body = cc_reader_of(&frame->body);
    if (!cc_mac_verify(&body, type, joiner->session.key))
        return false;
    if (joiner->stage == WELCOMED)
        return type == CC_FRAME_JOIN && handle_join(root, joiner, body);
    return joiner->stage == JOINED && type == CC_FRAME_LOCATED &&
           handle_location(root, joiner, body);
}

static void drop_joiner(cc_root_t *root, joiner_t *joiner)
{
    cc_framed_socket_close(&joiner->sock);
    if (joiner->has_slot) {
        schedule_failure(
            root, 0,
            cc_fail(CCOMM_ERR_PEER_LOST,
                    "rank %d died or gave up while the ranks were meeting: see its error",
                    joiner->hello.rank));
    } else if (joiner != root->first) {
        cc_list_remove(&joiner->node);
        free(joiner);
    }
}

static void serve_joiner(cc_root_t *root, joiner_t *joiner)
{
    ccomm_status_t status = CCOMM_PENDING;
    bool ready = cc_poller_ready(&root->poller, joiner->sock->slot);
    cc_framed_socket_flush(joiner->sock);
    for (cc_frame_t *frame;
         ready && (status = cc_framed_socket_receive(joiner->sock, &frame)) == CCOMM_OK;) {
        ready = handle_frame(root, joiner, frame);
        cc_frame_free(frame);
    }
    if (status == CCOMM_ERR_NO_MEMORY)
        fail_locally(root, status);
    else if (status != CCOMM_PENDING)
        drop_joiner(root, joiner);
}

static ccomm_status_t fail_absent_ranks(const cc_root_t *root)
{
    int size = root->first->hello.size;
    bool all_joined = root->joined == size;
    int absent[CC_MOST_RANKS_NAMED];
    int absent_count = 0;
    for (int rank = 0; rank < size; rank++) {
        const joiner_t *joiner = root->rank_slots[rank];
        if (joiner && (!all_joined || joiner->stage == LOCATED))
            continue;
        if (absent_count < CC_MOST_RANKS_NAMED)
            absent[absent_count] = rank;
        absent_count++;
    }
    const char *refused = root->handshakes.first_refused;
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "%s of %d did not %s within %s: check that every rank runs and has the "
                   "same id, address and CCOMM_TOKEN, or raise CCOMM_SETUP_TIMEOUT%s%s",
                   cc_ranks_text(absent, absent_count).text, size,
                   all_joined ? "finish joining" : "join", cc_duration_text(root->timeout).text,
                   refused[0] ? ". Meanwhile, " : "", refused);
}

static void serve_once(cc_root_t *root)
{
    cc_poller_begin(&root->poller);
    cc_handshake_server_watch(&root->handshakes, &root->poller);
    CC_LIST_EACH (node, &root->joiners) {
        joiner_t *joiner = CC_CONTAINER(node, joiner_t, node);
        if (joiner->sock)
            cc_framed_socket_watch(joiner->sock, &root->poller);
    }
    cc_poller_until(&root->poller, root->deadline);
    cc_poller_until(&root->poller, root->refuse_at);
    cc_poller_wait(&root->poller);

    fail_locally(root, cc_handshake_server_serve(&root->handshakes, &root->poller));
    CC_LIST_EACH (node, &root->joiners) {
        joiner_t *joiner = CC_CONTAINER(node, joiner_t, node);
        if (joiner->sock)
            serve_joiner(root, joiner);
    }

    const char *cancelled = atomic_load(&root->cancelled);
    if (cancelled)
        schedule_failure(root, 0, cc_fail(CCOMM_ERR_PEER_LOST, "%s", cancelled));
    if (root->first && !all_located(root) && cc_now() >= root->deadline)
        schedule_failure(root, 0, fail_absent_ranks(root));
}

/* A failure is announced once every rank has arrived to hear it, or its delay has run out. */
static bool is_decided(const cc_root_t *root)
{
    if (!has_failed(root))
        return all_located(root);
    return root->arrivals >= root->largest_size || cc_now() >= root->refuse_at;
}

static ccomm_status_t write_nodes(cc_root_t *root)
{
    int size = root->first->hello.size;
    int *nodes = malloc((size_t)size * sizeof *nodes);
    if (!nodes)
        return cc_fail_no_memory("the list of nodes");
    for (int rank = 0; rank < size; rank++)
        nodes[rank] = root->rank_slots[rank]->lowest_rank_on_host;
    ccomm_status_t status = cc_number_nodes(nodes, size, root->first->join.ranks_per_node);
    for (int rank = 0; rank < size; rank++) {
        cc_write_u32(&root->outcome, (uint32_t)nodes[rank]);
        cc_write_address(&root->outcome, &root->rank_slots[rank]->join.member.address);
    }
    cc_mac_append(&root->outcome, CC_FRAME_NODES, root->handshakes.token);
    free(nodes);
    return root->outcome.failed ? cc_fail_no_memory("the list of nodes") : status;
}

static bool flush_joiners(cc_root_t *root)
{
    bool flushed = true;
    CC_LIST_EACH (node, &root->joiners) {
        joiner_t *joiner = CC_CONTAINER(node, joiner_t, node);
        if (!joiner->sock)
            continue;
        cc_framed_socket_flush(joiner->sock);
        flushed &= cc_list_empty(&joiner->sock->output);
    }
    return flushed;
}

static void await_writable(cc_root_t *root, uint64_t deadline)
{
    cc_poller_begin(&root->poller);
    CC_LIST_EACH (node, &root->joiners) {
        const cc_framed_socket_t *sock = CC_CONTAINER(node, joiner_t, node)->sock;
        if (sock && !cc_list_empty(&sock->output))
            cc_poller_watch(&root->poller, sock->fd, POLLOUT);
    }
    cc_poller_until(&root->poller, deadline);
    cc_poller_wait(&root->poller);
}

/* Sends the outcome either to the joiners in this process, or to all the others. */
static void send_outcome(cc_root_t *root, bool in_this_process)
{
    cc_frame_type_t type = has_failed(root) ? CC_FRAME_REFUSAL : CC_FRAME_NODES;
    uint64_t process = cc_process_id();
    CC_LIST_EACH (node, &root->joiners) {
        joiner_t *joiner = CC_CONTAINER(node, joiner_t, node);
        if (joiner->sock && (joiner->has_slot || has_failed(root)) &&
            (joiner->join.process == process) == in_this_process &&
            cc_framed_socket_queue_shared(joiner->sock, type, &root->outcome) != CCOMM_OK)
            cc_framed_socket_close(&joiner->sock);
    }
    uint64_t deadline = cc_deadline_after(LINGER);
    while (!flush_joiners(root) && cc_now() < deadline)
        await_writable(root, deadline);
}

void cc_root_run(cc_root_t *root)
{
    while (!is_decided(root))
        serve_once(root);
    /* The listeners close first, so that a rank which starts again cannot reach this old root. */
    cc_handshake_server_close(&root->handshakes);

    if (!has_failed(root))
        fail_locally(root, write_nodes(root));
    if (has_failed(root)) {
        cc_writer_free(&root->outcome);
        if (root->refusal.next_attempt == 0)
            root->refusal.next_attempt = root->handshakes.attempt + 1;
        cc_refusal_write(&root->outcome, &root->refusal);
        cc_mac_append(&root->outcome, CC_FRAME_REFUSAL, root->handshakes.token);
    }
    /* Ranks in this process are told last, because one may exit at once and so end this thread. */
    send_outcome(root, false);
    send_outcome(root, true);
    CC_LIST_EACH (node, &root->joiners)
        cc_framed_socket_close(&CC_CONTAINER(node, joiner_t, node)->sock);
}

ccomm_status_t cc_root_create(int listener, const cc_rendezvous_address_t *root_address,
                              uint32_t attempt, const cc_logger_t *logger, cc_root_t **root)
{
    cc_root_t *created = calloc(1, sizeof *created);
    ccomm_status_t status =
        created ? cc_poller_init(&created->poller) : cc_fail_no_memory("a meeting");
    if (status != CCOMM_OK) {
        cc_socket_close(&listener);
        free(created);
        return status;
    }
    created->deadline = created->refuse_at = CCOMM_NEVER;
    cc_list_init(&created->joiners);
    cc_handshake_server_callbacks_t callbacks = {created, on_authenticated, on_other_version};
    status = cc_handshake_server_open(&created->handshakes, listener, root_address, attempt, logger,
                                      &callbacks);
    if (status != CCOMM_OK) {
        cc_root_destroy(created);
        return status;
    }
    *root = created;
    return CCOMM_OK;
}

ccomm_status_t cc_root_connect(cc_root_t *root, const cc_hello_t *hello, cc_session_t *session,
                               cc_framed_socket_t **sock)
{
    int ends[2];
    ccomm_status_t status = cc_socket_pair(ends);
    if (status != CCOMM_OK)
        return status;
    cc_framed_socket_t *joiner_socket;
    status = cc_framed_socket_create(ends[0], &joiner_socket);
    if (status == CCOMM_OK) {
        /* The session's key stays zero, since nobody else can reach a socket pair. */
        *session = (cc_session_t){0};
        memcpy(session->token, root->handshakes.token, sizeof session->token);
        add_joiner(root, joiner_socket, hello, session);
        status = cc_failure_raise(&root->refusal.failure);
    }
    if (status == CCOMM_OK)
        return cc_framed_socket_create(ends[1], sock);
    cc_socket_close(&ends[1]);
    return status;
}

void cc_root_cancel(cc_root_t *root, const char *reason)
{
    atomic_store(&root->cancelled, reason);
    cc_poller_wake(&root->poller);
}

void cc_root_destroy(cc_root_t *root)
{
    cc_handshake_server_close(&root->handshakes);
    for (cc_list_t *node; (node = cc_list_take(&root->joiners));) {
        joiner_t *joiner = CC_CONTAINER(node, joiner_t, node);
        cc_framed_socket_close(&joiner->sock);
        free(joiner);
    }
    cc_writer_free(&root->rank_table);
    cc_writer_free(&root->outcome);
    cc_poller_destroy(&root->poller);
    free(root->rank_slots);
    free(root);
}

/*
 * Ids. The bytes of a ccomm_id_t are a magic number, the creator's process id, the key, the port
 * and IP addresses of the root, and a checksum.
 */

#define ID_MAGIC UINT64_C(0x0064696d6d6f6363)

enum {
    /* The byte that ends the list of addresses, and the checksum. */
    ID_TAIL_BYTES = 1 + 8
};

/* Writes the port and as many IP addresses as fit, each after a byte that gives its length. */
static void write_addresses(cc_writer_t *writer, const cc_rendezvous_address_t *root_address)
{
    cc_write_u32(writer, cc_address_port(&root_address->addresses[0]));
    for (size_t i = 0; i < root_address->address_count; i++) {
        const cc_address_t *address = &root_address->addresses[i];
        bool v6 = address->any.sa_family == AF_INET6;
        unsigned char length = v6 ? sizeof address->v6.sin6_addr : sizeof address->v4.sin_addr;
        if (writer->bytes + 1 + length + ID_TAIL_BYTES > sizeof(ccomm_id_t))
            continue;
        cc_write_bytes(writer, &length, 1);
        cc_write_bytes(writer, v6 ? (const void *)&address->v6.sin6_addr : &address->v4.sin_addr,
                       length);
    }
    cc_write_bytes(writer, &(unsigned char){0}, 1);
}

static void read_addresses(cc_reader_t *reader, cc_rendezvous_address_t *root_address)
{
    uint16_t port = (uint16_t)cc_read_u32(reader);
    unsigned char length;
    cc_read_bytes(reader, &length, 1);
    while (length != 0 && root_address->address_count < CC_MAX_ROOT_ADDRESSES) {
        cc_address_t address = {0};
        if (length == sizeof address.v6.sin6_addr) {
            address.v6.sin6_family = AF_INET6;
            cc_read_bytes(reader, &address.v6.sin6_addr, sizeof address.v6.sin6_addr);
        } else {
            address.v4.sin_family = AF_INET;
            cc_read_bytes(reader, &address.v4.sin_addr, sizeof address.v4.sin_addr);
        }
        root_address->addresses[root_address->address_count++] =
            cc_address_with_port(&address, port);
        cc_read_bytes(reader, &length, 1);
    }
    reader->failed |= root_address->address_count == 0;
}

/*
 * A root that serves an id from its own thread. It ends by itself, and is kept in a list so that
 * ccomm_id_discard() can find it.
 */
typedef struct id_server {
    cc_list_t node;
    ccomm_id_t id;
    cc_root_t *root;
} id_server_t;

static pthread_mutex_t id_servers_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t id_server_ended = PTHREAD_COND_INITIALIZER;
static cc_list_t id_servers = {&id_servers, &id_servers};

CC_IN_FORKED_CHILD(forget_id_servers)
{
    cc_fork_reset_lock(&id_servers_lock);
    pthread_cond_init(&id_server_ended, NULL);
    cc_list_init(&id_servers);
}

ccomm_status_t cc_id_encode(const cc_rendezvous_address_t *root_address, ccomm_id_t *id)
{
    cc_writer_t writer = {0};
    cc_write_u64(&writer, ID_MAGIC);
    cc_write_u64(&writer, cc_process_id());
    cc_write_bytes(&writer, root_address->key, sizeof root_address->key);
    write_addresses(&writer, root_address);
    cc_write_u64(&writer, cc_siphash(root_address->key, writer.data, writer.bytes));
    bool failed = writer.failed;
    if (!failed) {
        *id = (ccomm_id_t){0};
        memcpy(id->bytes, writer.data, writer.bytes);
    }
    cc_writer_free(&writer);
    return failed ? cc_fail_no_memory("an id") : CCOMM_OK;
}

static ccomm_status_t parse_id(const ccomm_id_t *id, cc_rendezvous_address_t *root_address,
                               uint64_t *creator)
{
    cc_reader_t reader = {.data = id->bytes, .bytes = sizeof id->bytes};
    uint64_t magic = cc_read_u64(&reader);
    *creator = cc_read_u64(&reader);
    unsigned char key[CC_KEY_BYTES];
    cc_read_bytes(&reader, key, sizeof key);
    cc_rendezvous_address_init_single_use(root_address, key);
    read_addresses(&reader, root_address);
    uint64_t checksum = cc_siphash(root_address->key, id->bytes, sizeof id->bytes - reader.bytes);
    if (cc_read_u64(&reader) != checksum || reader.failed || magic != ID_MAGIC)
        return cc_fail(CCOMM_ERR_INVALID,
                       "the id is damaged or did not come from ccomm_id_create() of this version: "
                       "copy all of its %zu bytes to every rank, and load one library in all",
                       sizeof id->bytes);
    return CCOMM_OK;
}

ccomm_status_t cc_id_parse(const ccomm_id_t *id, cc_rendezvous_address_t *root_address)
{
    uint64_t creator;
    return parse_id(id, root_address, &creator);
}

static void *run_id_server(void *argument)
{
    id_server_t *id_server = argument;
    cc_root_run(id_server->root);
    pthread_mutex_lock(&id_servers_lock);
    cc_list_remove(&id_server->node);
    cc_root_destroy(id_server->root);
    free(id_server);
    pthread_cond_broadcast(&id_server_ended);
    pthread_mutex_unlock(&id_servers_lock);
    return NULL;
}

/* Takes over the root on success. */
static ccomm_status_t start_id_server(cc_root_t *root, const ccomm_id_t *id)
{
    id_server_t *id_server = malloc(sizeof *id_server);
    if (!id_server)
        return cc_fail_no_memory("an id");
    *id_server = (id_server_t){.id = *id, .root = root};

    pthread_t thread;
    pthread_mutex_lock(&id_servers_lock);
    ccomm_status_t status = cc_thread_start("ccomm-root", run_id_server, id_server, &thread);
    if (status == CCOMM_OK) {
        pthread_detach(thread);
        cc_list_append(&id_servers, &id_server->node);
    } else {
        free(id_server);
    }
    pthread_mutex_unlock(&id_servers_lock);
    return status;
}

ccomm_status_t ccomm_id_create(ccomm_id_t *id)
{
    if (!id)
        return cc_fail_null("id");
    cc_settings_t settings;
    cc_rendezvous_address_t root_address;
    int listener;
    cc_root_t *root;
    ccomm_status_t status = cc_settings_read(&settings);
    if (status == CCOMM_OK)
        status = cc_rendezvous_address_open(settings.socket_interface, &root_address, &listener);
    if (status == CCOMM_OK)
        status = cc_root_create(listener, &root_address, 0, NULL, &root);
    if (status != CCOMM_OK)
        return status;

    ccomm_id_t created;
    status = cc_id_encode(&root_address, &created);
    if (status == CCOMM_OK)
        status = start_id_server(root, &created);
    if (status != CCOMM_OK) {
        cc_root_destroy(root);
        return status;
    }
    *id = created;
    return CCOMM_OK;
}

static id_server_t *find_id_server(const ccomm_id_t *id)
{
    CC_LIST_EACH (node, &id_servers) {
        id_server_t *id_server = CC_CONTAINER(node, id_server_t, node);
        if (memcmp(id_server->id.bytes, id->bytes, sizeof id->bytes) == 0)
            return id_server;
    }
    return NULL;
}

ccomm_status_t ccomm_id_discard(const ccomm_id_t *id)
{
    if (!id)
        return cc_fail_null("id");
    cc_rendezvous_address_t root_address;
    uint64_t creator;
    ccomm_status_t status = parse_id(id, &root_address, &creator);
    if (status != CCOMM_OK || cc_process_is_ancestor(creator))
        return status;
    if (creator != cc_process_id())
        return cc_fail(CCOMM_ERR_INVALID, "another process created this id: discard it there");

    pthread_mutex_lock(&id_servers_lock);
    id_server_t *id_server = find_id_server(id);
    if (id_server)
        cc_root_cancel(id_server->root, "the id was discarded before the ranks had met");
    while (find_id_server(id))
        pthread_cond_wait(&id_server_ended, &id_servers_lock);
    pthread_mutex_unlock(&id_servers_lock);
    return CCOMM_OK;
}
