/*
 * A rank's view of its group, and how two of its ranks connect once they have met.
 *
 * Any program can take the address of a rank that has ended. So both ends of a connection prove
 * that they know the group's token, which itself is never sent:
 *
 *   dialler:  HELLO    with a nonce, under a key made of the token and the listener's rank
 *   listener: WELCOME  sealed with the session key, which is made of that key and the HELLO
 *
 * A HELLO is therefore of no use at another rank, nor a WELCOME on another connection.
 *
 * The dialler believes nothing before the WELCOME. But it does send, because a send to a rank that
 * is stopped must not wait for that rank to run. These early frames are encrypted with the session
 * key. Descriptors cannot be encrypted, so they wait for the WELCOME, as long frames do.
 */
/*
 * Which ranks share a host. Each binds a datagram socket with a random abstract name, its beacon,
 * and looks for the lowest rank whose beacon it can reach. Host names play no part.
 */
/* What one rank knows of the others' fates. Any thread may read or add to it. */
#ifndef CC_BOOTSTRAP_GROUP_H
#define CC_BOOTSTRAP_GROUP_H

#include <ccomm/group.h>

#include <stdatomic.h>

#include "base/wire.h"
#include "bootstrap/framed_socket.h"
#include "bootstrap/protocol.h"

/* Nothing in it changes once the ranks have met. */
typedef struct cc_group {
    int rank;
    int size;
    int ranks_per_node;
    uint64_t timeout;
    const cc_settings_t *settings;
    const cc_logger_t *logger;
    unsigned char token[CC_TOKEN_BYTES];
    cc_group_member_t *members;
} cc_group_t;

/* Where a rank awaits peers from other nodes, and from its own. */
enum {
    CC_LISTENER_TCP,
    CC_LISTENER_UNIX,
    CC_LISTENER_COUNT,
};

/*
 * Listens at the member's address, and fills in its port, local name and user. The caller closes
 * the listeners, whatever the result.
 */
ccomm_status_t cc_group_listen(cc_group_member_t *self, int listeners[CC_LISTENER_COUNT]);

bool cc_group_shares_node(const cc_group_t *group, int rank);

/* The key of the HELLOs that are meant for `rank`. */
void cc_group_hello_key(const cc_group_t *group, int rank, unsigned char key[CC_KEY_BYTES]);

/* As cc_framed_socket_dial(). The line then awaits its WELCOME, which is the first frame that it
 * gives. */
ccomm_status_t cc_group_dial(const cc_group_t *group, int rank, cc_dial_purpose_t purpose,
                             uint64_t challenge, cc_framed_socket_t **sock);

/* Queues the answer to a HELLO that was parsed with this rank's key. */
ccomm_status_t cc_group_welcome(const cc_group_t *group, const cc_hello_t *hello,
                                cc_framed_socket_t *sock);

enum {
    CC_MOST_RANKS_NAMED = 16
};

typedef struct cc_ranks_text {
    char text[CC_MOST_RANKS_NAMED * 7 + 32];
} cc_ranks_text_t;

/* Such as "rank 3", "ranks 1, 4" or "no rank". It reads at most CC_MOST_RANKS_NAMED. */
cc_ranks_text_t cc_ranks_text(const int *ranks, int count);

/* The beacon must stay open until every rank has looked for it. */
ccomm_status_t cc_host_probe_open(uint64_t local_name, int *host_probe);

/* Gives `rank` itself if it reaches no lower one. */
ccomm_status_t cc_lowest_rank_on_host(const cc_group_member_t *members, int rank, int *lowest);

/*
 * Turns each rank's lowest neighbour into its node, in place. Nodes are numbered in the order of
 * their lowest ranks, and hold at most `ranks_per_node` ranks unless that is 0.
 */
ccomm_status_t cc_number_nodes(int *ranks, int size, int ranks_per_node);

enum {
    CC_LOSS_WIRE_BYTES = 8
};

typedef struct cc_losses {
    int size;
    atomic_uchar *by_rank; /* One ccomm_loss_t, or 0. */
    atomic_uint version;   /* Rises with each change. */
} cc_losses_t;

ccomm_status_t cc_losses_init(cc_losses_t *losses, int size);
void cc_losses_destroy(cc_losses_t *losses);

unsigned cc_losses_of(const cc_losses_t *losses, int rank);

/* Keeps the graver of this and what was known. */
void cc_losses_note(cc_losses_t *losses, int rank, ccomm_loss_t loss);

/* The rank has answered, so it is no longer silent. */
void cc_losses_note_answer(cc_losses_t *losses, int rank);

/* Such as "has died". */
const char *cc_loss_text(unsigned loss);

void cc_losses_write(cc_writer_t *body, const cc_losses_t *losses);

/* Adds what another rank knows. Of `self`, it believes only that it was excluded. */
void cc_losses_merge(cc_reader_t *body, int self, cc_losses_t *losses);

#endif
