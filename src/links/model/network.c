#include "links/model/network.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/settings.h"
#include "base/status.h"

#define SETTING "CCOMM_NETWORK_MODEL"
#define SEPARATORS " \t,;"
#define DIGITS "0123456789."

#define LEAST_RATE 1e6
#define MOST_RATE 1e13

/* A segment lasts at least this long, because a GPU's copy costs microseconds whatever its size. */
#define SEGMENT_TIME (20 * CC_MICROSECOND)

enum {
    SEGMENTS_IN_A_LATENCY = 64, /* At most, so that a queue has room for a round trip of them. */
    LONGEST_SEGMENT = 1 << 30,
    WORD_BYTES = 32,
};

/* A number with its unit, or a word with no number. */
typedef struct term {
    char number[WORD_BYTES];
    char word[WORD_BYTES];
} term_t;

static bool take(const char **next, size_t length, char copy[WORD_BYTES])
{
    snprintf(copy, WORD_BYTES, "%.*s", (int)length, *next);
    *next += length;
    return length < WORD_BYTES;
}

static bool take_term(const char **next, term_t *term)
{
    bool fits = take(next, strspn(*next, DIGITS), term->number);
    *next += strspn(*next, " \t");
    fits &= take(next, strcspn(*next, SEPARATORS), term->word);
    *next += strspn(*next, SEPARATORS);
    return fits;
}

/*
 * Gives the bytes a second in a unit, or 0 if it is none. Prefixes are decimal, as on a NIC's data
 * sheet. Only its case tells a B for bytes from a b for bits, so "gb/s" could be either.
 */
static double rate_unit(const char *unit)
{
    static const char prefixes[] = "kKmMgGtT";
    const char *prefix = unit[0] ? strchr(prefixes, unit[0]) : NULL;
    bool is_binary = prefix && (unit[1] == 'i' || unit[1] == 'I');
    bool is_lower_case = prefix && (prefix - prefixes) % 2 == 0;
    double scale = 1;
    for (ptrdiff_t i = 0; prefix && i <= (prefix - prefixes) / 2; i++)
        scale *= is_binary ? 1024 : 1000;
    unit += (prefix != NULL) + is_binary;

    if (cc_spells(unit, "bit|bits|bit/s|bits/s|bit/sec|bits/sec") || strcmp(unit, "bps") == 0)
        return scale / 8;
    if (cc_spells(unit, "byte/s|bytes/s|byte/sec|bytes/sec") || strcmp(unit, "Bps") == 0)
        return scale;
    if (!cc_spells(unit, "b/s|b/sec"))
        return 0;
    return unit[0] == 'B' ? scale : is_lower_case ? 0 : scale / 8;
}

static ccomm_status_t refuse(const char *text, const char *problem)
{
    return cc_fail(CCOMM_ERR_INVALID,
                   SETTING " is \"%s\", which %s: give a latency and a rate, such as "
                           "\"10us,12.5GB/s\" or \"10us,100Gb/s\", and add \",host\" for a NIC "
                           "without GPUDirect",
                   text, problem);
}

static ccomm_status_t read_rate(const char *text, const term_t *term, uint64_t *rate)
{
    /* A bare duration is a decimal number in billionths, and its parser ignores the locale. */
    uint64_t billionths;
    if (cc_parse_duration(SETTING, term->number, &billionths) != CCOMM_OK)
        return refuse(text, "has a rate whose number is malformed or ambiguous");
    double bytes = (double)billionths / 1e9 * rate_unit(term->word);
    if (bytes < LEAST_RATE || bytes > MOST_RATE)
        return refuse(text, "has a rate that is not from 1MB/s to 10TB/s");
    *rate = (uint64_t)(bytes + 0.5);
    return CCOMM_OK;
}

static ccomm_status_t read_latency(const char *text, const term_t *term, uint32_t *latency)
{
    char joined[2 * WORD_BYTES];
    snprintf(joined, sizeof joined, "%s%s", term->number, term->word);
    uint64_t duration;
    if (!term->word[0])
        return refuse(text, "has a number without a unit");
    if (cc_parse_duration(SETTING, joined, &duration) != CCOMM_OK)
        return refuse(text, "has a term that is neither a duration nor a rate in bytes (GB/s) or "
                            "bits (Gb/s)");
    if (duration > CC_SECOND)
        return refuse(text, "has a latency above 1s");
    *latency = (uint32_t)duration;
    return CCOMM_OK;
}

