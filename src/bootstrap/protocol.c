#include "bootstrap/protocol.h"

#include <endian.h>
#include <string.h>

#define HELLO_MAGIC UINT64_C(0x00696e6d6d6f6363)

/* This bit is in a header's first word, above the type and the space. */
#define ENCRYPTED_BIT (UINT32_C(1) << 31)

_Static_assert((int)CC_TOKEN_BYTES == (int)CC_KEY_BYTES, "the token is the key between peers");

static bool read_exactly(const cc_reader_t *body)
{
    return !body->failed && body->bytes == 0;
}

static int read_at_most(cc_reader_t *body, uint32_t maximum)
{
    uint32_t value = cc_read_u32(body);
    body->failed |= value > maximum;
    return body->failed ? 0 : (int)value;
}

void cc_header_encode(const cc_header_t *header, unsigned char bytes[CC_HEADER_BYTES])
{
    uint32_t kind = (uint32_t)header->type | (uint32_t)header->space << 16 |
                    (header->encrypted ? ENCRYPTED_BIT : 0);
    uint32_t words[] = {htole32(kind), htole32(header->tag), htole32(header->bytes),
                        htole32(header->fd_count)};
    memcpy(bytes, words, sizeof words);
}

bool cc_header_parse(const unsigned char bytes[CC_HEADER_BYTES], cc_header_t *header)
{
    cc_reader_t reader = {.data = bytes, .bytes = CC_HEADER_BYTES};
    uint32_t kind = cc_read_u32(&reader);
    uint32_t type = kind & 0xffff;
    uint32_t space = (kind & ~ENCRYPTED_BIT) >> 16;
    if (type < CC_FRAME_HELLO || type > CC_FRAME_SPLIT_REJECT || space >= CC_SPACE_COUNT)
        return false;
    header->type = (cc_frame_type_t)type;
    header->space = (cc_space_t)space;
    header->encrypted = kind & ENCRYPTED_BIT;
    header->tag = cc_read_u32(&reader);
    header->bytes = (uint32_t)read_at_most(&reader, CCOMM_MAX_MESSAGE_BYTES);
    header->fd_count =
        (uint32_t)read_at_most(&reader, type == CC_FRAME_MESSAGE ? CC_MAX_FRAME_FDS : 0);
    return !reader.failed;
}

void cc_key_mix(unsigned char key[CC_KEY_BYTES], const void *data, size_t bytes)
{
    uint64_t halves[2];
    for (size_t i = 0; i < 2; i++) {
        halves[i] = htole64(cc_siphash(key, data, bytes));
        key[0] ^= 1;
    }
    memcpy(key, halves, sizeof halves);
}

static uint64_t authentication_code(const unsigned char *data, size_t bytes, cc_frame_type_t type,
                                    const unsigned char key[CC_KEY_BYTES])
{
    unsigned char key_of_type[CC_KEY_BYTES];
    uint32_t label = htole32(type);
    memcpy(key_of_type, key, sizeof key_of_type);
    cc_key_mix(key_of_type, &label, sizeof label);
    return cc_siphash(key_of_type, data, bytes);
}

void cc_mac_append(cc_writer_t *body, cc_frame_type_t type, const unsigned char key[CC_KEY_BYTES])
{
    cc_write_u64(body, authentication_code(body->data, body->bytes, type, key));
}

bool cc_mac_verify(cc_reader_t *body, cc_frame_type_t type, const unsigned char key[CC_KEY_BYTES])
{
    if (body->bytes < CC_MAC_BYTES)
        return false;
    body->bytes -= CC_MAC_BYTES;
    cc_reader_t code = {.data = body->data + body->bytes, .bytes = CC_MAC_BYTES};
    return cc_read_u64(&code) == authentication_code(body->data, body->bytes, type, key);
}

void cc_cipher(const unsigned char key[CC_KEY_BYTES], uint64_t number, void *data, size_t bytes)
{
    unsigned char *text = data;
    for (size_t offset = 0; offset < bytes; offset += sizeof(uint64_t)) {
        uint64_t counter[] = {htole64(number), htole64(offset)};
        uint64_t pad = cc_siphash(key, counter, sizeof counter);
        for (size_t i = 0; i < sizeof pad && offset + i < bytes; i++)
            text[offset + i] ^= (unsigned char)(pad >> 8 * i);
    }
}

void cc_hello_write(cc_writer_t *body, const unsigned char key[CC_KEY_BYTES],
                    const cc_hello_t *hello)
{
    cc_write_u64(body, HELLO_MAGIC);
    cc_write_u32(body, hello->version);
    cc_write_u32(body, (uint32_t)hello->rank);
    cc_write_u32(body, (uint32_t)hello->size);
    cc_write_u32(body, hello->attempt);
    cc_write_u64(body, hello->nonce);
    if (hello->challenge != 0)
        cc_write_u64(body, hello->challenge);
    cc_write_u64(body, cc_siphash(key, body->data, body->bytes));
}

