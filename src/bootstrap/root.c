/*
 * A guest is a rank that admission.c has let in. Its JOIN gives it the seat of its rank number.
 * Once every seat is taken, all get the ROSTER, from which each works out who shares its node, and
 * says so in LOCATED. The root then numbers the nodes, and sends NODES. After any failure, all get
 * the same REFUSAL instead.
 */
#include "bootstrap/root.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/socket.h"
#include "bootstrap/admission.h"
#include "bootstrap/group.h"
#include "bootstrap/locality.h"

/* How long a disagreement waits for ranks on their way, so that they hear of it too. */
#define GRACE CC_SECOND

/* How long the root waits for its NODES or REFUSAL to leave. */
#define LINGER CC_SECOND

typedef enum guest_stage {
    WELCOMED,
    JOINED,
    LOCATED,
} guest_stage_t;

typedef struct guest {
    cc_list_t node;
    cc_line_t *line; /* Null once it has left. */
    guest_stage_t stage;
    cc_session_t session;
    cc_address_t reached; /* Where it found the root, if it is on another host. */
    cc_hello_t hello;
    cc_join_t join;
    int lowest_neighbour;
    bool seated;
} guest_t;

struct cc_root {
    cc_admission_t admission;
    cc_poller_t poller;
    _Atomic(const char *) cancelled;

    cc_list_t guests;
    const guest_t *first; /* The others must agree with it. */
    guest_t **seats;      /* By rank. */
    int joined;
    int located;
    int arrivals; /* Those that disagree count too. */
    int largest_size;
    uint64_t deadline;
    uint64_t timeout;

    cc_writer_t roster;
    cc_writer_t outcome;
    cc_refusal_t refusal;
    uint64_t refuse_at;
};

/* Keeps the first failure, with this thread's error text. Ranks hear of it after `delay`. */
static void fail_after(cc_root_t *root, uint64_t delay, ccomm_status_t status)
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
        fail_after(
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

/* The rank that is ahead is not answered, so it goes on dialling until the next root listens. */
static void yield_to_newer_group(cc_root_t *root, const cc_hello_t *hello)
{
    if (hello->attempt > root->refusal.next_attempt)
        root->refusal.next_attempt = hello->attempt;
    fail_after(root, 0,
               cc_fail(CCOMM_ERR_MISMATCH,
                       "rank 0 is late: rank %d gave up on its group and is forming a new one. "
                       "Create the communicator again to join it",
                       hello->rank));
}

/* Takes over the line. */
static void add_guest(cc_root_t *root, cc_line_t *line, const cc_hello_t *hello,
                      const cc_session_t *session)
{
    guest_t *guest = calloc(1, sizeof *guest);
    if (!guest) {
        cc_line_close(&line);
        fail_locally(root, cc_fail_no_memory("a rank that joins"));
        return;
    }
    guest->line = line;
    guest->hello = *hello;
    guest->session = *session;
    cc_list_append(&root->guests, &guest->node);
}

static void on_proved(void *data, cc_line_t *line, const cc_hello_t *hello,
                      const cc_session_t *session)
{
    cc_root_t *root = data;
    if (hello->attempt <= root->admission.attempt) {
        add_guest(root, line, hello, session);
        return;
    }
    yield_to_newer_group(root, hello);
    cc_line_close(&line);
}

static void on_other_version(void *root, const cc_hello_t *hello)
{
    count_arrival(root, hello);
    fail_after(root, GRACE, CCOMM_ERR_MISMATCH);
}

static ccomm_status_t check_agreement(const cc_root_t *root, const guest_t *guest)
{
    const guest_t *first = root->first;
    int rank = guest->hello.rank;
    if (guest->hello.size != first->hello.size)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d gave size %d, and rank %d gave size %d: give every rank the same",
                       rank, guest->hello.size, first->hello.rank, first->hello.size);
    if (root->seats[rank])
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d joined twice, from %s and %s: give each rank its own number, and "
                       "each job its own address or CCOMM_TOKEN",
                       rank, cc_address_text(&root->seats[rank]->join.member.address).text,
                       cc_address_text(&guest->join.member.address).text);
    if (guest->join.ranks_per_node != first->join.ranks_per_node)
        return cc_fail(CCOMM_ERR_MISMATCH,
                       "rank %d gave ranks_per_node %d, and rank %d gave %d: give every rank the "
                       "same, or the same CCOMM_RANKS_PER_NODE",
                       rank, guest->join.ranks_per_node, first->hello.rank,
                       first->join.ranks_per_node);
    return CCOMM_OK;
}