ccomm_status_t cc_network_model_parse(const char *text, cc_network_model_t *model)
{
    cc_network_model_t parsed = {0};
    if (cc_spells(text, "|none|" CC_NO_SPELLINGS)) {
        *model = parsed;
        return CCOMM_OK;
    }
    int latencies = 0;
    int rates = 0;
    int memories = 0;
    for (const char *next = text + strspn(text, SEPARATORS); *next;) {
        term_t term;
        ccomm_status_t status = CCOMM_OK;
        if (!take_term(&next, &term)) {
            status = refuse(text, "has a term that is too long");
        } else if (!term.number[0]) {
            memories++;
            parsed.lacks_gpudirect = cc_spells(term.word, "host");
            if (!cc_spells(term.word, "host|gpu|gpudirect"))
                status = refuse(text, "has a term that is not a positive number, gpu or host");
        } else if (rate_unit(term.word) > 0) {
            rates++;
            status = read_rate(text, &term, &parsed.rate);
        } else {
            latencies++;
            status = read_latency(text, &term, &parsed.latency);
        }
        if (status != CCOMM_OK)
            return status;
    }
    if (latencies > 1 || rates > 1 || memories > 1)
        return refuse(text, "has two terms of one kind");
    if (latencies == 0 || rates == 0)
        return refuse(text, rates == 0 ? "has no rate" : "has no latency");
    *model = parsed;
    return CCOMM_OK;
}

/* Prints `value` over 10 to the power of `decimals` exactly. "%g" would heed the locale. */
static void print_decimal(char text[WORD_BYTES], uint64_t value, int decimals)
{
    for (; decimals > 0 && value % 10 == 0; decimals--)
        value /= 10;
    int length = snprintf(text, WORD_BYTES - 1, "%0*" PRIu64, decimals + 1, value);
    if (decimals == 0)
        return;
    char *point = text + length - decimals;
    memmove(point + 1, point, (size_t)decimals + 1);
    *point = '.';
}

cc_network_model_text_t cc_network_model_text(cc_network_model_t model)
{
    cc_network_model_text_t result = {"off"};
    char latency[WORD_BYTES];
    char rate[WORD_BYTES];
    print_decimal(latency, model.latency, 3);
    print_decimal(rate, model.rate, 9);
    if (model.rate != 0)
        snprintf(result.text, sizeof result.text, "%.16s us, %.24s GB/s, %s", latency, rate,
                 model.lacks_gpudirect ? "host" : "gpu");
    return result;
}

uint64_t cc_network_segment_bytes(cc_network_model_t model)
{
    uint64_t time = model.latency / SEGMENTS_IN_A_LATENCY;
    time = time < SEGMENT_TIME ? SEGMENT_TIME : time;
    uint64_t bytes = model.rate / 1000 * time / (CC_SECOND / 1000);
    return bytes < LONGEST_SEGMENT ? (bytes / 4096 + 1) * 4096 : LONGEST_SEGMENT;
}

/* Returns when the direction will have served the segment, after all that it had before. */
static uint64_t occupy(cc_nic_direction_t *direction, cc_segment_t segment, uint64_t duration,
                       uint64_t now)
{
    __atomic_fetch_add(&direction->bytes, segment.bytes, __ATOMIC_RELAXED);
    __atomic_fetch_add(&direction->messages, segment.ends_message, __ATOMIC_RELAXED);
    uint64_t busy_until = __atomic_load_n(&direction->busy_until, __ATOMIC_RELAXED);
    uint64_t end;
    do {
        end = (busy_until > now ? busy_until : now) + duration;
    } while (!__atomic_compare_exchange_n(&direction->busy_until, &busy_until, end, true,
                                          __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return end;
}

/*
 * The two NICs are booked independently. If one waited for the other, it would stand idle while
 * transfers with its other peers could use it.
 */
cc_schedule_t cc_network_schedule(cc_network_model_t model, cc_model_nic_t *own,
                                  cc_model_nic_t *peer, cc_segment_t segment, uint64_t now)
{
    uint64_t duration = (segment.bytes * CC_SECOND + model.rate - 1) / model.rate;
    uint64_t sent = occupy(segment.is_get ? &peer->sent : &own->sent, segment, duration, now);
    uint64_t received =
        occupy(segment.is_get ? &own->received : &peer->received, segment, duration, now);
    uint64_t transmitted = sent > received ? sent : received;
    /* A put's second crossing is its acknowledgement, and a get's first is its request. */
    uint64_t completes = transmitted + 2 * (uint64_t)model.latency;
    return (cc_schedule_t){transmitted, segment.is_get ? completes : transmitted + model.latency,
                           completes};
}
