/*
 * The frames that travel on the bootstrap's sockets, and the keys that protect them. The parsers
 * are pure functions, and trust no byte.
 *
 * A rendezvous starts with the handshake of handshake.h. These frames follow, each with a message
 * authentication code (MAC). The root may send a REFUSAL in place of either of its own.
 *
 *   rank: JOIN        its timeout, its listeners and its peer info
 *   root: RANK_TABLE  the same for every rank
 *   rank: LOCATED     the lowest rank on its host
 *   root: NODES       every rank's node
 *
 * A socket between two ranks starts with the HELLO and the WELCOME of group.h. What follows depends
 * on the HELLO's purpose:
 *
 *   CC_DIAL_MESSAGES  any number of MESSAGEs each way, and then a GOODBYE
 *   CC_DIAL_SPLIT     see split.h
 *   CC_DIAL_LINK      the link's own bytes: see link_sockets.h
 *
 * The header, a HELLO to the root and a REFUSAL without a MAC must never change, so that two
 * versions of the library can report that they differ.
 */
#ifndef CC_BOOTSTRAP_PROTOCOL_H
#define CC_BOOTSTRAP_PROTOCOL_H

#include "base/random.h"
#include "bootstrap/bootstrap.h"

enum {
    CC_PROTOCOL_VERSION = 4,
    CC_TOKEN_BYTES = 16,
    CC_HEADER_BYTES = 16,
    CC_HELLO_BYTES = 40,
    CC_MAC_BYTES = 8,
    CC_GROUP_MEMBER_BYTES = CC_ADDRESS_WIRE_BYTES + 16 + CC_PEER_INFO_BYTES,
    /* This is enough for any frame whose size does not depend on the ranks or on a user. */
    CC_SMALL_FRAME_BYTES = 1024,
    /* This is far above any `ulimit -n` in use. It bounds what a header can make us allocate. */
    CC_MAX_FRAME_FDS = 1 << 20,
};

typedef enum cc_frame_type {
    CC_FRAME_HELLO = 1,
    CC_FRAME_REFUSAL = 2,
    CC_FRAME_CHALLENGE,
    CC_FRAME_PROOF,
    CC_FRAME_WELCOME,
    CC_FRAME_JOIN,
    CC_FRAME_RANK_TABLE,
    CC_FRAME_LOCATED,
    CC_FRAME_NODES,
    CC_FRAME_MESSAGE,
    CC_FRAME_GOODBYE,
    CC_FRAME_SPLIT_ARGS,
    CC_FRAME_SPLIT_REJECT,
} cc_frame_type_t;

/* Why one rank dials another. */
typedef enum cc_dial_purpose {
    CC_DIAL_MESSAGES,
    CC_DIAL_SPLIT,
    CC_DIAL_LINK,
} cc_dial_purpose_t;

typedef struct cc_header {
    cc_frame_type_t type;
    cc_space_t space;
    uint32_t tag;
    uint32_t bytes;
    uint32_t fd_count;
    bool encrypted; /* Whether the tag and the body are encrypted. See group.h. */
} cc_header_t;

typedef struct cc_hello {
    uint32_t version;
    int rank;
    int size;
    /*
     * In a HELLO to the root, this counts the sender's failed attempts: see rendezvous.h. In a
     * HELLO to a peer, it is a cc_dial_purpose_t.
     */
    uint32_t attempt;
    uint64_t nonce;
    uint64_t challenge; /* Only CC_DIAL_LINK has one. A challenge of 0 is left out of the frame. */
} cc_hello_t;

typedef struct cc_challenge {
    uint64_t nonce;
    uint64_t local_seed; /* The name of the root's Unix socket is derived from this. */
    uint32_t user;       /* The uid that the root claims to have. Nothing proves it. */
    uint16_t port;       /* The root's TCP port, or 0 if it has only a Unix socket. */
    bool has_secret;
} cc_challenge_t;

