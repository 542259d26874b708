/* Who may join a job on one host, and who may act as its root. */
#include <poll.h>
#include <unistd.h>

#include "base/socket.h"
#include "bootstrap/machines.h"
#include "bootstrap/rendezvous_address.h"
#include "bootstrap/state.h"

typedef enum way {
    CONFIG_ADDRESS,
    ADDRESS_SETTING,
    OPEN_MPI,
    TORCHRUN, /* From here on, ranks meet in a range of ports. */
    SLURM,
    WAY_COUNT,
} way_t;

/* A job of two ranks. */
typedef struct job {
    way_t way;
    ports_t ports;
} job_t;

static job_t job_create(way_t way)
{
    job_t job = {.way = way};
    reset_environment(NULL);
    if (way == OPEN_MPI) {
        set_variables("OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2");
        set_number("PMIX_NAMESPACE", (long)cc_now());
    } else if (way == TORCHRUN) {
        assert_true(ports_reserve(&job.ports, "127.0.0.1", 0, CC_PORT_RANGE));
        set_variables("WORLD_SIZE=2 MASTER_ADDR=127.0.0.1");
        set_number("MASTER_PORT", job.ports.first - 1);
    } else if (way == SLURM) {
        cc_rendezvous_address_t root_address;
        set_variables("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.1");
        do {
            set_number("SLURM_JOB_ID", (long)(cc_now() % 1000003));
            assert_ok(cc_launcher_find_root(&root_address));
        } while (!ports_reserve(&job.ports, "127.0.0.1", root_address.first_port,
                                root_address.port_count));
    } else {
        assert_true(ports_reserve(&job.ports, "127.0.0.1", 0, 1));
        if (way == ADDRESS_SETTING)
            setenv("CCOMM_ADDRESS", job.ports.address, 1);
    }
    return job;
}

static void prepare(const job_t *job, rank_t *rank, int number)
{
    static const char *const variables[WAY_COUNT] = {
        [OPEN_MPI] = "OMPI_COMM_WORLD_RANK", [TORCHRUN] = "RANK", [SLURM] = "SLURM_PROCID"};
    rank_init(rank, number, variables[job->way] ? 0 : 2);
    if (variables[job->way])
        set_number(variables[job->way], number);
    if (job->way == CONFIG_ADDRESS)
        rank->config.address = job->ports.address;
}

/*
 * In a range of ports, a refused rank goes on dialling. It needs a size of its own, or the true
 * rank of the same number in this process would wait for its turn.
 */
static void set_size(way_t way, int size)
{
    if (way >= TORCHRUN)
        set_number(way == TORCHRUN ? "WORLD_SIZE" : "SLURM_STEP_NUM_TASKS", size);
}

static void start_as(uid_t user, rank_t *rank)
{
    become(user);
    ccomm_status_t status = rank_start(rank);
    become(0);
    assert_ok(status);
}

static void join_as(uid_t user, const job_t *job, rank_t *rank, int number)
{
    prepare(job, rank, number);
    start_as(user, rank);
}

static void finish(rank_t *ranks)
{
    assert_ok(rank_await(&ranks[0]));
    assert_ok(rank_await(&ranks[1]));
    ranks_run(ranks, 2, gather_ranks);
    ranks_close(ranks, 2);
}

static atomic_int warnings;

static void count_warning(void *data, ccomm_log_level_t level, const char *message)
{
    (void)data, (void)level;
    if (strstr(message, "different users") && strstr(message, "CCOMM_TOKEN"))
        atomic_fetch_add(&warnings, 1);
}

/* Returns when a root has refused the rank, or the rank's rendezvous has ended. */
static void await_warning(const rank_t *rank)
{
    while (atomic_load(&warnings) == 0 && cc_bootstrap_test(rank->bootstrap) == CCOMM_PENDING)
        cc_sleep(CC_MILLISECOND);
}

