/* The parsers, the host probe and the numbering of nodes, without a rendezvous. */
#include <unistd.h>

#include "base/random.h"
#include "base/seeded.h"
#include "bootstrap/group.h"
#include "support/test.h"

static const unsigned char key[CC_KEY_BYTES] = "sixteen bytes..";

static void a_hello_with_any_bit_changed_is_refused(void **state)
{
    (void)state;
    cc_writer_t body = {0};
    cc_hello_t hello;
    for (uint64_t challenge = 0; challenge < 2; challenge++) {
        cc_hello_write(&body, key, &(cc_hello_t){CC_PROTOCOL_VERSION, 3, 8, 2, 99, challenge});
        assert_true(cc_hello_parse(cc_reader_of(&body), key, &hello));
        assert_true(hello.rank == 3 && hello.size == 8 && hello.attempt == 2 && hello.nonce == 99);
        assert_int_equal(hello.challenge, challenge);
        assert_int_equal(body.bytes == CC_HELLO_BYTES, challenge == 0);
        for (size_t bit = 0; bit < 8 * body.bytes; bit++) {
            body.data[bit / 8] ^= 1 << bit % 8;
            assert_false(cc_hello_parse(cc_reader_of(&body), key, &hello));
            body.data[bit / 8] ^= 1 << bit % 8;
        }
        cc_writer_free(&body);
    }
    cc_hello_write(&body, key, &(cc_hello_t){CC_PROTOCOL_VERSION, 8, 8, 0, 0, 0});
    assert_false(cc_hello_parse(cc_reader_of(&body), key, &hello));
    cc_writer_free(&body);
}

static void a_mac_fits_no_other_bytes_type_or_key(void **state)
{
    (void)state;
    cc_writer_t body = {0};
    cc_write_text(&body, "the roster");
    size_t bytes = body.bytes;
    cc_mac_append(&body, CC_FRAME_RANK_TABLE, key);
    cc_reader_t reader = cc_reader_of(&body);
    assert_true(cc_mac_verify(&reader, CC_FRAME_RANK_TABLE, key));
    assert_int_equal(reader.bytes, bytes);
    reader = cc_reader_of(&body);
    assert_false(cc_mac_verify(&reader, CC_FRAME_NODES, key));
    reader = cc_reader_of(&body);
    assert_false(
        cc_mac_verify(&reader, CC_FRAME_RANK_TABLE, (const unsigned char[CC_KEY_BYTES]){0}));
    for (size_t bit = 0; bit < 8 * body.bytes; bit++) {
        body.data[bit / 8] ^= 1 << bit % 8;
        reader = cc_reader_of(&body);
        assert_false(cc_mac_verify(&reader, CC_FRAME_RANK_TABLE, key));
        body.data[bit / 8] ^= 1 << bit % 8;
    }
    cc_writer_free(&body);
}

static void check_header(const unsigned char *data)
{
    cc_header_t header;
    unsigned char again[CC_HEADER_BYTES];
    if (!cc_header_parse(data, &header))
        return;
    cc_header_encode(&header, again);
    assert_memory_equal(data, again, sizeof again);
    assert_true(header.bytes <= CCOMM_MAX_MESSAGE_BYTES && header.space < CC_SPACE_COUNT);
    assert_true(header.fd_count == 0 || header.type == CC_FRAME_MESSAGE);
}

static void check_bodies(cc_reader_t body)
{
    cc_hello_t hello;
    cc_join_t join;
    cc_refusal_t refusal;
    cc_departure_t how;
    cc_group_member_t members[2];
    cc_address_t reached;
    char reason[CC_MESSAGE_BYTES];
    assert_false(cc_hello_parse(body, key, &hello));
    if (cc_join_parse(body, &join))
        assert_true(join.ranks_per_node >= 0);
    if (cc_refusal_parse(body, &refusal))
        assert_in_range(refusal.failure.status, CCOMM_ERR_INVALID, CCOMM_ERR_LINK);
    if (cc_goodbye_parse(body, &how, reason))
        assert_in_range(how, CC_PEER_CLOSED, CC_PEER_ABORTED);
    if (cc_rank_table_parse(body, 1, &reached, members))
        assert_int_equal(body.bytes, CC_ADDRESS_WIRE_BYTES + CC_GROUP_MEMBER_BYTES);
    if (cc_nodes_parse(body, 2, members))
        assert_true(members[0].node == 0 && members[1].node <= 1);
}

static void parsers_accept_only_sound_values_from_random_bytes(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 100000; round++) {
        size_t bytes = 1 + seeded_next(&seed) % 140;
        unsigned char *data = calloc(1, bytes);
        if (!data)
            abort();
        /* Mostly small words, which get past the first checks. */
        for (size_t i = 0; i < bytes; i += 4)
            data[i] = (unsigned char)(seeded_next(&seed) % 10);
        if (round % 2)
            data[seeded_next(&seed) % bytes] = (unsigned char)seeded_next(&seed);
        if (bytes >= CC_HEADER_BYTES)
            check_header(data);
        check_bodies((cc_reader_t){.data = data, .bytes = bytes});
        free(data);
    }
}

static void only_a_reachable_host_probe_makes_a_neighbour(void **state)
{
    (void)state;
    /* Ranks 0 and 1 are as if on other hosts: here nothing has their names. */
    cc_group_member_t members[4];
    for (int rank = 0; rank < 4; rank++)
        assert_ok(cc_random(&members[rank].local_name, sizeof members[rank].local_name));
    int host_probe = -1;
    int lowest = -1;
    assert_ok(cc_host_probe_open(members[2].local_name, &host_probe));
    for (int rank = 0; rank < 4; rank++) {
        assert_ok(cc_lowest_rank_on_host(members, rank, &lowest));
        assert_int_equal(lowest, rank < 2 ? rank : 2);
    }
    close(host_probe);
}

static void nodes_are_numbered_by_their_lowest_ranks(void **state)
{
    (void)state;
    int whole[] = {0, 1, 0, 1, 4, 0, 1};
    int split[] = {0, 1, 0, 1, 4, 0, 1};
    assert_ok(cc_number_nodes(whole, 7, 0));
    assert_ok(cc_number_nodes(split, 7, 2));
    assert_memory_equal(whole, ((int[]){0, 1, 0, 1, 2, 0, 1}), sizeof whole);
    assert_memory_equal(split, ((int[]){0, 1, 0, 1, 2, 3, 4}), sizeof split);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_hello_with_any_bit_changed_is_refused),
        cmocka_unit_test(a_mac_fits_no_other_bytes_type_or_key),
        cmocka_unit_test(parsers_accept_only_sound_values_from_random_bytes),
        cmocka_unit_test(only_a_reachable_host_probe_makes_a_neighbour),
        cmocka_unit_test(nodes_are_numbered_by_their_lowest_ranks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