/* The kind of credential that a rank presents in its PROOF. */
typedef enum cc_credential {
    CC_CREDENTIAL_NONE,
    CC_CREDENTIAL_SECRET, /* An id's key, or CCOMM_TOKEN. */
    CC_CREDENTIAL_USER,
    CC_CREDENTIAL_FILE,
} cc_credential_t;

/* What every rank knows about each member of the group: one entry of the rank table. */
typedef struct cc_group_member {
    cc_address_t address;
    int node; /* It is not in the RANK_TABLE frame, but arrives later in NODES. */
    /* The abstract name of the rank's Unix socket. */
    uint64_t local_name;
    uint32_t user; /* The owner of that socket, as a uid of `user_namespace`. */
    uint32_t user_namespace;
    unsigned char peer_info[CC_PEER_INFO_BYTES];
} cc_group_member_t;

typedef struct cc_join {
    uint64_t process;
    uint64_t timeout; /* The rank's whole timeout, which error texts quote. */
    uint64_t time_left;
    int ranks_per_node;
    cc_group_member_t member;
} cc_join_t;

typedef struct cc_refusal {
    uint32_t next_attempt;
    cc_failure_t failure;
} cc_refusal_t;

void cc_header_encode(const cc_header_t *header, unsigned char bytes[CC_HEADER_BYTES]);
bool cc_header_parse(const unsigned char bytes[CC_HEADER_BYTES], cc_header_t *header);

/* Replaces the key by one that also depends on `data`, and that does not reveal the old one. */
void cc_key_mix(unsigned char key[CC_KEY_BYTES], const void *data, size_t bytes);

/*
 * Appends a MAC, which is valid only for this type of frame. cc_mac_verify() checks the MAC, and
 * removes it from the reader.
 */
void cc_mac_append(cc_writer_t *body, cc_frame_type_t type, const unsigned char key[CC_KEY_BYTES]);
bool cc_mac_verify(cc_reader_t *body, cc_frame_type_t type, const unsigned char key[CC_KEY_BYTES]);

/*
 * Encrypts or decrypts in place, with SipHash in counter mode. No two texts may be encrypted with
 * the same key and `number`.
 */
void cc_cipher(const unsigned char key[CC_KEY_BYTES], uint64_t number, void *data, size_t bytes);

/* A HELLO ends in a MAC under `key`. The parser refuses one that was written with another key. */
void cc_hello_write(cc_writer_t *body, const unsigned char key[CC_KEY_BYTES],
                    const cc_hello_t *hello);
bool cc_hello_parse(cc_reader_t body, const unsigned char key[CC_KEY_BYTES], cc_hello_t *hello);

void cc_challenge_write(cc_writer_t *body, const cc_challenge_t *challenge);
bool cc_challenge_parse(cc_reader_t body, cc_challenge_t *challenge);

void cc_join_write(cc_writer_t *body, const cc_join_t *join);
bool cc_join_parse(cc_reader_t body, cc_join_t *join);

void cc_group_member_write(cc_writer_t *body, const cc_group_member_t *member);
void cc_group_member_read(cc_reader_t *body, cc_group_member_t *member);

/*
 * A RANK_TABLE holds the address at which other hosts reached the root, or loopback if none did,
 * and then each member. The ranks on the root's host move their listeners to that address. So
 * LOCATED also carries a rank's final address, and NODES repeats it after each rank's node.
 */
bool cc_rank_table_parse(cc_reader_t body, int size, cc_address_t *reached,
                         cc_group_member_t *members);
bool cc_nodes_parse(cc_reader_t body, int size, cc_group_member_t *members);

void cc_failure_write(cc_writer_t *body, const cc_failure_t *failure);
void cc_failure_read(cc_reader_t *body, cc_failure_t *failure);

void cc_refusal_write(cc_writer_t *body, const cc_refusal_t *refusal);
bool cc_refusal_parse(cc_reader_t body, cc_refusal_t *refusal);

void cc_goodbye_write(cc_writer_t *body, cc_departure_t how, const char *reason);
bool cc_goodbye_parse(cc_reader_t body, cc_departure_t *how, char reason[CC_MESSAGE_BYTES]);

#endif
