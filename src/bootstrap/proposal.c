#include "bootstrap/proposal.h"

#include <ccomm/group.h>

#include <stdlib.h>
#include <string.h>

#include "base/random.h"

/*
 * A child's token is made of its parent's token and a random seed in its roster. Whoever sees the
 * roster pass lacks the first, and the parent's ranks outside the child lack the second.
 */
enum {
    SEED_BYTES = 16
};

static int compare(int one, int other)
{
    return (one > other) - (one < other);
}

static int compare_ranks(const void *one, const void *other)
{
    return compare(*(const int *)one, *(const int *)other);
}

ccomm_status_t cc_split_args_exclude(cc_split_args_t *args, const int *ranks, int count)
{
    if (count == 0)
        return CCOMM_OK;
    int *sorted = malloc((size_t)count * sizeof *sorted);
    if (!sorted)
        return cc_fail_no_memory("the list of excluded ranks");
    memcpy(sorted, ranks, (size_t)count * sizeof *sorted);
    qsort(sorted, (size_t)count, sizeof *sorted, compare_ranks);
    args->excluded = sorted;
    for (int i = 0; i < count; i++)
        if (i == 0 || sorted[i] != sorted[i - 1])
            sorted[args->excluded_count++] = sorted[i];
    return CCOMM_OK;
}

void cc_split_args_free(cc_split_args_t *args)
{
    free(args->excluded);
    *args = (cc_split_args_t){0};
}

bool cc_split_args_includes(const cc_split_args_t *args, int rank)
{
    return args->excluded_count == 0 ||
           !bsearch(&rank, args->excluded, (size_t)args->excluded_count, sizeof rank,
                    compare_ranks);
}

bool cc_split_args_match(const cc_split_args_t *one, const cc_split_args_t *other)
{
    size_t bytes = (size_t)one->excluded_count * sizeof *one->excluded;
    return one->split == other->split && one->excluded_count == other->excluded_count &&
           (bytes == 0 || memcmp(one->excluded, other->excluded, bytes) == 0);
}

int cc_split_args_leader(const cc_split_args_t *args)
{
    int rank = 0;
    while (rank < args->excluded_count && args->excluded[rank] == rank)
        rank++;
    return rank;
}

const char *cc_split_args_name(const cc_split_args_t *args)
{
    return args->split ? "split" : "shrink";
}

void cc_split_args_write(cc_writer_t *body, const cc_split_args_t *args)
{
    cc_write_u32(body, args->split);
    cc_write_u32(body, args->shrinks);
    cc_write_u32(body, (uint32_t)args->color);
    cc_write_u32(body, (uint32_t)args->key);
    cc_group_member_write(body, &args->member);
    cc_write_u32(body, (uint32_t)args->excluded_count);
    for (int i = 0; i < args->excluded_count; i++)
        cc_write_u32(body, (uint32_t)args->excluded[i]);
}

bool cc_split_args_read(cc_reader_t *body, int size, cc_split_args_t *args)
{
    *args = (cc_split_args_t){0};
    args->split = cc_read_u32(body);
    args->shrinks = cc_read_u32(body);
    args->color = (int)cc_read_u32(body);
    args->key = (int)cc_read_u32(body);
    cc_group_member_read(body, &args->member);
    uint32_t count = cc_read_u32(body);
    if (body->failed || count == 0)
        return !body->failed;
    if (count >= (uint32_t)size)
        return false;
    args->excluded = malloc(count * sizeof *args->excluded);
    if (!args->excluded)
        return false;
    for (uint32_t lowest = 0; args->excluded_count < (int)count;) {
        uint32_t rank = cc_read_u32(body);
        if (body->failed || rank < lowest || rank >= (uint32_t)size)
            return false;
        args->excluded[args->excluded_count++] = (int)rank;
        lowest = rank + 1;
    }
    return true;
}

static int compare_participants(const void *first, const void *second)
{
    const cc_split_participant_t *one = first;
    const cc_split_participant_t *other = second;
    int order = compare(one->args->color, other->args->color);
    if (order == 0)
        order = compare(one->args->key, other->args->key);
    return order != 0 ? order : compare(one->rank, other->rank);
}

void cc_split_participants_sort(cc_split_participant_t *participants, int count)
{
    qsort(participants, (size_t)count, sizeof *participants, compare_participants);
}

ccomm_status_t cc_child_rank_table_write(cc_writer_t *body,
                                         const cc_split_participant_t *participants, int count)
{
    unsigned char seed[SEED_BYTES];
    ccomm_status_t status = cc_random(seed, sizeof seed);
    if (status != CCOMM_OK)
        return status;
    if (participants[0].args->color == CCOMM_NO_COLOR)
        count = 0;
    cc_write_bytes(body, seed, sizeof seed);
    cc_write_u32(body, (uint32_t)count);
    for (int i = 0; i < count; i++) {
        cc_write_u32(body, (uint32_t)participants[i].rank);
        cc_group_member_write(body, &participants[i].args->member);
    }
    return body->failed ? cc_fail_no_memory("the list of ranks") : CCOMM_OK;
}

/* `nodes` starts zeroed, and comes to hold 1 + the child's number for each node of the parent. */
static void read_members(cc_reader_t *body, const cc_group_t *parent, int *nodes, cc_group_t *child)
{
    int node_count = 0;
    for (int rank = 0; rank < child->size; rank++) {
        uint32_t old_rank = cc_read_u32(body);
        body->failed |= old_rank >= (uint32_t)parent->size;
        if (body->failed)
            return;
        cc_group_member_read(body, &child->members[rank]);
        int *node = &nodes[parent->members[old_rank].node];
        if (*node == 0)
            *node = ++node_count;
        child->members[rank].node = *node - 1;
        if ((int)old_rank == parent->rank)
            child->rank = rank;
    }
    body->failed |= child->rank < 0;
}

static ccomm_status_t fail_malformed(void)
{
    return cc_fail(CCOMM_ERR_MISMATCH,
                   "the list of the new ranks is malformed: load the same libccomm everywhere");
}

ccomm_status_t cc_child_rank_table_read(cc_reader_t body, const cc_group_t *parent,
                                        cc_group_t *child)
{
    unsigned char seed[SEED_BYTES];
    cc_read_bytes(&body, seed, sizeof seed);
    memcpy(child->token, parent->token, sizeof child->token);
    cc_key_mix(child->token, seed, sizeof seed);
    uint32_t size = cc_read_u32(&body);
    if (body.failed || size > (uint32_t)parent->size)
        return fail_malformed();
    child->rank = -1;
    child->size = (int)size;
    if (size == 0)
        return CCOMM_OK;

    child->members = calloc(size, sizeof *child->members);
    int *nodes = calloc((size_t)parent->size, sizeof *nodes);
    bool allocated = child->members && nodes;
    if (allocated)
        read_members(&body, parent, nodes, child);
    free(nodes);
    if (!allocated)
        return cc_fail_no_memory("the list of ranks");
    return body.failed ? fail_malformed() : CCOMM_OK;
}
