#include "core/bootstrap/root.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/socket.h"
#include "core/bootstrap/lobby.h"
#include "core/bootstrap/locality.h"

/* How long a disagreement waits for ranks on their way, so that they hear of it too. */
#define GRACE CC_SECOND

/* How long the outcome may take to leave. */
#define LINGER CC_SECOND

enum {
    MOST_RANKS_NAMED = 16
};

/* The second is the Unix socket of the handshake, if the first is TCP and there is no secret. */
enum {
    MAIN_LOBBY,
    LOCAL_LOBBY,
    LOBBY_COUNT,
};

typedef enum guest_stage {
    CHALLENGED, /* It may be anybody, so nothing that it says may affect the meeting. */
    WELCOMED,
    JOINED,
    LOCATED,
} guest_stage_t;

typedef struct guest {
    cc_list_t node;
    cc_line_t *line; /* Null once it has left. */
    guest_stage_t stage;
    cc_challenge_t challenge;
    cc_session_t session;
    cc_address_t reached; /* Where it found the root, if it is on another host. */
    cc_hello_t hello;
    cc_join_t join;
    int lowest_neighbour;
    bool seated;
} guest_t;

struct cc_root {
    cc_place_t place;
    uint32_t attempt;
    const cc_logger_t *logger;
    cc_challenge_t challenge; /* All but the nonce. */
    unsigned char token[CC_TOKEN_BYTES];
    cc_poller_t poller;
    cc_lobby_t lobbies[LOBBY_COUNT];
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
    char first_refused[CC_MESSAGE_BYTES / 2]; /* Who was kept out, and why. */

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

/* Sends this thread's error text. `key` seals it, and is null for a rank that was not welcomed. */
static void refuse(const cc_root_t *root, cc_line_t *line, const unsigned char *key)
{
    cc_refusal_t refusal = {.next_attempt = root->attempt};
    cc_failure_keep(&refusal.failure, CCOMM_ERR_MISMATCH);
    cc_writer_t body = {0};
    cc_refusal_write(&body, &refusal);
    if (key)
        cc_seal(&body, CC_FRAME_REFUSAL, key);
    if (cc_line_queue(line, CC_FRAME_REFUSAL, &body) == CCOMM_OK)
        cc_line_flush(line);
}

/*
 * Refuses a process for the cause in this thread's error text. It may be a stranger, so the meeting
 * goes on. It may also be a rank that the others will wait for in vain, so the user is told.
 */
static void keep_out(cc_root_t *root, cc_line_t *line, int rank, const char *remedy)
{
    cc_address_t peer = cc_address_of_peer(line->fd);
    refuse(root, line, NULL);
    if (root->first_refused[0])
        return;
    peer = cc_address_with_port(&peer, 0);
    snprintf(root->first_refused, sizeof root->first_refused,
             "a process on %s was refused as rank %d, because %s",
             cc_address_is_own(&peer) ? "the root's host" : cc_address_text(&peer).text, rank,
             ccomm_last_error());
    cc_log(root->logger, CCOMM_LOG_WARN, "%s%s", root->first_refused, remedy);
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

/* Takes over the line. Gives null if memory ran out. */
static guest_t *add_guest(cc_root_t *root, cc_line_t *line, const cc_hello_t *hello,
                          guest_stage_t stage)
{
    guest_t *guest = calloc(1, sizeof *guest);
    if (!guest) {
        cc_line_close(&line);
        fail_locally(root, cc_fail_no_memory("a rank that joins"));
        return NULL;
    }
    guest->line = line;
    guest->hello = *hello;
    guest->stage = stage;
    memcpy(guest->session.token, root->token, sizeof root->token);
    cc_list_append(&root->guests, &guest->node);
    root->lobbies[MAIN_LOBBY].unproven_count += stage == CHALLENGED;
    return guest;
}

static ccomm_status_t challenge(const cc_root_t *root, guest_t *guest)
{
    guest->challenge = root->challenge;
    ccomm_status_t status = cc_random(&guest->challenge.nonce, sizeof guest->challenge.nonce);
    if (status != CCOMM_OK)
        return status;
    cc_writer_t body = {0};
    cc_challenge_write(&body, &guest->challenge);
    return cc_line_queue(guest->line, CC_FRAME_CHALLENGE, &body);
}

static void hear_hello(void *data, cc_line_t *line, const cc_hello_t *hello)
{
    cc_root_t *root = data;
    if (hello->version == CC_PROTOCOL_VERSION) {
        guest_t *guest = add_guest(root, line, hello, CHALLENGED);
        if (guest)
            fail_locally(root, challenge(root, guest));
        return;
    }
    cc_describe("rank %d speaks protocol version %u, and the meeting's libccomm %s speaks %d: "
                "load the same library in every rank",
                hello->rank, hello->version, ccomm_version(), CC_PROTOCOL_VERSION);
    /* Only at a one-off place does a hello show that its sender belongs to the job. */
    if (root->place.one_off) {
        count_arrival(root, hello);
        fail_after(root, GRACE, CCOMM_ERR_MISMATCH);
    }
    keep_out(root, line, hello->rank, "");
    cc_line_close(&line);
}

/* Returns whether the guest stays. */
static bool hear_proof(cc_root_t *root, guest_t *guest, cc_reader_t body)
{
    ccomm_status_t status = cc_handshake_admit(&root->place, &guest->hello, &guest->challenge, body,
                                               guest->line, &guest->session);
    if (status == CCOMM_ERR_MISMATCH)
        keep_out(root, guest->line, guest->hello.rank,
                 ". If it belongs to this job, " CC_HANDSHAKE_REMEDY);
    if (status != CCOMM_OK)
        return false;
    if (guest->hello.attempt > root->attempt) {
        yield_to_newer_group(root, &guest->hello);
        return false;
    }
    guest->stage = WELCOMED;
    root->lobbies[MAIN_LOBBY].unproven_count--;
    return true;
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
        cc_member_write(&root->roster, &root->seats[rank]->join.member);
    cc_seal(&root->roster, CC_FRAME_ROSTER, root->token);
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
    if (guest->hello.attempt < root->attempt) {
        cc_describe("rank %d is late: the others gave up on its group and are forming a new one. "
                    "Create the communicator again to join them",
                    guest->hello.rank);
        refuse(root, guest->line, root->token);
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

static bool handle_frame(cc_root_t *root, guest_t *guest, const cc_frame_t *frame)
{
    cc_frame_type_t type = frame->header.type;
    cc_reader_t body = cc_reader_of(&frame->body);
    if (guest->stage == CHALLENGED)
        return type == CC_FRAME_PROOF && hear_proof(root, guest, body);
    if (!cc_unseal(&body, type, guest->session.key))
        return false;
    if (guest->stage == WELCOMED)
        return type == CC_FRAME_JOIN && hear_join(root, guest, body);
    return guest->stage == JOINED && type == CC_FRAME_LOCATED && hear_location(root, guest, body);
}

static void lose_guest(cc_root_t *root, guest_t *guest)
{
    cc_line_close(&guest->line);
    root->lobbies[MAIN_LOBBY].unproven_count -= guest->stage == CHALLENGED;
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

/* An id's ranks dial only once, and their hello has shown the secret, so they may take long. */
static uint64_t expiry(const cc_root_t *root, const guest_t *guest)
{
    if (guest->stage != CHALLENGED || root->place.one_off)
        return CCOMM_NEVER;
    uint64_t at_main = cc_lobby_expiry(&root->lobbies[MAIN_LOBBY], guest->line);
    uint64_t at_local = cc_lobby_expiry(&root->lobbies[LOCAL_LOBBY], guest->line);
    return at_main < at_local ? at_main : at_local;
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
    else if (status != CCOMM_PENDING || cc_now() >= expiry(root, guest))
        lose_guest(root, guest);
}

static ccomm_status_t name_absent_ranks(const cc_root_t *root)
{
    int size = root->first->hello.size;
    bool all_joined = root->joined == size;
    char names[MOST_RANKS_NAMED * 8 + 32] = "";
    int absent = 0;
    for (int rank = 0; rank < size; rank++) {
        const guest_t *guest = root->seats[rank];
        size_t used = strlen(names);
        if ((!guest || (all_joined && guest->stage != LOCATED)) && absent++ < MOST_RANKS_NAMED)
            snprintf(names + used, sizeof names - used, "%s%d", used ? ", " : "", rank);
    }
    if (absent > MOST_RANKS_NAMED)
        snprintf(names + strlen(names), sizeof names - strlen(names), " and %d more",
                 absent - MOST_RANKS_NAMED);
    return cc_fail(CCOMM_ERR_TIMEOUT,
                   "rank%s %s of %d did not %s within %s: check that every rank runs and has the "
                   "same id, address and CCOMM_TOKEN, or raise CCOMM_SETUP_TIMEOUT%s%s",
                   absent > 1 ? "s" : "", names, size, all_joined ? "finish joining" : "join",
                   cc_duration_text(root->timeout).text,
                   root->first_refused[0] ? ". Meanwhile, " : "", root->first_refused);
}

static void watch_guests(cc_root_t *root)
{
    CC_LIST_EACH (node, &root->guests) {
        guest_t *guest = CC_CONTAINER(node, guest_t, node);
        if (!guest->line)
            continue;
        cc_line_watch(guest->line, &root->poller);
        cc_poller_until(&root->poller, expiry(root, guest));
    }
}

static bool has_strangers(const cc_root_t *root)
{
    size_t count = root->place.one_off ? 0 : root->lobbies[MAIN_LOBBY].unproven_count;
    for (int i = 0; i < LOBBY_COUNT; i++)
        count += root->lobbies[i].stranger_count;
    return count > 0;
}

static void close_lobbies(cc_root_t *root)
{
    for (int i = 0; i < LOBBY_COUNT; i++)
        cc_lobby_close(&root->lobbies[i]);
}

static void serve_round(cc_root_t *root)
{
    cc_poller_begin(&root->poller);
    for (int i = 0; i < LOBBY_COUNT; i++)
        cc_lobby_watch(&root->lobbies[i], &root->poller);
    watch_guests(root);
    cc_poller_until(&root->poller, root->deadline);
    cc_poller_until(&root->poller, root->refuse_at);
    cc_poller_wait(&root->poller);

    /* While strangers hold descriptors, a shortage may pass when they are dropped. */
    for (int i = 0; i < LOBBY_COUNT; i++) {
        ccomm_status_t status = cc_lobby_serve(&root->lobbies[i], &root->poller);
        if (status == CCOMM_ERR_NO_MEMORY || !has_strangers(root))
            fail_locally(root, status);
    }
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
    cc_seal(&root->outcome, CC_FRAME_NODES, root->token);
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

static void tell_guests(cc_root_t *root, bool in_this_process)
{
    cc_frame_type_t type = has_failed(root) ? CC_FRAME_REFUSAL : CC_FRAME_NODES;
    uint64_t process = cc_process_id();
    CC_LIST_EACH (node, &root->guests) {
        guest_t *guest = CC_CONTAINER(node, guest_t, node);
        if (guest->line && guest->stage != CHALLENGED && (guest->seated || has_failed(root)) &&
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
    close_lobbies(root);

    if (!has_failed(root))
        fail_locally(root, write_nodes(root));
    if (has_failed(root)) {
        cc_writer_free(&root->outcome);
        if (root->refusal.next_attempt == 0)
            root->refusal.next_attempt = root->attempt + 1;
        cc_refusal_write(&root->outcome, &root->refusal);
        cc_seal(&root->outcome, CC_FRAME_REFUSAL, root->token);
    }
    /* A rank in this process may exit as soon as it hears, and take this thread with it. */
    tell_guests(root, false);
    tell_guests(root, true);
    CC_LIST_EACH (node, &root->guests)
        cc_line_close(&CC_CONTAINER(node, guest_t, node)->line);
}

/* The Unix socket's name is random, so that nobody can take it first. */
static ccomm_status_t prepare_handshakes(cc_root_t *root)
{
    cc_address_t bound = cc_address_of_socket(root->lobbies[MAIN_LOBBY].listener);
    root->challenge = (cc_challenge_t){
        .user = geteuid(), .port = cc_address_port(&bound), .has_secret = root->place.has_secret};
    ccomm_status_t status = cc_random(root->token, sizeof root->token);
    if (status != CCOMM_OK || root->place.has_secret || bound.any.sa_family == AF_UNIX)
        return status;
    status = cc_random(&root->challenge.local_seed, sizeof root->challenge.local_seed);
    if (status != CCOMM_OK)
        return status;
    cc_address_t local = cc_handshake_local_address(&root->place, &root->challenge);
    return cc_socket_listen(&local, &root->lobbies[LOCAL_LOBBY].listener);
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
    created->place = *place;
    created->logger = logger;
    created->attempt = attempt;
    created->deadline = created->refuse_at = CCOMM_NEVER;
    cc_list_init(&created->guests);
    for (int i = 0; i < LOBBY_COUNT; i++)
        cc_lobby_init(&created->lobbies[i], created->place.key, hear_hello, created);
    created->lobbies[MAIN_LOBBY].listener = listener;
    status = prepare_handshakes(created);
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
        const guest_t *guest = add_guest(root, guest_line, hello, WELCOMED);
        if (guest)
            *session = guest->session;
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
    close_lobbies(root);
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
