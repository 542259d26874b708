/* Every function refuses a handle that is null, closed, foreign or of another type. */
#include "core/suites.h"
#include "core/wire.h"

#define refuses(call) check_fails(call, CCOMM_ERR_INVALID, why)

/* Closing a null pointer does nothing. */
#define refuses_to_close(close, handle) \
    ((handle) ? refuses(close(handle)) : check_ok(close(handle)))

static void try_as_context(void *handle, const char *why)
{
    ccomm_context_info_t info = CCOMM_CONTEXT_INFO_INIT;
    ccomm_comm_t *comm = NULL;
    ccomm_memory_t *memory = NULL;
    refuses(ccomm_context_info(handle, &info));
    refuses(ccomm_context_trim(handle));
    refuses(ccomm_comm_create(handle, NULL, &comm));
    refuses(ccomm_comm_start(handle, NULL, &comm));
    refuses(ccomm_memory_alloc(handle, 8, CCOMM_MEMORY_HOST, &memory));
    refuses(ccomm_memory_register(handle, &info, 8, &memory));
    refuses_to_close(ccomm_context_destroy, handle);
    check(!comm && !memory);
}

static void visit_none(void *data, const ccomm_channel_info_t *info)
{
    (void)data;
    check(!info);
}

static void try_as_parent(void *handle, const char *why)
{
    int count;
    ccomm_comm_t *child = NULL;
    refuses(ccomm_comm_split(handle, 0, 0, NULL, &child));
    refuses(ccomm_comm_split_start(handle, 0, 0, NULL, &child));
    refuses(ccomm_comm_shrink(handle, NULL, 0, NULL, &child));
    refuses(ccomm_comm_shrink_start(handle, NULL, 0, NULL, &child));
    refuses(ccomm_comm_lost_ranks(handle, CCOMM_LOST_ANY, NULL, 0, &count));
    check(!child);
}

static void try_as_comm(void *handle, const char *why)
{
    int number = 0;
    ccomm_rank_info_t info = CCOMM_RANK_INFO_INIT;
    ccomm_setup_t *setup = NULL;
    ccomm_block_barrier_t *barrier = NULL;
    ccomm_mesh_t *mesh = NULL;
    refuses(ccomm_comm_test(handle));
    refuses(ccomm_comm_rank(handle, &number));
    refuses(ccomm_comm_size(handle, &number));
    refuses(ccomm_comm_rank_info(handle, 0, &info));
    refuses(ccomm_comm_send(handle, 0, 0, &number, sizeof number));
    refuses(ccomm_comm_receive(handle, 0, 0, &number, sizeof number));
    refuses(ccomm_comm_all_gather(handle, &number, &info, sizeof number));
    refuses(ccomm_comm_barrier(handle));
    refuses(ccomm_comm_set_timeout(handle, 1));
    refuses(ccomm_comm_error(handle, NULL));
    refuses(ccomm_comm_abort(handle));
    refuses(ccomm_setup_begin(handle, 0, &setup));
    refuses(ccomm_block_barrier_create(handle, 1, &barrier));
    refuses(ccomm_comm_list_channels(handle, visit_none, NULL));
    refuses(ccomm_mesh_create(handle, NULL, NULL, &mesh));
    try_as_parent(handle, why);
    refuses_to_close(ccomm_comm_destroy, handle);
    check(!setup && !barrier && !mesh);
}

static void try_as_memory(void *handle, const char *why)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    ccomm_ref_t ref;
    refuses(ccomm_memory_info(handle, &info));
    refuses(ccomm_memory_ref(handle, &ref));
    refuses(ccomm_memory_write(handle, 0, &info, 1));
    refuses(ccomm_memory_read(handle, 0, &info, 1));
    refuses_to_close(ccomm_memory_close, handle);
}

static void try_as_setup(void *handle, const char *why)
{
    ccomm_memory_t *memory;
    ccomm_channel_set_t *set;
    ccomm_packet_buffer_t *buffer;
    ccomm_pipe_set_t *pipe;
    ccomm_mesh_t *mesh;
    refuses(ccomm_setup_share(handle, 0, NULL));
    refuses(ccomm_setup_import(handle, 0, &memory));
    refuses(ccomm_setup_channels(handle, 0, NULL, &set));
    refuses(ccomm_setup_memory_channels(handle, 0, 1, &set));
    refuses(ccomm_setup_port_channels(handle, 0, 1, &set));
    refuses(ccomm_setup_packet_buffer(handle, 0, 8, NULL, &buffer));
    refuses(ccomm_setup_pipe(handle, 0, 8, NULL, &pipe));
    refuses(ccomm_setup_mesh(handle, NULL, NULL, &mesh));
    refuses(ccomm_setup_mesh_share(handle, NULL, NULL, &mesh));
    refuses(ccomm_setup_start(handle));
    refuses(ccomm_setup_test(handle));
    refuses(ccomm_setup_finish(handle));
    refuses_to_close(ccomm_setup_cancel, handle);
}