static void note_route(guest_t *guest)
{
    cc_address_t here = cc_address_of_socket(guest->line->fd);
    cc_address_t peer = cc_address_of_peer(guest->line->fd);
    if (cc_address_is_routable(&here) && !cc_address_is_own(&peer))
        guest->reached = cc_address_with_port(&here, 0);
}

/*
 * The address at which ranks on other hosts found the root, or loopback if there are none. Should
 * they differ, Boyer and Moore's vote finds the majority's.
 */
static cc_address_t reached_address(const cc_root_t *root)
{
    cc_address_t leader = cc_address_loopback();
    int lead = 0;
    for (int rank = 0; rank < root->first->hello.size; rank++) {
        const cc_address_t *reached = &root->seats[rank]->reached;
        if (reached->any.sa_family == AF_UNSPEC)
            continue;
        if (lead == 0)
            leader = *reached;
        lead += cc_address_same_host(&leader, reached) ? 1 : -1;
    }
    return leader;
}

static ccomm_status_t send_roster(cc_root_t *root)
{
    int size = root->first->hello.size;
    cc_address_t reached = reached_address(root);
    cc_write_address(&root->roster, &reached);
    for (int rank = 0; rank < size; rank++)
        cc_peer_info_write(&root->roster, &root->seats[rank]->join.member);
    cc_seal(&root->roster, CC_FRAME_ROSTER, root->admission.token);
    ccomm_status_t status = CCOMM_OK;
    for (int rank = 0; rank < size && status == CCOMM_OK; rank++)
        status = cc_line_lend(root->seats[rank]->line, CC_FRAME_ROSTER, &root->roster);
    return status;
}

static void seat(cc_root_t *root, guest_t *guest)
{
    count_arrival(root, &guest->hello);
    uint64_t deadline = cc_deadline_after(guest->join.time_left);
    if (deadline < root->deadline) {
        root->deadline = deadline;
        root->timeout = guest->join.timeout;
    }
    if (!root->first) {
        root->seats = calloc((size_t)guest->hello.size, sizeof(guest_t *));
        if (!root->seats) {
            fail_locally(root, cc_fail_no_memory("the list of ranks"));
            return;
        }
        root->first = guest;
    }
    fail_after(root, GRACE, check_agreement(root, guest));
    if (has_failed(root))
        return;
    root->seats[guest->hello.rank] = guest;
    guest->seated = true;
    note_route(guest);
    if (++root->joined == guest->hello.size)
        fail_locally(root, send_roster(root));
}

static bool hear_join(cc_root_t *root, guest_t *guest, cc_reader_t body)
{
    if (!cc_join_parse(body, &guest->join))
        return false;
    if (guest->hello.attempt < root->admission.attempt) {
        cc_describe("rank %d is late: the others gave up on its group and are forming a new one. "
                    "Create the communicator again to join them",
                    guest->hello.rank);
        cc_admission_refuse(&root->admission, guest->line, true);
        return false;
    }
    guest->stage = JOINED;
    seat(root, guest);
    return true;
}

static bool hear_location(cc_root_t *root, guest_t *guest, cc_reader_t body)
{
    uint32_t lowest = cc_read_u32(&body);
    cc_address_t address = cc_read_address(&body);
    if (!guest->seated || root->joined < guest->hello.size || body.failed ||
        lowest > (uint32_t)guest->hello.rank)
        return false;
    guest->stage = LOCATED;
    guest->lowest_neighbour = (int)lowest;
    guest->join.member.address = address;
    root->located++;
    return true;
}

/* Returns whether the guest stays. */
static bool handle_frame(cc_root_t *root, guest_t *guest, const cc_frame_t *frame)
{
    cc_frame_type_t type = frame->header.type;
    cc_reader_t body = cc_reader_of(&frame->body);
    if (!cc_unseal(&body, type, guest->session.key))
        return false;
    if (guest->stage == WELCOMED)
        return type == CC_FRAME_JOIN && hear_join(root, guest, body);
    return guest->stage == JOINED && type == CC_FRAME_LOCATED && hear_location(root, guest, body);
}

