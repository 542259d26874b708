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

ccomm_status_t cc_proposal_exclude(cc_proposal_t *proposal, const int *ranks, int count)
{
    if (count == 0)
        return CCOMM_OK;
    int *sorted = malloc((size_t)count * sizeof *sorted);
    if (!sorted)
        return cc_fail_no_memory("the list of excluded ranks");
    memcpy(sorted, ranks, (size_t)count * sizeof *sorted);
    qsort(sorted, (size_t)count, sizeof *sorted, compare_ranks);
    proposal->excluded = sorted;
    for (int i = 0; i < count; i++)
        if (i == 0 || sorted[i] != sorted[i - 1])
            sorted[proposal->excluded_count++] = sorted[i];
    return CCOMM_OK;
}

void cc_proposal_free(cc_proposal_t *proposal)
{
    free(proposal->excluded);
    *proposal = (cc_proposal_t){0};
}

bool cc_proposal_includes(const cc_proposal_t *proposal, int rank)
{
    return proposal->excluded_count == 0 ||
           !bsearch(&rank, proposal->excluded, (size_t)proposal->excluded_count, sizeof rank,
                    compare_ranks);
}

bool cc_proposals_match(const cc_proposal_t *one, const cc_proposal_t *other)
{
    size_t bytes = (size_t)one->excluded_count * sizeof *one->excluded;
    return one->split == other->split && one->excluded_count == other->excluded_count &&
           (bytes == 0 || memcmp(one->excluded, other->excluded, bytes) == 0);
}

int cc_proposal_leader(const cc_proposal_t *proposal)
{
    int rank = 0;
    while (rank < proposal->excluded_count && proposal->excluded[rank] == rank)
        rank++;
    return rank;
}

const char *cc_proposal_name(const cc_proposal_t *proposal)
{
    return proposal->split ? "split" : "shrink";
}

void cc_proposal_write(cc_writer_t *body, const cc_proposal_t *proposal)
{
    cc_write_u32(body, proposal->split);
    cc_write_u32(body, proposal->shrinks);
    cc_write_u32(body, (uint32_t)proposal->colour);
    cc_write_u32(body, (uint32_t)proposal->key);
    cc_peer_info_write(body, &proposal->member);
    cc_write_u32(body, (uint32_t)proposal->excluded_count);
    for (int i = 0; i < proposal->excluded_count; i++)
        cc_write_u32(body, (uint32_t)proposal->excluded[i]);
}

bool cc_proposal_read(cc_reader_t *body, int size, cc_proposal_t *proposal)
{
    *proposal = (cc_proposal_t){0};
    proposal->split = cc_read_u32(body);
    proposal->shrinks = cc_read_u32(body);
    proposal->colour = (int)cc_read_u32(body);
    proposal->key = (int)cc_read_u32(body);
    cc_peer_info_read(body, &proposal->member);
    uint32_t count = cc_read_u32(body);
    if (body->failed || count == 0)
        return !body->failed;
    if (count >= (uint32_t)size)
        return false;
    proposal->excluded = malloc(count * sizeof *proposal->excluded);
    if (!proposal->excluded)
        return false;
    for (uint32_t lowest = 0; proposal->excluded_count < (int)count;) {
        uint32_t rank = cc_read_u32(body);
        if (body->failed || rank < lowest || rank >= (uint32_t)size)
            return false;
        proposal->excluded[proposal->excluded_count++] = (int)rank;
        lowest = rank + 1;
    }
    return true;
}

static int compare_entrants(const void *first, const void *second)
{
    const cc_entrant_t *one = first;
    const cc_entrant_t *other = second;
    int order = compare(one->proposal->colour, other->proposal->colour);
    if (order == 0)
        order = compare(one->proposal->key, other->proposal->key);
    return order != 0 ? order : compare(one->rank, other->rank);
}

void cc_entrants_sort(cc_entrant_t *entrants, int count)
{
    qsort(entrants, (size_t)count, sizeof *entrants, compare_entrants);
}

ccomm_status_t cc_child_roster_write(cc_writer_t *body, const cc_entrant_t *entrants, int count)
{
    unsigned char seed[SEED_BYTES];
    ccomm_status_t status = cc_random(seed, sizeof seed);
    if (status != CCOMM_OK)
        return status;
    if (entrants[0].proposal->colour == CCOMM_NO_COLOR)
        count = 0;
    cc_write_bytes(body, seed, sizeof seed);
    cc_write_u32(body, (uint32_t)count);
    for (int i = 0; i < count; i++) {
        cc_write_u32(body, (uint32_t)entrants[i].rank);
        cc_peer_info_write(body, &entrants[i].proposal->member);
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
        cc_peer_info_read(body, &child->members[rank]);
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

ccomm_status_t cc_child_roster_read(cc_reader_t body, const cc_group_t *parent, cc_group_t *child)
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
