/*
 * Users, homes and hosts for the ranks of one process. Linux keeps the user and the network
 * namespace for each thread, and a rank's threads inherit them from the thread that starts it.
 */
#ifndef TESTS_BOOTSTRAP_MACHINES_H
#define TESTS_BOOTSTRAP_MACHINES_H

#include "bootstrap/ranks.h"

enum {
    OWNER = 1234,
    STRANGER = 4321,
};

/* Skips the test unless this process may change its user. */
void require_users(void);

/* Changes the calling thread's effective user. 0 changes back. */
void become(uid_t user);

typedef struct home {
    char path[64];
    char token_file[96];
} home_t;

/* Makes an empty folder that any user can write, and points HOME at it. */
home_t home_create(void);

/* Writes the token file, with mode 600. */
void home_write(const home_t *home, const char *text);

/* Fails if the folder holds anything but the token file. */
void home_remove(const home_t *home);

/* Runs a formatted shell command, which must succeed. */
void shell(const char *format, ...) CC_PRINTF(1);

/* Gives a new network namespace with loopback up, and moves the calling thread to it. */
int host_create(void);
void host_enter(int host);

#endif
