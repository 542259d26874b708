/* The file by which one user's ranks recognise each other across hosts. */
#include "bootstrap/rendezvous_address.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bootstrap/machines.h"

#define DIGITS "000102030405060708090a0b0c0d0e0f"

static cc_token_file_t file;

static ccomm_status_t load(void)
{
    cc_token_file_locate(&file);
    return cc_token_file_load(&file);
}

static pthread_barrier_t start_line;

static void *race(void *own)
{
    pthread_barrier_wait(&start_line);
    return cc_token_file_load(own) == CCOMM_OK ? own : NULL;
}

static void ranks_that_race_to_make_it_get_one_private_secret(void **state)
{
    (void)state;
    cc_token_file_t files[8];
    pthread_t threads[COUNT_OF(files)];
    unsigned char earlier[CC_KEY_BYTES] = {0};
    mode_t mask = umask(0);
    pthread_barrier_init(&start_line, NULL, COUNT_OF(files));
    for (int round = 0; round < 5; round++) {
        home_t home = home_create();
        for (size_t i = 0; i < COUNT_OF(files); i++) {
            cc_token_file_locate(&files[i]);
            assert_int_equal(pthread_create(&threads[i], NULL, race, &files[i]), 0);
        }
        for (size_t i = 0; i < COUNT_OF(files); i++) {
            void *loaded;
            pthread_join(threads[i], &loaded);
            assert_non_null(loaded);
            assert_memory_equal(files[i].secret, files[0].secret, CC_KEY_BYTES);
        }
        assert_memory_not_equal(files[0].secret, earlier, CC_KEY_BYTES);
        memcpy(earlier, files[0].secret, CC_KEY_BYTES);
        struct stat about;
        assert_int_equal(stat(home.token_file, &about), 0);
        assert_int_equal(about.st_mode & 0777, 0600);
        home_remove(&home);
    }
    pthread_barrier_destroy(&start_line);
    umask(mask);
}

static void a_copy_is_read_however_it_was_saved(void **state)
{
    (void)state;
    const char *const copies[] = {
        "ccomm-token 1 " DIGITS,
        "ccomm-token 1 " DIGITS "\r\n\r\n",
        "\xef\xbb\xbf"
        "ccomm-token 1 " DIGITS "\n",
        " ccomm-token\t1\n000102030405060708090A0B0C0D0E0F \n",
    };
    home_t home = home_create();
    for (size_t i = 0; i < COUNT_OF(copies); i++) {
        home_write(&home, copies[i]);
        assert_ok(load());
        for (int byte = 0; byte < CC_KEY_BYTES; byte++)
            assert_int_equal(file.secret[byte], byte);
    }
    home_remove(&home);
}

static void damage_and_a_later_format_are_named(void **state)
{
    (void)state;
    const char *const damaged[] = {"",
                                   DIGITS,
                                   "ccomm-token " DIGITS,
                                   "ccomm-token 1",
                                   "ccomm-token 1 0001",
                                   "ccomm-token 1 " DIGITS "x",
                                   "ccomm-token 1 " DIGITS " 1"};
    home_t home = home_create();
    for (size_t i = 0; i < COUNT_OF(damaged); i++) {
        home_write(&home, damaged[i]);
        assert_fails(load(), CCOMM_ERR_INVALID, "copy it again");
    }
    home_write(&home, "ccomm-token 2 anything");
    assert_fails(load(), CCOMM_ERR_INVALID, "has format 2");
    home_remove(&home);
}

static void a_file_that_is_not_private_is_refused(void **state)
{
    (void)state;
    const mode_t modes[] = {0640, 0604, 0620, 0602};
    home_t home = home_create();
    assert_ok(load());
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        assert_int_equal(chmod(home.token_file, modes[i]), 0);
        assert_fails(load(), CCOMM_ERR_INVALID, "chmod 600");
    }
    assert_int_equal(chmod(home.token_file, 0400), 0);
    assert_ok(load());
    unlink(home.token_file);
    assert_int_equal(mkfifo(home.token_file, 0600), 0);
    assert_fails(load(), CCOMM_ERR_INVALID, "not a regular file");
    home_remove(&home);
}

static void another_users_file_is_refused(void **state)
{
    (void)state;
    require_users();
    home_t home = home_create();
    become(STRANGER);
    assert_ok(load());
    become(OWNER);
    assert_fails(load(), CCOMM_ERR_INVALID, "belongs to user 4321");
    become(0);
    assert_fails(load(), CCOMM_ERR_INVALID, "belongs to user 4321");
    home_remove(&home);
}

static void a_home_that_cannot_hold_it_is_named(void **state)
{
    (void)state;
    assert_fails(load(), CCOMM_ERR_INVALID, "HOME is unset");
    home_t home = home_create();
    home_remove(&home);
    assert_fails(load(), CCOMM_ERR_SYSTEM, home.token_file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        bootstrap_test(ranks_that_race_to_make_it_get_one_private_secret),
        bootstrap_test(a_copy_is_read_however_it_was_saved),
        bootstrap_test(damage_and_a_later_format_are_named),
        bootstrap_test(a_file_that_is_not_private_is_refused),
        bootstrap_test(another_users_file_is_refused),
        bootstrap_test(a_home_that_cannot_hold_it_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
