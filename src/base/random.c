#include "base/random.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fork.h"
#include "base/status.h"

enum {
    REMEMBERED_ANCESTORS = 16
};

static uint64_t process_seed;
static _Atomic uint64_t given_id; /* 0 until this process has been asked for its id. */
static uint64_t ancestors[REMEMBERED_ANCESTORS];
static unsigned ancestor_count;

CC_IN_FORKED_CHILD(remember_parent)
{
    uint64_t parent = atomic_exchange(&given_id, 0);
    if (parent != 0)
        ancestors[ancestor_count++ % REMEMBERED_ANCESTORS] = parent;
}

ccomm_status_t cc_random(void *data, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t count = getrandom((char *)data + done, bytes - done, 0);
        if (count < 0 && errno != EINTR)
            return cc_fail_errno("getrandom() failed");
        if (count > 0)
            done += (size_t)count;
    }
    return CCOMM_OK;
}

static void draw_process_seed(void)
{
    if (cc_random(&process_seed, sizeof process_seed) != CCOMM_OK)
        process_seed = cc_now() * UINT64_C(0x9e3779b97f4a7c15);
}

uint64_t cc_process_id(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, draw_process_seed);
    uint64_t id = process_seed + (uint64_t)getpid();
    atomic_store(&given_id, id);
    return id;
}

bool cc_process_is_ancestor(uint64_t id)
{
    for (unsigned i = 0; i < ancestor_count && i < REMEMBERED_ANCESTORS; i++)
        if (ancestors[i] == id)
            return true;
    return false;
}

static uint64_t rotate(uint64_t word, int bits)
{
    return word << bits | word >> (64 - bits);
}

static uint64_t little_endian(const unsigned char *data, size_t from, size_t bytes)
{
    uint64_t word = 0;
    for (size_t i = 0; i < bytes; i++)
        word |= (uint64_t)data[from + i] << (8 * i);
    return word;
}

static void mix(uint64_t v[4], int rounds)
{
    for (int i = 0; i < rounds; i++) {
        v[0] += v[1];
        v[2] += v[3];
        v[1] = rotate(v[1], 13) ^ v[0];
        v[3] = rotate(v[3], 16) ^ v[2];
        v[0] = rotate(v[0], 32) + v[3];
        v[2] += v[1];
        v[1] = rotate(v[1], 17) ^ v[2];
        v[3] = rotate(v[3], 21) ^ v[0];
        v[2] = rotate(v[2], 32);
    }
}

static void absorb(uint64_t v[4], uint64_t word)
{
    v[3] ^= word;
    mix(v, 2);
    v[0] ^= word;
}

uint64_t cc_siphash(const unsigned char key[CC_KEY_BYTES], const void *data, size_t bytes)
{
    uint64_t low = little_endian(key, 0, 8);
    uint64_t high = little_endian(key, 8, 8);
    uint64_t v[4] = {low ^ UINT64_C(0x736f6d6570736575), high ^ UINT64_C(0x646f72616e646f6d),
                     low ^ UINT64_C(0x6c7967656e657261), high ^ UINT64_C(0x7465646279746573)};
    size_t done = 0;
    for (; bytes - done >= 8; done += 8)
        absorb(v, little_endian(data, done, 8));
    absorb(v, little_endian(data, done, bytes - done) | (uint64_t)bytes << 56);
    v[2] ^= 0xff;
    mix(v, 4);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}
