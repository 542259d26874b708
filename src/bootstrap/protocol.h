/*
 * What travels on the bootstrap's sockets. Parsers are pure functions that trust no byte.
 *
 *   to meet   the handshake of handshake.h, and then, all sealed:
 *             rank: JOIN    root: ROSTER    rank: LOCATED    root: NODES, or at any time REFUSAL
 *   to a peer HELLO and WELCOME as in group.h, and then both ways MESSAGE... GOODBYE
 *   to split or shrink, see desk.h
 *
 * The header, HELLO and an unsealed REFUSAL never change, so that two versions can report their
 * difference.
 */
#ifndef CC_BOOTSTRAP_PROTOCOL_H
#define CC_BOOTSTRAP_PROTOCOL_H

#include "base/random.h"
#include "bootstrap/bootstrap.h"

enum {
    CC_PROTOCOL_VERSION = 3,
    CC_TOKEN_BYTES = 16,
    CC_HEADER_BYTES = 16,
    CC_HELLO_BYTES = 40,
    CC_MAC_BYTES = 8,
    CC_GROUP_MEMBER_BYTES = CC_ADDRESS_WIRE_BYTES + 16 + CC_PEER_INFO_BYTES,
    /* Enough for any frame but ROSTER, NODES and MESSAGE. */
    CC_SMALL_FRAME_BYTES = 1024,
    /* Far above any `ulimit -n` in use. It bounds what a header makes the receiver allocate. */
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
    bool encrypted; /* The tag and the body are. See group.h. */
} cc_header_t;

typedef struct cc_hello {
    uint32_t version;
    int rank;
    int size;
    uint32_t attempt; /* To the root see turn.h; to a peer a cc_dial_purpose_t. */
    uint64_t nonce;
    uint64_t challenge; /* With CC_DIAL_LINK. Otherwise it is 0, and is left out of the frame. */
} cc_hello_t;

typedef struct cc_challenge {
    uint64_t nonce;
    uint64_t local_seed; /* Names the root's Unix socket. */
    uint32_t user;       /* The root's uid. It is only a claim. */
    uint16_t port;       /* Where the root listens, or 0 at a Unix socket alone. */
    bool has_secret;
} cc_challenge_t;

/* What a rank shows in its PROOF. */
typedef enum cc_credential {
    CC_CREDENTIAL_NONE,
    CC_CREDENTIAL_SECRET, /* An id's key, or CCOMM_TOKEN. */
    CC_CREDENTIAL_USER,
    CC_CREDENTIAL_FILE,
} cc_credential_t;

/* What all ranks learn about one. */
typedef struct cc_group_member {
    cc_address_t address;
    int node; /* Travels in NODES. */
    uint64_t local_name;
    uint32_t user; /* Who owns the Unix socket of that name, as a uid of `user_namespace`. */
    uint32_t user_namespace;
    unsigned char peer_info[CC_PEER_INFO_BYTES];
} cc_group_member_t;

typedef struct cc_join {
    uint64_t process;
    uint64_t timeout; /* All of it, for error texts. */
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
 * Appends a message authentication code, which fits no other type of frame. cc_mac_verify() checks
 * it, and takes it off.
 */
void cc_mac_append(cc_writer_t *body, cc_frame_type_t type, const unsigned char key[CC_KEY_BYTES]);
bool cc_mac_verify(cc_reader_t *body, cc_frame_type_t type, const unsigned char key[CC_KEY_BYTES]);

/*
 * Encrypts or decrypts in place, with SipHash in counter mode. No two texts may be encrypted with
 * the same key and `number`.
 */
void cc_cipher(const unsigned char key[CC_KEY_BYTES], uint64_t number, void *data, size_t bytes);

/* The parser also refuses a hello that was written with another key. */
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
 * A roster is the address at which other hosts reached the root, or loopback if none did, and then
 * each member. Ranks on the root's host move to that address, so LOCATED has a rank's final address
 * after its lowest neighbour, and NODES has each rank's after its node.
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