static void another_user_cannot_join_and_does_not_disturb_the_job(void **state)
{
    (void)state;
    require_users();
    for (way_t way = 0; way < WAY_COUNT; way++) {
        job_t job = job_create(way);
        rank_t *ranks = ranks_create(2, NULL);
        atomic_store(&warnings, 0);
        prepare(&job, &ranks[0], 0);
        ranks[0].logger = (cc_logger_t){.level = CCOMM_LOG_WARN, .write = count_warning};
        start_as(OWNER, &ranks[0]);

        rank_t stranger;
        set_size(way, 3);
        join_as(STRANGER, &job, &stranger, 1);
        set_size(way, 2);
        await_warning(&stranger);
        if (way < TORCHRUN)
            assert_fails(rank_await(&stranger), CCOMM_ERR_MISMATCH, "same CCOMM_TOKEN");
        join_as(OWNER, &job, &ranks[1], 1);
        finish(ranks);
        assert_int_equal(atomic_load(&warnings), 1);
        assert_int_not_equal(cc_bootstrap_test(stranger.bootstrap), CCOMM_OK);
        rank_close(&stranger);
        ports_release(&job.ports);
    }
}

static void ranks_pass_over_another_users_root_with_the_same_variables(void **state)
{
    (void)state;
    require_users();
    for (way_t way = TORCHRUN; way < WAY_COUNT; way++) {
        job_t job = job_create(way);
        rank_t *ranks = ranks_create(2, NULL);
        rank_t stranger;
        atomic_store(&warnings, 0);
        set_size(way, 3);
        prepare(&job, &stranger, 0);
        stranger.logger = (cc_logger_t){.level = CCOMM_LOG_WARN, .write = count_warning};
        start_as(STRANGER, &stranger);
        set_size(way, 2);
        join_as(OWNER, &job, &ranks[1], 1);
        await_warning(&ranks[1]);
        join_as(OWNER, &job, &ranks[0], 0);
        finish(ranks);
        assert_int_equal(cc_bootstrap_test(stranger.bootstrap), CCOMM_PENDING);
        rank_close(&stranger);
        ports_release(&job.ports);
    }
}

static void one_user_needs_no_home(void **state)
{
    (void)state;
    for (way_t way = 0; way < WAY_COUNT; way++) {
        job_t job = job_create(way);
        rank_t *ranks = ranks_create(2, NULL);
        prepare(&job, &ranks[1], 1);
        assert_ok(rank_start(&ranks[1]));
        home_t home = home_create();
        prepare(&job, &ranks[0], 0);
        assert_ok(rank_start(&ranks[0]));
        finish(ranks);
        assert_int_not_equal(access(home.token_file, F_OK), 0);
        home_remove(&home);
        ports_release(&job.ports);
    }
}

static void a_token_admits_any_user_who_has_it(void **state)
{
    (void)state;
    require_users();
    for (way_t way = 0; way < WAY_COUNT; way++) {
        job_t job = job_create(way);
        rank_t *ranks = ranks_create(2, NULL);
        setenv("CCOMM_TOKEN", "none", 1);
        join_as(OWNER, &job, &ranks[0], 0);
        join_as(STRANGER, &job, &ranks[1], 1);
        finish(ranks);
        ports_release(&job.ports);
    }
}

static int dial(const cc_address_t *address)
{
    uint64_t deadline = cc_deadline_after(PROMPTLY);
    for (; cc_now() < deadline; cc_sleep(CC_MILLISECOND)) {
        int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (fd >= 0 && connect(fd, &address->any, cc_address_length(address)) == 0)
            return fd;
        cc_socket_close(&fd);
    }
    fail_msg("nothing listens at %s", cc_address_text(address).text);
    return -1;
}

static cc_address_t first_port(const job_t *job)
{
    cc_address_t loopback = cc_address_loopback();
    return cc_address_with_port(&loopback, job->ports.first);
}

/* What passed a relay: from the rank, and from the root. */
typedef struct recording {
    cc_writer_t from[2];
} recording_t;

/*
 * Takes rank 1's connection before rank 0 listens, and then forwards it until either end closes.
 * It changes the root's byte number `altered`, if there are so many.
 */
