/* Values as people type them, and the settings made of them. */
#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>

#include <ccomm/comm.h>

#include "base/clock.h"
#include "base/parse.h"
#include "base/seeded.h"
#include "base/settings.h"
#include "collectives/config.h"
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

static ccomm_status_t read_with(const char *name, const char *value, cc_settings_t *settings)
{
    clearenv();
    setenv("HOME", "/home/ada", 1);
    setenv(name, value, 1);
    return cc_settings_read(settings);
}

static void every_setting_survives_an_env_file(void **state)
{
    (void)state;
    static cc_settings_t usual;
    static cc_settings_t settings;
    const char *name;
    const char *fallback;
    assert_ok(read_with("CCOMM_LOG", "", &usual));
    for (size_t i = 0; cc_settings_describe(i, &name, &fallback); i++) {
        char forms[3][64] = {"''"};
        snprintf(forms[1], sizeof *forms, "\"%s\"\r", fallback);
        snprintf(forms[2], sizeof *forms, "\t' %s '\r\n", fallback);
        for (size_t j = 0; j < COUNT_OF(forms); j++) {
            assert_ok(read_with(name, forms[j], &settings));
            assert_memory_equal(&settings, &usual, sizeof usual);
        }
    }
}

static void synonyms_mean_what_they_say(void **state)
{
    (void)state;
    const spelling_t levels[] = {{"WARNING", CCOMM_LOG_WARN},
                                 {"trace", CCOMM_LOG_DEBUG},
                                 {"0", CCOMM_LOG_OFF},
                                 {"None", CCOMM_LOG_OFF},
                                 {"on", CCOMM_LOG_INFO}};
    const spelling_t flags[] = {{"True", 1}, {"on", 1},    {"YES", 1},
                                {"1", 1},    {"false", 0}, {"0", 0}};
    cc_settings_t settings;
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        assert_ok(read_with("CCOMM_LOG", levels[i].text, &settings));
        assert_int_equal(settings.log, levels[i].value);
    }
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        assert_ok(read_with("CCOMM_VERBS_RELAXED_ORDERING", flags[i].text, &settings));
        assert_int_equal(settings.verbs_relaxed_ordering, flags[i].value);
        assert_ok(read_with("CCOMM_VERBS_ADAPTIVE_ROUTING", flags[i].text, &settings));
        assert_int_equal(settings.verbs_adaptive_routing, flags[i].value);
    }
    assert_ok(read_with("CCOMM_VERBS_ADAPTIVE_ROUTING", "auto", &settings));
    assert_int_equal(settings.verbs_adaptive_routing, -1);
    assert_ok(read_with("CCOMM_LINK", "RDMA", &settings));
    assert_int_equal(settings.link, CCOMM_LINK_VERBS);
}

static void separators_in_numbers_are_never_guessed_at(void **state)
{
    (void)state;
    const char *const names[] = {"CCOMM_TIMEOUT", "CCOMM_TRACE_LIMIT", "CCOMM_RANKS_PER_NODE"};
    const char *const numbers[] = {"1,024", "1.000", "1 000", "1_000",
                                   "1'000", "0,5",   "3.600", "1.500m"};
    cc_settings_t settings;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        for (size_t j = 0; j < COUNT_OF(numbers); j++) {
            assert_fails(read_with(names[i], numbers[j], &settings), CCOMM_ERR_INVALID, names[i]);
            assert_non_null(strstr(ccomm_last_error(), "separator"));
        }
    }
    assert_ok(read_with("CCOMM_TRACE_LIMIT", "1.125G", &settings));
    assert_int_equal(settings.trace_limit, 1152 << 20);
    assert_ok(read_with("CCOMM_TIMEOUT", "0.500", &settings));
    assert_int_equal(settings.timeout, CC_SECOND / 2);
}

static void a_path_gets_its_home_folder_or_is_refused(void **state)
{
    (void)state;
    const char *const good[][2] = {
        {"~/x", "/home/ada/x"}, {"'~'\r", "/home/ada"}, {"a b/~", "a b/~"}, {"Off", ""}, {"0", ""},
        {"./off", "./off"}};
    const char *const bad[] = {"~nobody-at-all/x", "$HOME/x", "traces/${JOB}"};
    cc_settings_t settings;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_ok(read_with("CCOMM_TRACE_DIR", good[i][0], &settings));
        assert_string_equal(settings.trace_dir, good[i][1]);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_fails(read_with("CCOMM_TRACE_DIR", bad[i], &settings), CCOMM_ERR_INVALID,
                     "CCOMM_TRACE_DIR");
    assert_ok(read_with("CCOMM_TRACE_DIR", "~root", &settings));
    assert_string_equal(settings.trace_dir, getpwnam("root")->pw_dir);
}

static void the_collectives_read_their_settings_alike(void **state)
{
    (void)state;
    ccomm_coll_config_t config;
    clearenv();
    setenv("CCOMM_COLL_SCRATCH", "0.5G", 1);
    setenv("CCOMM_COLL_BLOCKS", " 8\r", 1);
    setenv("CCOMM_COLL_ALGORITHM", "\"Two_Phase\"", 1);
    assert_ok(cc_coll_read_config(NULL, &config));
    assert_int_equal(config.scratch_bytes, 512 << 20);
    assert_int_equal(config.max_blocks, 8);
    assert_int_equal(config.algorithm, CCOMM_ALGORITHM_TWO_PHASE);
    setenv("CCOMM_COLL_SCRATCH", "32 MiB", 1);
    setenv("CCOMM_COLL_BLOCKS", " ", 1);
    assert_ok(cc_coll_read_config(NULL, &config));
    assert_int_equal(config.scratch_bytes, 32 << 20);
    assert_int_equal(config.max_blocks, 0);

    const char *const bad[][2] = {{"CCOMM_COLL_SCRATCH", "5G"},
                                  {"CCOMM_COLL_SCRATCH", "0"},
                                  {"CCOMM_COLL_SCRATCH", "0,5G"},
                                  {"CCOMM_COLL_BLOCKS", "65"},
                                  {"CCOMM_COLL_ALGORITHM", "ring"}};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        clearenv();
        setenv(bad[i][0], bad[i][1], 1);
        assert_fails(cc_coll_read_config(NULL, &config), CCOMM_ERR_INVALID, bad[i][0]);
    }
}

static void a_newer_config_is_blamed_on_the_collectives_library(void **state)
{
    (void)state;
    clearenv();
    struct {
        ccomm_coll_config_t known;
        size_t newer;
    } given = {CCOMM_COLL_CONFIG_INIT, 0};
    given.known.struct_size = sizeof given;
    ccomm_coll_config_t config;
    assert_ok(cc_coll_read_config(&given.known, &config));
    given.newer = 1;
    assert_fails(cc_coll_read_config(&given.known, &config), CCOMM_ERR_MISMATCH,
                 "this libccomm_collectives does not know");
    given.known.struct_size = 0;
    assert_fails(cc_coll_read_config(&given.known, &config), CCOMM_ERR_INVALID, "struct_size 0");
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
        cmocka_unit_test(a_newer_config_is_blamed_on_the_collectives_library),
        cmocka_unit_test(every_setting_survives_an_env_file),
        cmocka_unit_test(synonyms_mean_what_they_say),
        cmocka_unit_test(separators_in_numbers_are_never_guessed_at),
        cmocka_unit_test(a_path_gets_its_home_folder_or_is_refused),
        cmocka_unit_test(the_collectives_read_their_settings_alike),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
