/* Every parser of the bootstrap gets each input. What one accepts must be safe to use. */
#include <string.h>

#include "bootstrap/group.h"
#include "bootstrap/split.h"
#include "fuzz/fuzz.h"

static void fuzz_header(cc_reader_t body)
{
    cc_header_t header;
    if (body.bytes < CC_HEADER_BYTES || !cc_header_parse(body.data, &header))
        return;
    require(header.fd_count <= CC_MAX_FRAME_FDS);
    unsigned char bytes[CC_HEADER_BYTES];
    cc_header_t again;
    cc_header_encode(&header, bytes);
    require(cc_header_parse(bytes, &again));
    require(again.type == header.type && again.tag == header.tag && again.bytes == header.bytes);
    require(again.space == header.space && again.encrypted == header.encrypted);
}

/*
 * libFuzzer sees the operands of comparisons, so it can learn an input's true proof under one key.
 * That is then wrong under another.
 */
static const unsigned char key[CC_KEY_BYTES] = "the job's token";
static const unsigned char other_key[CC_KEY_BYTES] = "another's token";

static void fuzz_mac(cc_reader_t body)
{
    cc_reader_t again = body;
    require(!cc_mac_verify(&body, CC_FRAME_JOIN, key) ||
            !cc_mac_verify(&again, CC_FRAME_JOIN, other_key));
}

/* Few inputs have a true proof, so the fields are also tried under one. */
static void fuzz_hello(cc_reader_t body)
{
    cc_hello_t hello;
    require(!cc_hello_parse(body, key, &hello) || !cc_hello_parse(body, other_key, &hello));

    cc_read_bytes(&body, &hello, sizeof hello);
    cc_writer_t proved = {0};
    cc_hello_write(&proved, key, &hello);
    cc_hello_t parsed;
    if (cc_hello_parse(cc_reader_of(&proved), key, &parsed))
        require(parsed.rank == hello.rank && parsed.size == hello.size);
    cc_writer_free(&proved);
}

static void fuzz_members(cc_reader_t body, int size)
{
    cc_address_t reached;
    cc_group_member_t *members = calloc((size_t)size, sizeof *members);
    require(members);
    if (cc_rank_table_parse(body, size, &reached, members))
        for (int i = 0; i < size; i++)
            require(cc_address_text(&members[i].address).text[0] != '\0');
    if (cc_nodes_parse(body, size, members))
        for (int i = 0; i < size; i++)
            require(members[i].node >= 0 && members[i].node < size);
    free(members);
}

static void fuzz_split(cc_reader_t body)
{
    cc_group_member_t members[3] = {[2].node = 1};
    cc_group_t parent = {.rank = 0, .size = 3, .members = members};
    cc_group_t child = {0};
    if (cc_child_rank_table_read(body, &parent, &child) == CCOMM_OK && child.size > 0)
        require(child.rank >= 0 && child.members[child.rank].node < child.size);
    free(child.members);

    cc_split_args_t args;
    cc_losses_t losses;
    require(cc_losses_init(&losses, parent.size) == CCOMM_OK);
    if (cc_split_args_read(&body, parent.size, &args)) {
        require(cc_split_args_leader(&args) < parent.size);
        cc_losses_merge(&body, parent.rank, &losses);
        require((cc_losses_of(&losses, parent.rank) & ~(unsigned)CCOMM_LOST_EXCLUDED) == 0);
    }
    cc_split_args_free(&args);
    cc_losses_destroy(&losses);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    cc_reader_t body = {.data = data, .bytes = size};
    fuzz_split(body);
    fuzz_header(body);
    fuzz_hello(body);
    for (int ranks = 1; ranks <= 3; ranks++)
        fuzz_members(body, ranks);

    fuzz_mac(body);
    cc_challenge_t challenge;
    if (cc_challenge_parse(body, &challenge)) {
        cc_writer_t again = {0};
        cc_challenge_write(&again, &challenge);
        require(again.bytes == size && memcmp(again.data, data, size) == 0);
        cc_writer_free(&again);
    }
    cc_join_t join;
    if (cc_join_parse(body, &join))
        require(cc_address_text(&join.member.address).text[0] != '\0');
    cc_refusal_t refusal;
    if (cc_refusal_parse(body, &refusal))
        require(memchr(refusal.failure.message, '\0', sizeof refusal.failure.message));
    cc_departure_t how;
    char reason[CC_MESSAGE_BYTES];
    if (cc_goodbye_parse(body, &how, reason))
        require(memchr(reason, '\0', sizeof reason));
    return 0;
}