static void try_to_issue_on(void *handle, const char *why)
{
    ccomm_ticket_t ticket = {handle, 1, 0, 0};
    refuses(ccomm_ticket_test(ticket));
    refuses(ccomm_ticket_wait(ticket));
    refuses(ccomm_host_put(handle, 0, NULL, NULL, NULL, 0, NULL));
    refuses(ccomm_host_get(handle, 0, NULL, NULL, NULL, 0, NULL));
    refuses(ccomm_host_put_value(handle, 0, NULL, 0, 0, NULL));
    refuses(ccomm_host_signal(handle, 0, NULL));
    refuses(ccomm_host_wait(handle, 0, NULL));
    refuses(ccomm_host_flush(handle, 0, NULL));
    refuses(ccomm_stream_put(handle, 0, NULL, NULL, NULL, 0, NULL));
    refuses(ccomm_stream_get(handle, 0, NULL, NULL, NULL, 0, NULL));
    refuses(ccomm_stream_put_value(handle, 0, NULL, 0, 0, NULL));
    refuses(ccomm_stream_signal(handle, 0, NULL));
    refuses(ccomm_stream_wait(handle, 0, NULL));
    refuses(ccomm_stream_flush(handle, 0, NULL));
}

static void try_as_set(void *handle, const char *why)
{
    ccomm_channel_t channel;
    ccomm_channel_info_t info = CCOMM_CHANNEL_INFO_INIT;
    refuses(ccomm_channel_set_handle(handle, 0, &channel));
    refuses(ccomm_channel_set_info(handle, 0, &info));
    try_to_issue_on(handle, why);
    refuses_to_close(ccomm_channel_set_close, handle);
}

static void try_as_packets(void *handle, const char *why)
{
    ccomm_packets_t packets;
    refuses(ccomm_packet_buffer_handle(handle, &packets));
    refuses_to_close(ccomm_packet_buffer_close, handle);
}

static void try_as_pipe(void *handle, const char *why)
{
    ccomm_pipe_t pipe;
    refuses(ccomm_pipe_set_handle(handle, &pipe));
    refuses_to_close(ccomm_pipe_set_close, handle);
}

static void try_as_mesh(void *handle, const char *why)
{
    ccomm_peers_t peers;
    ccomm_peer_info_t info = CCOMM_PEER_INFO_INIT;
    ccomm_mesh_t *shared;
    refuses(ccomm_mesh_handle(handle, &peers));
    refuses(ccomm_mesh_peer_info(handle, 0, &info));
    refuses(ccomm_mesh_share(handle, NULL, &shared));
    refuses_to_close(ccomm_mesh_close, handle);
}

static void try_as_barrier(void *handle, const char *why)
{
    ccomm_blocks_t blocks;
    refuses(ccomm_block_barrier_handle(handle, &blocks));
    refuses_to_close(ccomm_block_barrier_close, handle);
}

/* A context owns all that follow it, and a communicator likewise. */
enum {
    CONTEXT,
    MEMORY,
    COMM,
    IMPORT,
    SETUP,
    SET,
    PACKETS,
    PIPE,
    MESH,
    BARRIER,
    OBJECTS
};

static void (*const try_as[OBJECTS])(void *handle, const char *why) = {
    try_as_context, try_as_memory,  try_as_comm, try_as_memory, try_as_setup,
    try_as_set,     try_as_packets, try_as_pipe, try_as_mesh,   try_as_barrier,
};

typedef struct objects {
    void *handles[OBJECTS];
} objects_t;

static objects_t open_objects(rank_t *rank)
{
    wire_t wire = wire_open(rank, 0);
    ccomm_packet_buffer_t *packets;
    ccomm_pipe_set_t *pipe;
    ccomm_mesh_t *mesh;
    ccomm_block_barrier_t *barrier;
    ccomm_setup_t *setup = begin_batch(rank, 0);
    check_ok(ccomm_setup_packet_buffer(setup, 0, 8, NULL, &packets));
    check_ok(ccomm_setup_pipe(setup, 0, 8, NULL, &pipe));
    check_ok(ccomm_setup_mesh(setup, wire.mine, NULL, &mesh));
    check_ok(ccomm_setup_finish(setup));
    check_ok(ccomm_block_barrier_create(rank->comm, 1, &barrier));
    return (objects_t){{rank->context, wire.mine, rank->comm, wire.theirs, begin_batch(rank, 1),
                        wire.set, packets, pipe, mesh, barrier}};
}

static void check_closed_from(const objects_t *objects, int first)
{
    for (int i = first; i < OBJECTS; i++)
        try_as[i](objects->handles[i], "is closed");
}

static void null_and_foreign_handles_are_refused(rank_t *rank)
{
    for (int i = 0; i < OBJECTS; i++) {
        try_as[i](NULL, "is null");
        try_as[i](rank, "is not a * that this library created");
        try_as[i]((void *)UINTPTR_MAX, "is not a * that this library created");
    }
}

