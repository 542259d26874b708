/* Ranks on the bootstrap alone, started and polled by the test's own thread. */
#ifndef TESTS_BOOTSTRAP_RANKS_H
#define TESTS_BOOTSTRAP_RANKS_H

#include <stdatomic.h>
#include <sys/types.h>

#include "base/clock.h"
#include "bootstrap/bootstrap.h"
#include "support/holdings.h"
#include "support/test.h"

/* For waits that must not run out, and for those that must. */
#define PATIENT (60 * CC_SECOND)
#define IMPATIENT (600 * CC_MILLISECOND)

/* Far above what anything takes on a loaded machine, and far below PATIENT. */
#define PROMPTLY (10 * CC_SECOND)

typedef struct rank {
    ccomm_comm_config_t config;
    cc_settings_t settings;
    cc_logger_t logger;
    cc_bootstrap_t *bootstrap;

    atomic_int departures; /* The next three fields describe the first departure. */
    int departed_peer;
    cc_departure_t how;
    char reason[CC_MESSAGE_BYTES];
    atomic_int notices;
    atomic_uint notice_sum; /* The sum of the notices' tags and first words. */

    pthread_t thread;
    ccomm_status_t (*body)(struct rank *rank);
    cc_failure_t outcome;
} rank_t;

typedef ccomm_status_t (*rank_body_t)(rank_t *rank);

/*
 * Ports that are bound but not listening. Dials to them are refused, no other program can get them,
 * and a root can still listen there.
 */
typedef struct ports {
    int fds[16];
    int count;
    uint16_t first;
    char address[64];
} ports_t;

/* Clears HOME, the launchers' variables and ccomm's, and keeps to loopback. A CMocka fixture. */
int reset_environment(void **state);
#define bootstrap_test(name) cmocka_unit_test_setup(name, reset_environment)

void set_number(const char *name, long value);

/* Sets variables given as "A=1 B=2". */
void set_variables(const char *assignments);

/* If `first` is 0, it takes any free ports. Returns false if the ports cannot be had. */
bool ports_reserve(ports_t *ports, const char *host, uint16_t first, int count);
void ports_release(ports_t *ports);

/* Waits for a connection, and gives its socket. */
int accept_one(int listener);

void rank_init(rank_t *rank, int number, int size);
ccomm_status_t rank_start(rank_t *rank);
ccomm_status_t rank_await(rank_t *rank);
ccomm_status_t rank_meet(rank_t *rank);
ccomm_status_t rank_take(rank_t *rank, int peer, cc_space_t space, uint32_t tag,
                         cc_writer_t *message);
void rank_await_departure(rank_t *rank, int peer, cc_departure_t how, const char *mention);
void rank_close(rank_t *rank);

/* Runs `body` in a new thread. */
void rank_spawn(rank_t *rank, rank_body_t body);
ccomm_status_t rank_join(rank_t *rank);

/* Gives initialised ranks that have not started. They meet at `address`, unless it is null. */
rank_t *ranks_create(int size, const char *address);
void ranks_meet(rank_t *ranks, int size);

/* Gives ranks that have met by an id. With `ranks_per_node` 1 they talk over TCP. */
rank_t *ranks_open(int size, int ranks_per_node, uint64_t timeout);
void ranks_run(rank_t *ranks, int size, rank_body_t body);
void ranks_close(rank_t *ranks, int size);

/* An all-gather and a barrier that check their results. */
ccomm_status_t gather_ranks(rank_t *rank);

/* The child exits with 0 if `body` succeeds. It may use no CMocka assertion. */
pid_t rank_fork(rank_t *rank, rank_body_t body);
void assert_child_succeeds(pid_t child);
void kill_child(pid_t child);

/* It waits for the count to fall, because an id's thread ends a moment after its ranks have met. */
void assert_falls_to(int (*count)(void), int baseline);

#endif
