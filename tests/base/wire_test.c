/* Encodings that other processes rely on: words, sections, addresses and keyed hashes. */
#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/address.h"
#include "base/random.h"
#include "base/seeded.h"
#include "support/test.h"

static void words_are_little_endian_and_texts_are_cut_to_fit(void **state)
{
    (void)state;
    char text[3];
    cc_writer_t writer = {0};
    cc_write_text(&writer, "abcd");
    cc_write_u32(&writer, 0x01020304);
    assert_memory_equal(writer.data, "\4\0\0\0abcd\4\3\2\1", 12);
    cc_reader_t reader = cc_reader_of(&writer);
    cc_read_text(&reader, text, sizeof text);
    assert_string_equal(text, "ab");
    assert_int_equal(cc_read_u32(&reader), 0x01020304);
    assert_false(reader.failed);
    cc_writer_free(&writer);
}

static void a_message_reads_back_unless_it_is_cut_short(void **state)
{
    (void)state;
    for (uint64_t round = 1; round <= 2000; round++) {
        uint64_t seed = round;
        uint64_t words = 1 + round % 40;
        cc_writer_t writer = {0};
        for (uint64_t i = 0; i < words; i++)
            cc_write_u64(&writer, seeded_next(&seed));
        cc_reader_t reader = cc_reader_of(&writer);
        size_t kept = round % 2 ? writer.bytes : seeded_next(&seed) % writer.bytes;
        reader.bytes = kept;

        seed = round;
        for (uint64_t i = 1; i <= words; i++) {
            uint64_t written = seeded_next(&seed);
            uint64_t read = cc_read_u64(&reader);
            assert_int_equal(read, 8 * i <= kept ? written : 0);
        }
        assert_int_equal(reader.failed, kept < writer.bytes);
        cc_writer_free(&writer);
    }
}

static void a_section_keeps_its_bytes_and_descriptors_apart(void **state)
{
    (void)state;
    int fd = eventfd(0, EFD_CLOEXEC);
    cc_writer_t outer = {0};
    cc_writer_t inner = {0};
    cc_write_fd(&inner, fd);
    cc_write_u32(&inner, 1);
    cc_write_section(&outer, &inner);
    cc_write_fd(&outer, fd);
    cc_write_u32(&outer, 2);
    close(fd);

    cc_reader_t reader = cc_reader_of(&outer);
    cc_reader_t section = cc_read_section(&reader);
    int first = cc_read_fd(&section);
    assert_int_equal(fcntl(first, F_GETFD), FD_CLOEXEC);
    assert_int_equal(cc_read_u32(&section), 1);
    assert_int_equal(cc_read_fd(&section), -1);
    assert_true(section.failed);
    assert_int_not_equal(cc_read_fd(&reader), first);
    assert_int_equal(cc_read_u32(&reader), 2);
    assert_false(reader.failed);
    cc_writer_free(&outer);
    assert_int_equal(fcntl(first, F_GETFD), -1);

    cc_write_fd(&inner, -1);
    cc_write_section(&outer, &inner);
    assert_true(cc_reader_of(&outer).failed);
    cc_writer_free(&outer);
}

static void addresses_survive_text_and_wire(void **state)
{
    (void)state;
    const char *const good[] = {"127.0.0.1:1", "[::1]:65535", "[2001:db8::7]:80"};
    const char *const bad[] = {"",       "host",  ":80",   "host:",   "host:0", "host:65536",
                               "::1:80", "[::1]", "[]:80", "[::1:80", "a b:80", "tcp://host:80"};
    char host[CC_HOST_BYTES];
    uint16_t port;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        cc_address_t address;
        cc_writer_t writer = {0};
        assert_ok(cc_address_split("address", good[i], host, &port));
        assert_true(cc_address_from_numbers(host, &address));
        address = cc_address_with_port(&address, port);
        cc_write_address(&writer, &address);
        assert_int_equal(writer.bytes, CC_ADDRESS_WIRE_BYTES);
        cc_reader_t reader = cc_reader_of(&writer);
        address = cc_read_address(&reader);
        assert_string_equal(cc_address_text(&address).text, good[i]);
        cc_writer_free(&writer);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_fails(cc_address_split("address", bad[i], host, &port), CCOMM_ERR_INVALID,
                     "host:port");
}

static void the_interface_follows_the_setting_and_then_the_route(void **state)
{
    (void)state;
    const char *const settings[] = {"lo",  "LO", "absent7, lo",  "127.0.0.1",        "",
                                    "=lo", "l",  "=absent7,=lo", "absent7,127.0.0.1"};
    cc_address_t toward = cc_address_loopback();
    cc_address_t chosen;
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        assert_ok(cc_interface_choose(settings[i], &toward, &chosen));
        assert_string_equal(cc_address_text(&chosen).text, "127.0.0.1");
    }
    assert_fails(cc_interface_choose("absent7", NULL, &chosen), CCOMM_ERR_INVALID, "lo (");
    assert_fails(cc_interface_choose("=l", NULL, &chosen), CCOMM_ERR_INVALID, "lo (");
    const char *const exclusions[] = {"^lo", "^l", "^=lo", "^absent7,^lo"};
    for (size_t i = 0; i < COUNT_OF(exclusions); i++)
        assert_true(cc_interface_choose(exclusions[i], NULL, &chosen) == CCOMM_ERR_INVALID ||
                    !cc_address_is_loopback(&chosen));
}

static void siphash_gives_its_reference_values(void **state)
{
    (void)state;
    unsigned char counting[CC_KEY_BYTES];
    for (size_t i = 0; i < sizeof counting; i++)
        counting[i] = (unsigned char)i;
    assert_int_equal(cc_siphash(counting, NULL, 0), UINT64_C(0x726fdb47dd0e0e31));
    assert_int_equal(cc_siphash(counting, counting, 15), UINT64_C(0xa129ca6149be45e5));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(words_are_little_endian_and_texts_are_cut_to_fit),
        cmocka_unit_test(a_message_reads_back_unless_it_is_cut_short),
        cmocka_unit_test(a_section_keeps_its_bytes_and_descriptors_apart),
        cmocka_unit_test(addresses_survive_text_and_wire),
        cmocka_unit_test(the_interface_follows_the_setting_and_then_the_route),
        cmocka_unit_test(siphash_gives_its_reference_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
