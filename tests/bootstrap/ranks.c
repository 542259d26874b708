#include "bootstrap/ranks.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/socket.h"

static bool steers_the_bootstrap(const char *entry)
{
    static const char *const prefixes[] = {
        "CCOMM_",        "RANK=", "WORLD_SIZE=", "LOCAL_RANK=", "MASTER_",
        "TORCHELASTIC_", "OMPI_", "PMIX_",       "SLURM_",      "HOME="};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(entry, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

int reset_environment(void **state)
{
    (void)state;
    for (size_t i = 0; environ[i];) {
        char *name =
            steers_the_bootstrap(environ[i]) ? strndup(environ[i], strcspn(environ[i], "=")) : NULL;
        if (name)
            unsetenv(name);
        else
            i++;
        free(name);
    }
    return setenv("CCOMM_SOCKET_INTERFACE", "lo", 1);
}

void set_number(const char *name, long value)
{
    char text[24];
    snprintf(text, sizeof text, "%ld", value);
    setenv(name, text, 1);
}

void set_variables(const char *assignments)
{
    char copy[256];
    char *rest = copy;
    snprintf(copy, sizeof copy, "%s", assignments);
    for (char *value; (value = strsep(&rest, " "));) {
        const char *name = strsep(&value, "=");
        if (value)
            setenv(name, value, 1);
    }
}

static bool reserve_next(ports_t *ports, const cc_address_t *host)
{
    int on = 1;
    cc_address_t address = cc_address_with_port(host, (uint16_t)(ports->first + ports->count));
    socklen_t length = cc_address_length(&address);
    int fd = socket(host->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    ports->fds[ports->count++] = fd;
    /* Reuse is allowed only after the bind, which therefore fails if anyone else has the port. */
    if (bind(fd, &address.any, length) != 0 || getsockname(fd, &address.any, &length) != 0 ||
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0)
        return false;
    if (ports->count == 1) {
        ports->first = cc_address_port(&address);
        snprintf(ports->address, sizeof ports->address, "%s", cc_address_text(&address).text);
    }
    return true;
}

bool ports_reserve(ports_t *ports, const char *host, uint16_t first, int count)
{
    cc_address_t address;
    assert_true(cc_address_from_numbers(host, &address));
    for (int tries = first ? 1 : 100; tries > 0; tries--) {
        *ports = (ports_t){.first = first};
        /* Among the ports that the kernel hands out, a busy machine has no free run. */
        if (first == 0 && count > 1)
            ports->first = (uint16_t)(10000 + cc_now() % 9973);
        bool reserved = true;
        while (reserved && ports->count < count)
            reserved = reserve_next(ports, &address);
        if (reserved)
            return true;
        ports_release(ports);
    }
    return false;
}

void ports_release(ports_t *ports)
{
    while (ports->count > 0)
        close(ports->fds[--ports->count]);
}

int accept_one(int listener)
{
    struct pollfd waiting = {listener, POLLIN, 0};
    assert_int_equal(poll(&waiting, 1, PROMPTLY / CC_MILLISECOND), 1);
    int fd = -1;
    assert_ok(cc_socket_accept(listener, &fd));
    return fd;
}

static void on_departure(void *data, int peer, cc_departure_t how, const char *reason)
{
    rank_t *rank = data;
    if (atomic_load(&rank->departures) == 0) {
        rank->departed_peer = peer;
        rank->how = how;
        snprintf(rank->reason, sizeof rank->reason, "%s", reason);
    }
    atomic_fetch_add(&rank->departures, 1);
}

static void on_notice(void *data, int peer, uint32_t tag, cc_writer_t *body)
{
    rank_t *rank = data;
    cc_reader_t reader = cc_reader_of(body);
    (void)peer;
    atomic_fetch_add(&rank->notice_sum, tag + cc_read_u32(&reader));
    atomic_fetch_add(&rank->notices, 1);
}

void rank_init(rank_t *rank, int number, int size)
{
    *rank = (rank_t){.config = CCOMM_COMM_CONFIG_INIT};
    rank->config.rank = number;
    rank->config.size = size;
    rank->config.setup_timeout_ns = PATIENT;
    assert_ok(cc_settings_read(&rank->settings));
}

ccomm_status_t rank_start(rank_t *rank)
{
    cc_bootstrap_params_t params = {
        .config = &rank->config,
        .settings = &rank->settings,
        .logger = &rank->logger,
        .callbacks = {rank, on_departure, on_notice, NULL},
    };
    memset(params.peer_info, rank->config.rank + 1, sizeof params.peer_info);
    return cc_bootstrap_start(&params, &rank->bootstrap);
}

ccomm_status_t rank_await(rank_t *rank)
{
    for (;;) {
        uint64_t events = cc_bootstrap_events(rank->bootstrap);
        ccomm_status_t status = cc_bootstrap_test(rank->bootstrap);
        if (status != CCOMM_PENDING)
            return status;
        cc_bootstrap_wait(rank->bootstrap, events, CCOMM_NEVER);
    }
}

ccomm_status_t rank_meet(rank_t *rank)
{
    ccomm_status_t status = rank_start(rank);
    return status == CCOMM_OK ? rank_await(rank) : status;
}

ccomm_status_t rank_take(rank_t *rank, int peer, cc_space_t space, uint32_t tag,
                         cc_writer_t *message)
{
    uint64_t deadline = cc_deadline_after(PROMPTLY);
    for (;;) {
        uint64_t events = cc_bootstrap_events(rank->bootstrap);
        ccomm_status_t status = cc_bootstrap_poll(rank->bootstrap, peer, space, tag, message);
        if (status != CCOMM_PENDING || cc_now() > deadline)
            return status;
        cc_bootstrap_wait(rank->bootstrap, events, deadline);
    }
}

void rank_await_departure(rank_t *rank, int peer, cc_departure_t how, const char *mention)
{
    uint64_t deadline = cc_deadline_after(PROMPTLY);
    while (atomic_load(&rank->departures) == 0 && cc_now() < deadline)
        cc_sleep(100 * CC_MICROSECOND);
    assert_int_equal(atomic_load(&rank->departures), 1);
    assert_int_equal(rank->departed_peer, peer);
    assert_int_equal(rank->how, how);
    assert_fails(cc_fail(CCOMM_ERR_PEER_LOST, "%s", rank->reason), CCOMM_ERR_PEER_LOST, mention);
}

void rank_close(rank_t *rank)
{
    if (rank->bootstrap)
        cc_bootstrap_close(rank->bootstrap);
    rank->bootstrap = NULL;
}

static void *run_body(void *argument)
{
    rank_t *rank = argument;
    cc_failure_keep(&rank->outcome, rank->body(rank));
    return NULL;
}

void rank_spawn(rank_t *rank, rank_body_t body)
{
    rank->body = body;
    rank->outcome.status = CCOMM_OK;
    assert_int_equal(pthread_create(&rank->thread, NULL, run_body, rank), 0);
}

ccomm_status_t rank_join(rank_t *rank)
{
    pthread_join(rank->thread, NULL);
    return cc_failure_raise(&rank->outcome);
}

rank_t *ranks_create(int size, const char *address)
{
    rank_t *ranks = calloc((size_t)size, sizeof *ranks);
    if (!ranks)
        abort();
    for (int i = 0; i < size; i++) {
        rank_init(&ranks[i], i, size);
        ranks[i].config.address = address;
    }
    return ranks;
}

void ranks_meet(rank_t *ranks, int size)
{
    /* Rank 0 comes last, so that the others must dial again. */
    for (int i = size - 1; i >= 0; i--)
        assert_ok(rank_start(&ranks[i]));
    for (int i = 0; i < size; i++)
        assert_ok(rank_await(&ranks[i]));
}

rank_t *ranks_open(int size, int ranks_per_node, uint64_t timeout)
{
    static ccomm_id_t id;
    assert_ok(ccomm_id_create(&id));
    rank_t *ranks = ranks_create(size, NULL);
    for (int i = 0; i < size; i++) {
        ranks[i].config.id = &id;
        ranks[i].config.ranks_per_node = ranks_per_node;
        ranks[i].config.setup_timeout_ns = timeout;
    }
    ranks_meet(ranks, size);
    return ranks;
}

void ranks_run(rank_t *ranks, int size, rank_body_t body)
{
    cc_failure_t failure = {0};
    for (int i = 0; i < size; i++)
        rank_spawn(&ranks[i], body);
    for (int i = 0; i < size; i++)
        cc_failure_keep(&failure, rank_join(&ranks[i]));
    assert_ok(cc_failure_raise(&failure));
}

void ranks_close(rank_t *ranks, int size)
{
    for (int i = 0; i < size; i++)
        rank_close(&ranks[i]);
    free(ranks);
}

ccomm_status_t gather_ranks(rank_t *rank)
{
    int size = cc_bootstrap_size(rank->bootstrap);
    int mine = 7 * cc_bootstrap_rank(rank->bootstrap) + 1;
    int *all = calloc((size_t)size, sizeof *all);
    if (!all)
        return cc_fail_no_memory("the test");
    ccomm_status_t status = cc_bootstrap_all_gather(rank->bootstrap, &mine, all, sizeof mine);
    for (int i = 0; i < size && status == CCOMM_OK; i++)
        if (all[i] != 7 * i + 1)
            status = cc_fail(CCOMM_ERR_RANGE, "gathered %d from rank %d", all[i], i);
    free(all);
    return status == CCOMM_OK ? cc_bootstrap_barrier(rank->bootstrap) : status;
}

pid_t rank_fork(rank_t *rank, rank_body_t body)
{
    fflush(NULL);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child > 0)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    ccomm_status_t status = body(rank);
    if (status != CCOMM_OK)
        fprintf(stderr, "rank %d: %s\n", rank->config.rank, ccomm_last_error());
    _exit(status != CCOMM_OK);
}

void assert_child_succeeds(pid_t child)
{
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

void kill_child(pid_t child)
{
    assert_int_equal(kill(child, SIGKILL), 0);
    assert_int_equal(waitpid(child, NULL, 0), child);
}

void assert_falls_to(int (*count)(void), int baseline)
{
    uint64_t deadline = cc_deadline_after(PROMPTLY);
    while (count() > baseline && cc_now() < deadline)
        cc_sleep(CC_MILLISECOND);
    assert_in_range(count(), 0, baseline);
}
