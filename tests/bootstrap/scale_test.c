/* What groups cost, and that it all comes back. */
#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>

#include "bootstrap/ranks.h"

enum {
    /* An eventfd, two listeners, and on average two tree edges that both ends may have dialled. */
    DESCRIPTORS_PER_RANK = 7
};

static void check_group_of(int size)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    if (limit.rlim_max < (rlim_t)size * (DESCRIPTORS_PER_RANK + 1) ||
        setrlimit(RLIMIT_NOFILE, &limit) != 0) {
        print_message("skipped: `ulimit -Hn` is too low for %d ranks in one process\n", size);
        skip();
    }
    int baseline = count_descriptors();
    size_t heap = mallinfo2().uordblks;
    uint64_t start = cc_now();
    rank_t *ranks = ranks_open(size, 8, 4 * PATIENT);
    uint64_t formed = cc_now();
    ranks_run(ranks, size, gather_ranks);
    uint64_t gathered = cc_now();
    int descriptors = count_descriptors() - baseline;
    long heap_per_rank = (long)(mallinfo2().uordblks - heap) / size;
    assert_in_range(descriptors, size, size * DESCRIPTORS_PER_RANK);
    ranks_close(ranks, size);
    print_message("%d ranks: meet %s, first all-gather and barrier %s, close %s; "
                  "%.1f descriptors and %ld KiB of heap each\n",
                  size, cc_duration_text(formed - start).text,
                  cc_duration_text(gathered - formed).text,
                  cc_duration_text(cc_now() - gathered).text, (double)descriptors / size,
                  heap_per_rank / 1024);
    assert_falls_to(count_descriptors, baseline);
}

static void few_descriptors_serve_8_and_64_ranks(void **state)
{
    (void)state;
    check_group_of(8);
    check_group_of(64);
}

static void few_descriptors_serve_640_ranks(void **state)
{
    (void)state;
#ifdef __SANITIZE_THREAD__
    print_message("skipped: ThreadSanitizer needs gigabytes for 1280 threads\n");
    skip();
#endif
    check_group_of(640);
}

static void use_a_group(int round)
{
    rank_t *ranks = ranks_open(2, round % 2, PATIENT);
    char byte = 0;
    assert_ok(cc_bootstrap_send(ranks[0].bootstrap, 1, 0, "x", 1));
    assert_ok(cc_bootstrap_send(ranks[0].bootstrap, 1, 1, "never received", 14));
    assert_ok(cc_bootstrap_receive(ranks[1].bootstrap, 0, 0, &byte, 1));
    assert_int_equal(byte, 'x');
    ranks_close(ranks, 2);
}

static void a_thousand_groups_leave_nothing_behind(void **state)
{
    (void)state;
    /* Sanitizers start a thread of their own, and libc keeps some memory for each new thread. */
    for (int round = 0; round < 20; round++)
        use_a_group(round);
    int threads = count_threads();
    int descriptors = count_descriptors();
    size_t heap = mallinfo2().uordblks;
    for (int round = 0; round < 1000; round++)
        use_a_group(round);
    assert_falls_to(count_threads, threads);
    assert_falls_to(count_descriptors, descriptors);
    assert_in_range(mallinfo2().uordblks, 0, heap + 24 * 1000);
}

static void no_descriptor_survives_exec(void **state)
{
    (void)state;
    bool inherited[256];
    for (int fd = 0; fd < 256; fd++)
        inherited[fd] = fcntl(fd, F_GETFD) == 0;
    ccomm_id_t unused;
    assert_ok(ccomm_id_create(&unused));
    rank_t *ranks = ranks_open(4, 2, PATIENT);
    ranks_run(ranks, 4, gather_ranks);
    for (int fd = 0; fd < 256; fd++)
        assert_true(inherited[fd] || fcntl(fd, F_GETFD) != 0);
    ranks_close(ranks, 4);
    assert_ok(ccomm_id_discard(&unused));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        bootstrap_test(a_thousand_groups_leave_nothing_behind),
        bootstrap_test(no_descriptor_survives_exec),
        bootstrap_test(few_descriptors_serve_8_and_64_ranks),
        bootstrap_test(few_descriptors_serve_640_ranks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
