/* The setting, and the model's arithmetic at times that the test chooses. */
#include "links/model/network.h"
#include "support/test.h"

/* A byte takes a nanosecond. */
static const cc_network_model_t model = {.rate = 1000000000, .latency = 5000};

static cc_schedule_t put(cc_model_nic_t *from, cc_model_nic_t *to, uint64_t bytes, uint64_t now)
{
    return cc_network_schedule(model, from, to, (cc_segment_t){bytes, false, true}, now);
}

static void takes_values_as_people_type_them(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"10us,12.5GB/s", "10 us, 12.5 GB/s, gpu"},
        {"100Gb/s, 10us", "10 us, 12.5 GB/s, gpu"},
        {"10 \xc2\xb5s 100 gbps GPU", "10 us, 12.5 GB/s, gpu"},
        {"0.01ms;100Gbit/s;host", "10 us, 12.5 GB/s, host"},
        {"1500ns,400Gbit", "1.5 us, 50 GB/s, gpu"},
        {"0us,1GiB/s", "0 us, 1.073741824 GB/s, gpu"},
        {"1s,125MBps", "1000000 us, 0.125 GB/s, gpu"},
        {"10 us, 12.5 GB/s, host", "10 us, 12.5 GB/s, host"},
        {"", "off"},
        {"Off", "off"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cc_network_model_t parsed;
        assert_ok(cc_network_model_parse(cases[i][0], &parsed));
        assert_string_equal(cc_network_model_text(parsed).text, cases[i][1]);
    }
}

static void names_what_is_wrong_with_a_value(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"10us", "no rate"},
        {"100Gb/s", "no latency"},
        {"10,100Gb/s", "without a unit"},
        {"10us,12,5GB/s", "without a unit"},
        {"10us,12.5GB", "neither a duration nor a rate"},
        {"10us,12.5gb/s", "bytes (GB/s) or bits (Gb/s)"},
        {"10us,1.500GB/s", "ambiguous"},
        {"10us,0GB/s", "from 1MB/s"},
        {"10us,11TB/s", "to 10TB/s"},
        {"2s,1GB/s", "above 1s"},
        {"-1us,1GB/s", "not a positive number"},
        {"on", "not a positive number"},
        {"1us,2us,1GB/s", "two terms"},
        {"1us,1GB/s,host,gpu", "two terms"},
        {"1us,1000000000000000000000000000000000GB/s", "too long"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_fails(cc_network_model_parse(cases[i][0], &(cc_network_model_t){0}),
                     CCOMM_ERR_INVALID, cases[i][1]);
}

static void a_pipeline_pays_the_latency_once(void **state)
{
    (void)state;
    cc_model_nic_t nics[2] = {0};
    for (uint64_t i = 1; i <= 10; i++) {
        cc_schedule_t schedule = put(&nics[0], &nics[1], 1000, 70);
        assert_int_equal(schedule.arrives, 70 + i * 1000 + 5000);
        assert_int_equal(schedule.completes, schedule.arrives + 5000);
    }
    /* An idle link saves up no time. */
    assert_int_equal(put(&nics[0], &nics[1], 1000, 90000).arrives, 96000);
}

static void peers_share_each_direction_of_a_rank(void **state)
{
    (void)state;
    cc_model_nic_t nics[4] = {0};
    assert_int_equal(put(&nics[0], &nics[1], 1000, 0).arrives, 6000);
    assert_int_equal(put(&nics[0], &nics[2], 1000, 0).arrives, 7000);
    assert_int_equal(put(&nics[3], &nics[1], 1000, 0).arrives, 7000);
    /* The opposite directions are still free. */
    assert_int_equal(put(&nics[1], &nics[0], 1000, 0).arrives, 6000);
}

static void a_get_takes_a_round_trip_and_the_peers_outgoing_rate(void **state)
{
    (void)state;
    cc_model_nic_t nics[3] = {0};
    put(&nics[1], &nics[2], 3000, 0);
    cc_schedule_t get =
        cc_network_schedule(model, &nics[0], &nics[1], (cc_segment_t){1000, true, false}, 0);
    assert_int_equal(get.arrives, 14000);
    assert_int_equal(get.completes, 14000);
    assert_int_equal(nics[0].sent.bytes, 0);
    assert_int_equal(nics[0].received.bytes, 1000);
    assert_int_equal(nics[1].sent.bytes, 4000);
    assert_int_equal(nics[1].sent.messages, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(takes_values_as_people_type_them),
        cmocka_unit_test(names_what_is_wrong_with_a_value),
        cmocka_unit_test(a_pipeline_pays_the_latency_once),
        cmocka_unit_test(peers_share_each_direction_of_a_rank),
        cmocka_unit_test(a_get_takes_a_round_trip_and_the_peers_outgoing_rate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
