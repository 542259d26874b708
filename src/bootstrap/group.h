/*
 * One rank's view of its group: who the members are, how to connect to one, which of them share a
 * node, and which have been lost.
 *
 * Any program can take the address of a rank that has ended. So both ends of a connection prove
 * that they know the group's token, without sending it:
 *
 *   dialler:  HELLO    with a nonce, under a key made from the token and the listener's rank
 *   listener: WELCOME  under the session key, which is made from that key and the HELLO
 *
 * A HELLO is therefore of no use at another rank, and a WELCOME is of no use on another connection.
 *
 * The dialler believes nothing before the WELCOME. It does send before then, because a send to a
 * stopped rank must not wait for that rank to run. These early frames are encrypted with the
 * session key. Descriptors cannot be encrypted, so they wait for the WELCOME, as long frames do.
 */
#ifndef CC_BOOTSTRAP_GROUP_H
#define CC_BOOTSTRAP_GROUP_H

#include <ccomm/group.h>

#include <stdatomic.h>

#include "base/wire.h"
#include "bootstrap/framed_socket.h"
#include "bootstrap/protocol.h"

/* Nothing in a group changes once it has formed. */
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

/* A rank has a TCP listener for peers on other nodes, and a Unix listener for those on its own. */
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

/* Derives the key of the HELLOs that are addressed to `rank`. */
void cc_group_hello_key(const cc_group_t *group, int rank, unsigned char key[CC_KEY_BYTES]);

/*
 * Connects to a rank as cc_framed_socket_dial() does. The first frame that the socket receives is
 * then the WELCOME. `challenge` is 0 unless the purpose is CC_DIAL_LINK.
 */
ccomm_status_t cc_group_dial(const cc_group_t *group, int rank, cc_dial_purpose_t purpose,
                             uint64_t challenge, cc_framed_socket_t **sock);

/* Queues the WELCOME for a HELLO that was parsed with this rank's key. */
ccomm_status_t cc_group_welcome(const cc_group_t *group, const cc_hello_t *hello,
                                cc_framed_socket_t *sock);

enum {
    CC_MOST_RANKS_NAMED = 16
};

typedef struct cc_ranks_text {
    char text[CC_MOST_RANKS_NAMED * 7 + 32];
} cc_ranks_text_t;

/*
 * Formats a list such as "rank 3", "ranks 1, 4" or "no rank". It reads at most CC_MOST_RANKS_NAMED
 * ranks, and counts the rest.
 */
cc_ranks_text_t cc_ranks_text(const int *ranks, int count);

/*
 * Host names cannot tell which ranks share a host, so ranks use a probe instead. Each binds a
 * datagram socket with a random abstract name, and looks for the lowest rank whose probe it can
 * reach. A probe must stay open until every rank has looked for it.
 */
ccomm_status_t cc_host_probe_open(uint64_t local_name, int *host_probe);

/* Sets `*lowest` to `rank` itself if no lower rank's probe can be reached. */
ccomm_status_t cc_lowest_rank_on_host(const cc_group_member_t *members, int rank, int *lowest);

/*
 * `ranks` holds the lowest rank on each rank's host, and this replaces it with that rank's node.
 * Nodes are numbered in the order of their lowest ranks, and hold at most `ranks_per_node` ranks
 * unless that is 0.
 */
ccomm_status_t cc_number_nodes(int *ranks, int size, int ranks_per_node);

enum {
    CC_LOSS_WIRE_BYTES = 8
};

/* Which ranks this one knows to be lost, and how. Any thread may read it or add to it. */
typedef struct cc_losses {
    int size;
    atomic_uchar *by_rank; /* Each is one ccomm_loss_t, or 0. */
    atomic_uint version;   /* It rises whenever a loss is noted. */
} cc_losses_t;

ccomm_status_t cc_losses_init(cc_losses_t *losses, int size);
void cc_losses_destroy(cc_losses_t *losses);

unsigned cc_losses_of(const cc_losses_t *losses, int rank);

/* Records a loss, unless a more severe one is already known for that rank. */
void cc_losses_note(cc_losses_t *losses, int rank, ccomm_loss_t loss);

/* Clears CCOMM_LOST_SILENT, because the rank has answered. */
void cc_losses_note_answer(cc_losses_t *losses, int rank);

/* Returns words to follow "rank N", such as "has aborted". */
const char *cc_loss_text(unsigned loss);

void cc_losses_write(cc_writer_t *body, const cc_losses_t *losses);

/*
 * Adds the losses that another rank has sent. The only loss of `self` that it believes is an
 * exclusion.
 */
void cc_losses_merge(cc_reader_t *body, int self, cc_losses_t *losses);

#endif