static void lose_guest(cc_root_t *root, guest_t *guest)
{
    cc_line_close(&guest->line);
    if (guest->seated) {
        fail_after(root, 0,
                   cc_fail(CCOMM_ERR_PEER_LOST,
                           "rank %d died or gave up while the ranks were meeting: see its error",
                           guest->hello.rank));
    } else if (guest != root->first) {
        cc_list_remove(&guest->node);
        free(guest);
    }
}

static void serve_guest(cc_root_t *root, guest_t *guest)
{
    ccomm_status_t status = CCOMM_PENDING;
    bool ready = cc_poller_ready(&root->poller, guest->line->slot);
    cc_line_flush(guest->line);
    for (cc_frame_t *frame; ready && (status = cc_line_receive(guest->line, &frame)) == CCOMM_OK;) {
        ready = handle_frame(root, guest, frame);
        cc_frame_free(frame);
    }
    if (status == CCOMM_ERR_NO_MEMORY)
        fail_locally(root, status);
    else if (status != CCOMM_PENDING)
        lose_guest(root, guest);
}

static ccomm_status_t name_absent_ranks(const cc_root_t *root)
{
    int size = root->first->hello.size;
    bool all_joined = root->joined == size;
    int absent[CC_MOST_RANKS_NAMED];
    int absent_count = 0;
    for (int rank = 0; rank < size; rank++) {
        const guest_t *guest = root->seats[rank];
        if (guest && (!all_joined || guest->stage == LOCATED))
            continue;
        if (absent_count < CC_MOST_RANKS_NAMED)
            absent[absent_count] = rank;
        absent_count++;
    }
    const char *refused = root->admission.first_refused;
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "%s of %d did not %s within %s: check that every rank runs and has the "
                   "same id, address and CCOMM_TOKEN, or raise CCOMM_SETUP_TIMEOUT%s%s",
                   cc_ranks_text(absent, absent_count).text, size,
                   all_joined ? "finish joining" : "join", cc_duration_text(root->timeout).text,
                   refused[0] ? ". Meanwhile, " : "", refused);
}

static void serve_round(cc_root_t *root)
{
    cc_poller_begin(&root->poller);
    cc_admission_watch(&root->admission, &root->poller);
    CC_LIST_EACH (node, &root->guests) {
        guest_t *guest = CC_CONTAINER(node, guest_t, node);
        if (guest->line)
            cc_line_watch(guest->line, &root->poller);
    }
    cc_poller_until(&root->poller, root->deadline);
    cc_poller_until(&root->poller, root->refuse_at);
    cc_poller_wait(&root->poller);

    fail_locally(root, cc_admission_serve(&root->admission, &root->poller));
    CC_LIST_EACH (node, &root->guests) {
        guest_t *guest = CC_CONTAINER(node, guest_t, node);
        if (guest->line)
            serve_guest(root, guest);
    }

    const char *cancelled = atomic_load(&root->cancelled);
    if (cancelled)
        fail_after(root, 0, cc_fail(CCOMM_ERR_PEER_LOST, "%s", cancelled));
    if (root->first && !all_located(root) && cc_now() >= root->deadline)
        fail_after(root, 0, name_absent_ranks(root));
}

/* A failure is announced once every rank has come to hear it, or its delay has run out. */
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
        nodes[rank] = root->seats[rank]->lowest_neighbour;
    ccomm_status_t status = cc_number_nodes(nodes, size, root->first->join.ranks_per_node);
    for (int rank = 0; rank < size; rank++) {
        cc_write_u32(&root->outcome, (uint32_t)nodes[rank]);
        cc_write_address(&root->outcome, &root->seats[rank]->join.member.address);
    }
    cc_seal(&root->outcome, CC_FRAME_NODES, root->admission.token);
    free(nodes);
    return root->outcome.failed ? cc_fail_no_memory("the list of nodes") : status;
}