static recording_t relay(const job_t *job, rank_t *ranks, size_t altered)
{
    cc_address_t address = first_port(job);
    int listener = -1;
    assert_ok(cc_socket_listen(&address, &listener));
    prepare(job, &ranks[1], 1);
    assert_ok(rank_start(&ranks[1]));
    struct pollfd ends[2] = {{accept_one(listener), POLLIN, 0}, {-1, POLLIN, 0}};
    cc_socket_close(&listener);
    prepare(job, &ranks[0], 0);
    assert_ok(rank_start(&ranks[0]));
    ends[1].fd = dial(&address);

    recording_t recording = {0};
    for (bool open = true; open;) {
        assert_true(poll(ends, 2, PROMPTLY / CC_MILLISECOND) > 0);
        int from = ends[1].revents != 0;
        unsigned char bytes[1024];
        ssize_t count = cc_socket_receive(ends[from].fd, bytes, sizeof bytes);
        open = count > 0;
        size_t length = open ? (size_t)count : 0;
        size_t before = recording.from[from].bytes;
        if (from == 1 && altered >= before && altered - before < length)
            bytes[altered - before] ^= 1;
        cc_write_bytes(&recording.from[from], bytes, length);
        cc_socket_send(ends[!from].fd, &(struct iovec){bytes, length}, 1, NULL, 0);
    }
    close(ends[0].fd);
    close(ends[1].fd);
    return recording;
}

static void recording_free(recording_t *recording)
{
    cc_writer_free(&recording->from[0]);
    cc_writer_free(&recording->from[1]);
}

/* Sends a recording, and waits until the other end hangs up. */
static void replay(int fd, const cc_writer_t *recorded)
{
    unsigned char bytes[1024];
    struct pollfd end = {fd, POLLIN, 0};
    cc_socket_send(fd, &(struct iovec){recorded->data, recorded->bytes}, 1, NULL, 0);
    do
        assert_int_equal(poll(&end, 1, PROMPTLY / CC_MILLISECOND), 1);
    while (cc_socket_receive(fd, bytes, sizeof bytes) > 0);
    close(fd);
}

static void a_relay_learns_nothing_that_lets_it_in(void **state)
{
    (void)state;
    const char *const tokens[] = {"a long random text", ""};
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        job_t job = job_create(CONFIG_ADDRESS);
        setenv("CCOMM_TOKEN", tokens[i], 1);
        rank_t *ranks = ranks_create(2, NULL);
        recording_t recording = relay(&job, ranks, SIZE_MAX);
        assert_ok(rank_await(&ranks[0]));
        assert_null(memmem(recording.from[1].data, recording.from[1].bytes,
                           ranks[0].bootstrap->group.token, CC_TOKEN_BYTES));
        finish(ranks);
        recording_free(&recording);
        ports_release(&job.ports);
    }
}

static void a_recording_passes_neither_for_a_rank_nor_for_the_root(void **state)
{
    (void)state;
    job_t job = job_create(CONFIG_ADDRESS);
    setenv("CCOMM_TOKEN", "a long random text", 1);
    rank_t *ranks = ranks_create(2, NULL);
    recording_t recording = relay(&job, ranks, SIZE_MAX);
    finish(ranks);

    cc_address_t address = first_port(&job);
    int listener = -1;
    assert_ok(cc_socket_listen(&address, &listener));
    ranks = ranks_create(2, job.ports.address);
    assert_ok(rank_start(&ranks[1]));
    replay(accept_one(listener), &recording.from[1]);
    cc_socket_close(&listener);
    assert_int_equal(cc_bootstrap_test(ranks[1].bootstrap), CCOMM_PENDING);
    assert_ok(rank_start(&ranks[0]));
    finish(ranks);

    ranks = ranks_create(2, job.ports.address);
    assert_ok(rank_start(&ranks[0]));
    replay(dial(&address), &recording.from[0]);
    assert_ok(rank_start(&ranks[1]));
    finish(ranks);
    recording_free(&recording);
    ports_release(&job.ports);
}

