/*
 * A rendezvous address is all that the ranks of a job know before they meet: where the root
 * listens, a key that names the job, and perhaps a secret. There are two kinds.
 *
 * A single-use address comes from an id, or through the user's all-gather. Its root is listening
 * before any rank dials, and serves one communicator. Its key is random, and is also its secret.
 *
 * A fixed address comes from the config, from CCOMM_ADDRESS, or from the variables of torchrun,
 * Open MPI or Slurm. Rank 0 listens there once for each communicator. Its secret is CCOMM_TOKEN. If
 * that is unset, the ranks must belong to one user, whom other hosts recognise by the token file.
 */
#ifndef CC_BOOTSTRAP_RENDEZVOUS_ADDRESS_H
#define CC_BOOTSTRAP_RENDEZVOUS_ADDRESS_H

#include <ccomm/comm.h>

#include "base/address.h"
#include "base/random.h"

#define CC_TOKEN_FILE_NAME ".ccomm-token"

/*
 * The token file holds a user's secret. It lies in the home folder, which the hosts of a cluster
 * usually share, and has one line: "ccomm-token", the format's version, and 32 hexadecimal digits.
 */
typedef struct cc_token_file {
    char path[512]; /* It is empty if HOME is unset or too long. */
    bool loaded;
    unsigned char secret[CC_KEY_BYTES];
} cc_token_file_t;

/*
 * Reads HOME, and touches no file. It is separate from loading, so that none of the library's
 * threads calls getenv().
 */
void cc_token_file_locate(cc_token_file_t *file);

/*
 * Reads the secret, unless that has been done. It creates the file if there is none, and any number
 * of processes may do so at once. After CCOMM_ERR_SYSTEM, errno is that of the call that failed.
 */
ccomm_status_t cc_token_file_load(cc_token_file_t *file);

enum {
    /* A launcher's job may use any of this many ports, because other programs may hold some. */
    CC_PORT_RANGE = 8,
    /* The most addresses that are kept for a host name, and for a single-use address. */
    CC_MAX_HOST_ADDRESSES = 4,
    CC_MAX_ROOT_ADDRESSES = 16,
};

typedef struct cc_rendezvous_address {
    /* It tells jobs apart, and is secret only in a single-use address. */
    unsigned char key[CC_KEY_BYTES];
    bool has_secret;
    /* It comes from the id or from CCOMM_TOKEN, and is otherwise zero. */
    unsigned char secret[CC_KEY_BYTES];
    cc_token_file_t token_file;

    char host[CC_HOST_BYTES]; /* If this is empty, the root is at one of `addresses`. */
    uint16_t first_port;
    int port_count;
    /* All lead to one listener, and the likeliest is first. */
    cc_address_t addresses[CC_MAX_ROOT_ADDRESSES];
    size_t address_count;
    bool single_use;
} cc_rendezvous_address_t;

typedef struct cc_rendezvous_address_text {
    char text[CC_HOST_BYTES + 32];
} cc_rendezvous_address_text_t;

/* Mixes a text into the key. Ranks meet only if they have mixed in the same texts. */
void cc_rendezvous_address_mix_key(cc_rendezvous_address_t *root_address, const char *text);

/* `token` is the value of CCOMM_TOKEN. If it is empty, this locates the token file instead. */
void cc_rendezvous_address_set_secret(cc_rendezvous_address_t *root_address, const char *token);

/* Initializes a single-use address, without any IP address yet. */
void cc_rendezvous_address_init_single_use(cc_rendezvous_address_t *root_address,
                                           const unsigned char key[CC_KEY_BYTES]);

/* Returns a number that is equal for ranks with the same key and secret. */
uint64_t cc_rendezvous_address_digest(const cc_rendezvous_address_t *root_address);

cc_rendezvous_address_text_t
cc_rendezvous_address_text(const cc_rendezvous_address_t *root_address);

/* Returns who runs the root at this address, for error texts. */
const char *cc_root_name(const cc_rendezvous_address_t *root_address);

/* Gives the root's IP addresses, each with the first port. It may block on a name server. */
ccomm_status_t cc_rendezvous_address_resolve(const cc_rendezvous_address_t *root_address,
                                             cc_address_t addresses[CC_MAX_ROOT_ADDRESSES],
                                             size_t *count);

/* Listens at the first free port of a fixed address. `interface` is CCOMM_SOCKET_INTERFACE. */
ccomm_status_t cc_rendezvous_address_listen(const cc_rendezvous_address_t *root_address,
                                            const char *interface, const cc_address_t *addresses,
                                            size_t count, int *listener);

/*
 * Creates a single-use address with a random key, and listens there. Nothing shows yet which of
 * this host's IP addresses the ranks can reach, so it lists all of them, unless `interface` names
 * one.
 */
ccomm_status_t cc_rendezvous_address_open(const char *interface,
                                          cc_rendezvous_address_t *root_address, int *listener);

/*
 * Chooses the IP address at which a rank listens for its peers, given that it found the root at
 * `root`. On the root's own host this is a guess, which the rank table may correct.
 */
ccomm_status_t cc_choose_listen_interface(const cc_rendezvous_address_t *root_address,
                                          const char *interface, const cc_address_t *root,
                                          cc_address_t *address);

/* Whether a launcher gives this process's place in its host. Some set only a rank and a size. */
bool cc_launcher_has_local_rank(void);

/* Mixes the launcher's name for this job into the key. It does nothing without a launcher. */
void cc_launcher_mix_job(cc_rendezvous_address_t *root_address);

/* Fills in where the launcher's ranks find their root. The key and the secret must be complete. */
ccomm_status_t cc_launcher_find_root(cc_rendezvous_address_t *root_address);

/* Extracts the first host of a Slurm node list such as "gpu[07-09,12],cpu3". */
bool cc_first_slurm_host(const char *list, char host[CC_HOST_BYTES]);

#endif