static void handle_of_another_type_is_refused(rank_t *rank)
{
    objects_t objects = open_objects(rank);
    for (int wanted = 0; wanted < OBJECTS; wanted++)
        for (int given = 0; given < OBJECTS; given++)
            if (try_as[given] != try_as[wanted])
                try_as[wanted](objects.handles[given], "was given a * in place of a");
}

static void closed_handle_is_refused_even_once_its_place_is_reused(rank_t *rank)
{
    objects_t objects = open_objects(rank);
    check_ok(ccomm_memory_close(objects.handles[IMPORT]));
    check_ok(ccomm_setup_cancel(objects.handles[SETUP]));
    check_ok(ccomm_channel_set_close(objects.handles[SET]));
    check_ok(ccomm_packet_buffer_close(objects.handles[PACKETS]));
    check_ok(ccomm_pipe_set_close(objects.handles[PIPE]));
    check_ok(ccomm_mesh_close(objects.handles[MESH]));
    check_ok(ccomm_block_barrier_close(objects.handles[BARRIER]));
    check_closed_from(&objects, IMPORT);
    open_objects(rank);
    check_closed_from(&objects, IMPORT);
}

static void destroying_a_communicator_closes_what_it_owns_and_no_more(rank_t *rank)
{
    objects_t objects = open_objects(rank);
    ranks_connect(rank);
    check_closed_from(&objects, COMM);
    check_equal(region_info(objects.handles[MEMORY]).bytes, 2 * WIRE_BYTES);
}

static void destroying_a_context_closes_everything(rank_t *rank)
{
    objects_t objects = open_objects(rank);
    check_ok(ccomm_context_destroy(rank->context));
    rank->context = NULL;
    rank->comm = NULL;
    check_closed_from(&objects, CONTEXT);
}

static void getters_refuse_a_null_output_and_another_layout(rank_t *rank)
{
    objects_t objects = open_objects(rank);
    const char *why = "is null";
    refuses(ccomm_context_info(rank->context, NULL));
    refuses(ccomm_memory_info(objects.handles[MEMORY], NULL));
    refuses(ccomm_memory_ref(objects.handles[MEMORY], NULL));
    refuses(ccomm_channel_set_info(objects.handles[SET], 0, NULL));
    refuses(ccomm_channel_set_handle(objects.handles[SET], 0, NULL));
    refuses(ccomm_packet_buffer_handle(objects.handles[PACKETS], NULL));
    refuses(ccomm_pipe_set_handle(objects.handles[PIPE], NULL));
    refuses(ccomm_mesh_handle(objects.handles[MESH], NULL));
    refuses(ccomm_mesh_peer_info(objects.handles[MESH], 0, NULL));
    refuses(ccomm_block_barrier_handle(objects.handles[BARRIER], NULL));

    ccomm_ref_t ref;
    ccomm_channel_t channel;
    ccomm_packets_t packets;
    ccomm_pipe_t pipe;
    ccomm_peers_t peers;
    ccomm_blocks_t blocks;
    int other = CCOMM_LAYOUT_VERSION + 1;
    why = "layout version*rebuild";
    check_fails(ccomm_memory_ref_versioned(objects.handles[MEMORY], other, &ref),
                CCOMM_ERR_MISMATCH, why);
    check_fails(ccomm_channel_set_handle_versioned(objects.handles[SET], 0, other, &channel),
                CCOMM_ERR_MISMATCH, why);
    check_fails(ccomm_packet_buffer_handle_versioned(objects.handles[PACKETS], other, &packets),
                CCOMM_ERR_MISMATCH, why);
    check_fails(ccomm_pipe_set_handle_versioned(objects.handles[PIPE], other, &pipe),
                CCOMM_ERR_MISMATCH, why);
    check_fails(ccomm_mesh_handle_versioned(objects.handles[MESH], other, &peers),
                CCOMM_ERR_MISMATCH, why);
    check_fails(ccomm_block_barrier_handle_versioned(objects.handles[BARRIER], other, &blocks),
                CCOMM_ERR_MISMATCH, why);
}

const rank_test_t handle_tests[] = {
    {RANK_TEST(null_and_foreign_handles_are_refused), .ranks = 1, .flags = RANKS_NO_CONTEXT},
    {RANK_TEST(handle_of_another_type_is_refused), .ranks = 1},
    {RANK_TEST(closed_handle_is_refused_even_once_its_place_is_reused), .ranks = 1},
    {RANK_TEST(destroying_a_communicator_closes_what_it_owns_and_no_more), .ranks = 1,
     .kinds = BOTH_KINDS},
    {RANK_TEST(destroying_a_context_closes_everything), .ranks = 1, .kinds = BOTH_KINDS},
    {RANK_TEST(getters_refuse_a_null_output_and_another_layout), .ranks = 1},
    {0},
};