static void a_relay_cannot_alter_the_rank_table(void **state)
{
    (void)state;
    job_t job = job_create(CONFIG_ADDRESS);
    setenv("CCOMM_TOKEN", "a long random text", 1);
    rank_t *ranks = ranks_create(2, NULL);
    recording_t recording = relay(&job, ranks, SIZE_MAX);
    assert_ok(rank_await(&ranks[0]));
    const unsigned char *peer_info =
        memmem(recording.from[1].data, recording.from[1].bytes,
               cc_bootstrap_peer_info(ranks[0].bootstrap, 0), CC_PEER_INFO_BYTES);
    assert_non_null(peer_info);
    size_t offset = (size_t)(peer_info - recording.from[1].data) + CC_PEER_INFO_BYTES / 2;
    finish(ranks);
    recording_free(&recording);

    ranks = ranks_create(2, NULL);
    recording = relay(&job, ranks, offset);
    assert_fails(rank_await(&ranks[1]), CCOMM_ERR_MISMATCH, "altered");
    ranks_close(ranks, 2);
    recording_free(&recording);
    ports_release(&job.ports);
}

/* Anybody can write these HELLOs, since the key of a fixed address is not secret. */
static void hellos_of_other_attempts_and_versions_do_not_end_a_rendezvous(void **state)
{
    (void)state;
    job_t job = job_create(CONFIG_ADDRESS);
    rank_t *ranks = ranks_create(2, job.ports.address);
    assert_ok(rank_start(&ranks[0]));
    cc_address_t address = first_port(&job);
    const cc_hello_t hellos[] = {{CC_PROTOCOL_VERSION, 1, 2, 7, 1, 0},
                                 {CC_PROTOCOL_VERSION + 1, 1, 2, 0, 1, 0}};
    cc_framed_socket_t *socks[COUNT_OF(hellos)];
    for (size_t i = 0; i < COUNT_OF(hellos); i++) {
        cc_writer_t body = {0};
        cc_hello_write(&body, ranks[0].bootstrap->rendezvous.root_address.key, &hellos[i]);
        assert_ok(cc_framed_socket_create(dial(&address), &socks[i]));
        assert_ok(cc_framed_socket_queue(socks[i], CC_FRAME_HELLO, &body));
        cc_framed_socket_flush(socks[i]);
        cc_frame_t *answer;
        assert_ok(cc_framed_socket_receive(socks[i], &answer));
        assert_int_equal(answer->header.type == CC_FRAME_REFUSAL, i == 1);
        cc_frame_free(answer);
    }
    assert_ok(rank_start(&ranks[1]));
    finish(ranks);
    for (size_t i = 0; i < COUNT_OF(hellos); i++)
        cc_framed_socket_close(&socks[i]);
    ports_release(&job.ports);
}

static void a_user_who_takes_a_departed_ranks_socket_is_sent_nothing(void **state)
{
    (void)state;
    require_users();
    rank_t *ranks = ranks_open(2, 0, PATIENT);
    cc_address_t address = cc_address_local(ranks[0].bootstrap->group.members[0].local_name);
    rank_close(&ranks[0]);
    int listener = -1;
    become(STRANGER);
    ccomm_status_t status = cc_socket_listen(&address, &listener);
    become(0);
    assert_ok(status);

    char byte = 0;
    assert_fails(cc_bootstrap_send(ranks[1].bootstrap, 0, 0, "x", 1), CCOMM_ERR_PEER_LOST,
                 "another user");
    struct pollfd taken = {accept_one(listener), POLLIN, 0};
    assert_int_equal(poll(&taken, 1, PROMPTLY / CC_MILLISECOND), 1);
    assert_true(cc_socket_receive(taken.fd, &byte, 1) <= 0);
    cc_socket_close(&taken.fd);
    cc_socket_close(&listener);
    ranks_close(ranks, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        bootstrap_test(another_user_cannot_join_and_does_not_disturb_the_job),
        bootstrap_test(ranks_pass_over_another_users_root_with_the_same_variables),
        bootstrap_test(one_user_needs_no_home),
        bootstrap_test(a_token_admits_any_user_who_has_it),
        bootstrap_test(a_relay_learns_nothing_that_lets_it_in),
        bootstrap_test(a_recording_passes_neither_for_a_rank_nor_for_the_root),
        bootstrap_test(a_relay_cannot_alter_the_rank_table),
        bootstrap_test(hellos_of_other_attempts_and_versions_do_not_end_a_rendezvous),
        bootstrap_test(a_user_who_takes_a_departed_ranks_socket_is_sent_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
