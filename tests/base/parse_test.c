/* Values as people type them, and the settings made of them. */
#include <inttypes.h>
#include <stdio.h>

#include <ccomm/comm.h>

#include "base/clock.h"
#include "base/parse.h"
#include "base/seeded.h"
#include "base/settings.h"
#include "support/test.h"

typedef struct spelling {
    const char *text;
    uint64_t value;
} spelling_t;

static void sizes_accept_ordinary_spellings(void **state)
{
    (void)state;
    const spelling_t good[] = {
        {"0", 0},
        {" 19 ", 19},
        {"64k", 64 << 10},
        {"64 KiB", 65536},
        {"1.5MB", 3 << 19},
        {".5g", 1 << 29},
        {"7 bytes", 7},
        {"2T", UINT64_C(2) << 40},
        {"18446744073709551615", UINT64_MAX},
        {"1.00000000T", UINT64_C(1) << 40},
    };
    const char *const bad[] = {"",    "k",   "-1",        "1.5", "1..2k",
                               "1 2", "4kk", "16777216T", "1e3", "."};
    uint64_t value;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_ok(cc_parse_size("--size", good[i].text, &value));
        assert_int_equal(value, good[i].value);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_fails(cc_parse_size("--size", bad[i], &value), CCOMM_ERR_INVALID, "--size");
}

static void durations_accept_ordinary_spellings(void **state)
{
    (void)state;
    const spelling_t good[] = {
        {"3", 3 * CC_SECOND},
        {"500MS", CC_SECOND / 2},
        {" 1.5 s ", 1500 * CC_MILLISECOND},
        {"2min", 120 * CC_SECOND},
        {"10\xc2\xb5s", 10000},
        {"Never", CCOMM_NEVER},
        {"1h", 3600 * CC_SECOND},
        {"120.123456789", UINT64_C(120123456789)},
    };
    const char *const bad[] = {"", "s", "-1s", "0.5ns", "soon", "5 parsecs", "9999999999h"};
    uint64_t value;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_ok(cc_parse_duration("--wait", good[i].text, &value));
        assert_int_equal(value, good[i].value);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_fails(cc_parse_duration("--wait", bad[i], &value), CCOMM_ERR_INVALID, "--wait");
}

static void printed_numbers_parse_back(void **state)
{
    (void)state;
    uint64_t seed = 2;
    for (int round = 0; round < 10000; round++) {
        char text[64];
        uint64_t number = seeded_next(&seed) >> (11 + round % 53);
        uint64_t parsed;
        int64_t integer;
        snprintf(text, sizeof text, " %" PRIu64 " KiB", number);
        assert_ok(cc_parse_size("size", text, &parsed));
        assert_int_equal(parsed, number << 10);
        snprintf(text, sizeof text, "%" PRIu64 ".%09" PRIu64 "s", number / CC_SECOND,
                 number % CC_SECOND);
        assert_ok(cc_parse_duration("duration", text, &parsed));
        assert_int_equal(parsed, number);
        snprintf(text, sizeof text, round % 2 ? "0x%" PRIx64 : "0%" PRIu64 " ", number);
        assert_ok(cc_parse_integer("integer", text, 0, INT64_MAX, &integer));
        assert_int_equal(integer, number);
    }
}

static void integers_choices_and_texts_state_what_is_allowed(void **state)
{
    (void)state;
    const char *const bad[] = {"", "8", "-2", "1x", "0x", "1.0", "99999999999999999999"};
    int64_t value = 5;
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_fails(cc_parse_integer("n", bad[i], -1, 7, &value), CCOMM_ERR_INVALID, "-1 to 7");
    assert_int_equal(value, 5);

    int index;
    assert_ok(cc_parse_choice("link", " TCP\n", cc_link_names, &index));
    assert_int_equal(index, CCOMM_LINK_TCP);
    assert_fails(cc_parse_choice("link", "tc", cc_link_names, &index), CCOMM_ERR_INVALID,
                 "auto, dma, tcp, verbs");

    char text[4];
    assert_ok(cc_parse_text("name", "  a b ", text, sizeof text));
    assert_string_equal(text, "a b");
    assert_fails(cc_parse_text("name", "abcd", text, sizeof text), CCOMM_ERR_INVALID, "at most 3");
}

static void settings_take_defaults_and_overrides(void **state)
{
    (void)state;
    cc_settings_t settings;
    clearenv();
    setenv("CCOMM_TIMEOUT", "  ", 1);
    setenv("CCOMM_RING_DEPTH", "1k", 1);
    setenv("CCOMM_TOKEN", " secret ", 1);
    assert_ok(cc_settings_read(&settings));
    assert_int_equal(settings.timeout, 60 * CC_SECOND);
    assert_int_equal(settings.link, CCOMM_LINK_AUTO);
    assert_int_equal(settings.ring_depth, 1024);
    assert_string_equal(settings.token, "secret");
    assert_string_equal(settings.address, "");
}

static void a_malformed_setting_is_named(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {"CCOMM_LINK", "udp"},          {"CCOMM_RING_DEPTH", "48"},      {"CCOMM_RING_DEPTH", "0"},
        {"CCOMM_TIMEOUT", "0"},         {"CCOMM_SETUP_TIMEOUT", "soon"}, {"CCOMM_LOG", "loud"},
        {"CCOMM_RANKS_PER_NODE", "-1"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cc_settings_t settings;
        clearenv();
        setenv(cases[i][0], cases[i][1], 1);
        assert_fails(cc_settings_read(&settings), CCOMM_ERR_INVALID, cases[i][0]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_accept_ordinary_spellings),
        cmocka_unit_test(durations_accept_ordinary_spellings),
        cmocka_unit_test(printed_numbers_parse_back),
        cmocka_unit_test(integers_choices_and_texts_state_what_is_allowed),
        cmocka_unit_test(settings_take_defaults_and_overrides),
        cmocka_unit_test(a_malformed_setting_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
