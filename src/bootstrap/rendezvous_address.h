/*
 * The secret by which one user's ranks recognise each other across hosts, unless CCOMM_TOKEN or an
 * id gives one. It lies in the user's home folder, which the hosts of a cluster usually share, as
 * one line: "ccomm-token", the format's version, and 32 hexadecimal digits.
 */
/* Where a group meets, and what its ranks share beforehand. */
/* What torchrun, Open MPI and Slurm say in the environment. */
#ifndef CC_BOOTSTRAP_RENDEZVOUS_ADDRESS_H
#define CC_BOOTSTRAP_RENDEZVOUS_ADDRESS_H

#include <ccomm/comm.h>

#include "base/address.h"
#include "base/random.h"

#define CC_TOKEN_FILE_NAME ".ccomm-token"

typedef struct cc_token_file {
    char path[512]; /* Empty if HOME is of no use. */
    bool loaded;
    unsigned char secret[CC_KEY_BYTES];
} cc_token_file_t;

/* Reads HOME, and touches no file. It is separate so that no thread of ours calls getenv(). */
void cc_token_file_locate(cc_token_file_t *file);

/*
 * Reads the secret, unless that has been done. It makes the file if there is none, and any number
 * of processes may do so at once. After CCOMM_ERR_SYSTEM, errno is that of the call that failed.
 */
ccomm_status_t cc_token_file_load(cc_token_file_t *file);

enum {
    /* The ports that a launcher's job may use, because other programs may hold some. */
    CC_PORT_RANGE = 8,
    /* Of a host name, and of a one-off place. */
    CC_MAX_HOST_ADDRESSES = 4,
    CC_MAX_ROOT_ADDRESSES = 16,
};

typedef struct cc_rendezvous_address {
    unsigned char key[CC_KEY_BYTES]; /* Tells jobs apart. Only a one-off place's is secret. */
    bool has_secret;
    unsigned char secret[CC_KEY_BYTES]; /* From the id or CCOMM_TOKEN; otherwise zero. */
    cc_token_file_t token_file;

    char host[CC_HOST_BYTES]; /* If it is empty, `addresses` are the place. */
    uint16_t first_port;
    int port_count;
    cc_address_t addresses[CC_MAX_ROOT_ADDRESSES]; /* Of one listener, the likeliest first. */
    size_t address_count;
    bool single_use; /* The root listens before any rank starts, and serves only one group. */
} cc_rendezvous_address_t;

typedef struct cc_rendezvous_address_text {
    char text[CC_HOST_BYTES + 32];
} cc_rendezvous_address_text_t;

/* Mixes a text into the key. Ranks meet only if they mixed in the same texts. */
void cc_rendezvous_address_mix_key(cc_rendezvous_address_t *root_address, const char *text);

/* `token` is CCOMM_TOKEN. If it is empty, the ranks must be one user's. */
void cc_rendezvous_address_set_secret(cc_rendezvous_address_t *root_address, const char *token);

/* Starts a one-off place, whose key is also its secret. */
void cc_rendezvous_address_init_single_use(cc_rendezvous_address_t *root_address,
                                           const unsigned char key[CC_KEY_BYTES]);

/* A number that is the same for ranks with the same key and secret. */
uint64_t cc_rendezvous_address_digest(const cc_rendezvous_address_t *root_address);

cc_rendezvous_address_text_t
cc_rendezvous_address_text(const cc_rendezvous_address_t *root_address);

/* Who serves the meeting there, for error texts. */
const char *cc_root_name(const cc_rendezvous_address_t *root_address);

/* Gives the place's addresses, with its first port. It may block on a name server. */
ccomm_status_t cc_rendezvous_address_resolve(const cc_rendezvous_address_t *root_address,
                                             cc_address_t addresses[CC_MAX_ROOT_ADDRESSES],
                                             size_t *count);

/* Listens at the first free port. `interface` is CCOMM_SOCKET_INTERFACE. */
ccomm_status_t cc_rendezvous_address_listen(const cc_rendezvous_address_t *root_address,
                                            const char *interface, const cc_address_t *addresses,
                                            size_t count, int *listener);

/*
 * Makes a one-off place with a random key, and listens there. Nothing shows yet which of this
 * host's addresses the ranks can reach, so the place has all of them unless `interface` names one.
 */
ccomm_status_t cc_rendezvous_address_open(const char *interface,
                                          cc_rendezvous_address_t *root_address, int *listener);

/*
 * Chooses the address at which a rank that found the root at `root` awaits its peers. On the root's
 * host this is a guess, which the roster may correct.
 */
ccomm_status_t cc_choose_listen_interface(const cc_rendezvous_address_t *root_address,
                                          const char *interface, const cc_address_t *root,
                                          cc_address_t *address);

/* Mixes the launcher's name for this job into the place's key. Does nothing without a launcher. */
void cc_launcher_mix_job(cc_rendezvous_address_t *root_address);

/* Fills in where the launcher's ranks meet. The key and the secret must be complete. */
ccomm_status_t cc_launcher_find_root(cc_rendezvous_address_t *root_address);

/* The first host of a Slurm node list such as "gpu[07-09,12],cpu3". */
bool cc_first_slurm_host(const char *list, char host[CC_HOST_BYTES]);

#endif