static bool flush_guests(cc_root_t *root)
{
    bool flushed = true;
    CC_LIST_EACH (node, &root->guests) {
        guest_t *guest = CC_CONTAINER(node, guest_t, node);
        if (!guest->line)
            continue;
        cc_line_flush(guest->line);
        flushed &= cc_list_empty(&guest->line->output);
    }
    return flushed;
}

static void await_room(cc_root_t *root, uint64_t deadline)
{
    cc_poller_begin(&root->poller);
    CC_LIST_EACH (node, &root->guests) {
        const cc_line_t *line = CC_CONTAINER(node, guest_t, node)->line;
        if (line && !cc_list_empty(&line->output))
            cc_poller_watch(&root->poller, line->fd, POLLOUT);
    }
    cc_poller_until(&root->poller, deadline);
    cc_poller_wait(&root->poller);
}

/* Sends the outcome to the guests in this process, or else to all the others. */
static void tell_guests(cc_root_t *root, bool in_this_process)
{
    cc_frame_type_t type = has_failed(root) ? CC_FRAME_REFUSAL : CC_FRAME_NODES;
    uint64_t process = cc_process_id();
    CC_LIST_EACH (node, &root->guests) {
        guest_t *guest = CC_CONTAINER(node, guest_t, node);
        if (guest->line && (guest->seated || has_failed(root)) &&
            (guest->join.process == process) == in_this_process &&
            cc_line_lend(guest->line, type, &root->outcome) != CCOMM_OK)
            cc_line_close(&guest->line);
    }
    uint64_t deadline = cc_deadline_after(LINGER);
    while (!flush_guests(root) && cc_now() < deadline)
        await_room(root, deadline);
}

void cc_root_run(cc_root_t *root)
{
    while (!is_decided(root))
        serve_round(root);
    /* First, so that a rank that hears the outcome and starts again cannot reach this root. */
    cc_admission_close(&root->admission);

    if (!has_failed(root))
        fail_locally(root, write_nodes(root));
    if (has_failed(root)) {
        cc_writer_free(&root->outcome);
        if (root->refusal.next_attempt == 0)
            root->refusal.next_attempt = root->admission.attempt + 1;
        cc_refusal_write(&root->outcome, &root->refusal);
        cc_seal(&root->outcome, CC_FRAME_REFUSAL, root->admission.token);
    }
    /* A rank in this process may exit as soon as it hears, and take this thread with it. */
    tell_guests(root, false);
    tell_guests(root, true);
    CC_LIST_EACH (node, &root->guests)
        cc_line_close(&CC_CONTAINER(node, guest_t, node)->line);
}

ccomm_status_t cc_root_create(int listener, const cc_place_t *place, uint32_t attempt,
                              const cc_logger_t *logger, cc_root_t **root)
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
    cc_list_init(&created->guests);
    cc_admission_callbacks_t callbacks = {created, on_proved, on_other_version};
    status = cc_admission_open(&created->admission, listener, place, attempt, logger, &callbacks);
    if (status != CCOMM_OK) {
        cc_root_destroy(created);
        return status;
    }
    *root = created;
    return CCOMM_OK;
}

ccomm_status_t cc_root_connect(cc_root_t *root, const cc_hello_t *hello, cc_session_t *session,
                               cc_line_t **line)
{
    int ends[2];
    ccomm_status_t status = cc_socket_pair(ends);
    if (status != CCOMM_OK)
        return status;
    cc_line_t *guest_line;
    status = cc_line_create(ends[0], &guest_line);
    if (status == CCOMM_OK) {
        /* The session's key stays zero, since nobody else can reach these sockets. */
        *session = (cc_session_t){0};
        memcpy(session->token, root->admission.token, sizeof session->token);
        add_guest(root, guest_line, hello, session);
        status = cc_failure_raise(&root->refusal.failure);
    }
    if (status == CCOMM_OK)
        return cc_line_create(ends[1], line);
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
    cc_admission_close(&root->admission);
    for (cc_list_t *node; (node = cc_list_take(&root->guests));) {
        guest_t *guest = CC_CONTAINER(node, guest_t, node);
        cc_line_close(&guest->line);
        free(guest);
    }
    cc_writer_free(&root->roster);
    cc_writer_free(&root->outcome);
    cc_poller_destroy(&root->poller);
    free(root->seats);
    free(root);
}