bool cc_hello_parse(cc_reader_t body, const unsigned char key[CC_KEY_BYTES], cc_hello_t *hello)
{
    bool has_challenge = body.bytes == CC_HELLO_BYTES + sizeof hello->challenge;
    if (body.bytes != CC_HELLO_BYTES && !has_challenge)
        return false;
    uint64_t proof = cc_siphash(key, body.data, body.bytes - sizeof proof);
    uint64_t magic = cc_read_u64(&body);
    hello->version = cc_read_u32(&body);
    hello->rank = read_at_most(&body, CCOMM_MAX_RANKS);
    hello->size = read_at_most(&body, CCOMM_MAX_RANKS);
    hello->attempt = cc_read_u32(&body);
    hello->nonce = cc_read_u64(&body);
    hello->challenge = has_challenge ? cc_read_u64(&body) : 0;
    return cc_read_u64(&body) == proof && !body.failed && magic == HELLO_MAGIC &&
           hello->rank < hello->size;
}

void cc_challenge_write(cc_writer_t *body, const cc_challenge_t *challenge)
{
    cc_write_u64(body, challenge->nonce);
    cc_write_u64(body, challenge->local_seed);
    cc_write_u32(body, challenge->user);
    cc_write_u32(body, challenge->port);
    cc_write_u32(body, challenge->has_secret);
}

bool cc_challenge_parse(cc_reader_t body, cc_challenge_t *challenge)
{
    challenge->nonce = cc_read_u64(&body);
    challenge->local_seed = cc_read_u64(&body);
    challenge->user = cc_read_u32(&body);
    challenge->port = (uint16_t)read_at_most(&body, UINT16_MAX);
    challenge->has_secret = read_at_most(&body, 1);
    return read_exactly(&body);
}

void cc_group_member_write(cc_writer_t *body, const cc_group_member_t *member)
{
    cc_write_address(body, &member->address);
    cc_write_u64(body, member->local_name);
    cc_write_u32(body, member->user);
    cc_write_u32(body, member->user_namespace);
    cc_write_bytes(body, member->peer_info, sizeof member->peer_info);
}

void cc_group_member_read(cc_reader_t *body, cc_group_member_t *member)
{
    member->address = cc_read_address(body);
    member->node = 0;
    member->local_name = cc_read_u64(body);
    member->user = cc_read_u32(body);
    member->user_namespace = cc_read_u32(body);
    cc_read_bytes(body, member->peer_info, sizeof member->peer_info);
}

void cc_join_write(cc_writer_t *body, const cc_join_t *join)
{
    cc_write_u64(body, join->process);
    cc_write_u64(body, join->timeout);
    cc_write_u64(body, join->time_left);
    cc_write_u32(body, (uint32_t)join->ranks_per_node);
    cc_group_member_write(body, &join->member);
}

bool cc_join_parse(cc_reader_t body, cc_join_t *join)
{
    join->process = cc_read_u64(&body);
    join->timeout = cc_read_u64(&body);
    join->time_left = cc_read_u64(&body);
    join->ranks_per_node = read_at_most(&body, INT32_MAX);
    cc_group_member_read(&body, &join->member);
    return read_exactly(&body);
}

bool cc_rank_table_parse(cc_reader_t body, int size, cc_address_t *reached,
                         cc_group_member_t *members)
{
    *reached = cc_read_address(&body);
    for (int rank = 0; rank < size; rank++)
        cc_group_member_read(&body, &members[rank]);
    return read_exactly(&body);
}

bool cc_nodes_parse(cc_reader_t body, int size, cc_group_member_t *members)
{
    int node_count = 0;
    for (int rank = 0; rank < size; rank++) {
        members[rank].node = read_at_most(&body, (uint32_t)node_count);
        node_count += members[rank].node == node_count;
        members[rank].address = cc_read_address(&body);
    }
    return read_exactly(&body);
}

void cc_failure_write(cc_writer_t *body, const cc_failure_t *failure)
{
    cc_write_u32(body, failure->status);
    cc_write_text(body, failure->message);
}

void cc_failure_read(cc_reader_t *body, cc_failure_t *failure)
{
    failure->status = (ccomm_status_t)read_at_most(body, CCOMM_ERR_LINK);
    body->failed |= failure->status == CCOMM_OK || failure->status == CCOMM_PENDING;
    cc_read_text(body, failure->message, sizeof failure->message);
}

void cc_refusal_write(cc_writer_t *body, const cc_refusal_t *refusal)
{
    cc_write_u32(body, refusal->next_attempt);
    cc_failure_write(body, &refusal->failure);
}

bool cc_refusal_parse(cc_reader_t body, cc_refusal_t *refusal)
{
    refusal->next_attempt = cc_read_u32(&body);
    cc_failure_read(&body, &refusal->failure);
    return read_exactly(&body);
}

void cc_goodbye_write(cc_writer_t *body, cc_departure_t how, const char *reason)
{
    cc_write_u32(body, how);
    cc_write_text(body, reason);
}

bool cc_goodbye_parse(cc_reader_t body, cc_departure_t *how, char reason[CC_MESSAGE_BYTES])
{
    *how = (cc_departure_t)read_at_most(&body, CC_PEER_ABORTED);
    cc_read_text(&body, reason, CC_MESSAGE_BYTES);
    return read_exactly(&body);
}
