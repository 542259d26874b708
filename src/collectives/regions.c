/*
 * Registered regions, which peers may read inputs from and write results into. A region has the
 * same index on all ranks, and a table in scratch gives kernels each peer's address for it.
 */
#include "staged_setup.h"

#include <ccomm/collectives/scratch_layout.h>
#include <stdlib.h>

void cc_coll_close_region(const cc_coll_t *coll, cc_coll_region_t *region)
{
    for (int peer = 0; region->imports && peer < coll->size; peer++)
        ccomm_memory_close(region->imports[peer]);
    free((void *)region->imports);
    *region = (cc_coll_region_t){0};
}

ccomm_status_t cc_coll_post_share_and_import(ccomm_setup_t *setup, int peer, ccomm_memory_t *mine,
                                             ccomm_memory_t **theirs)
{
    ccomm_status_t status = ccomm_setup_share(setup, peer, mine);
    return status == CCOMM_OK ? ccomm_setup_import(setup, peer, theirs) : status;
}

static int index_of(const cc_coll_t *coll, const ccomm_memory_t *memory)
{
    for (int i = 0; i < CCOMM_COLL_MAX_REGIONS; i++)
        if (coll->regions[i].memory == memory)
            return i;
    return -1;
}

static ccomm_status_t set_usable(cc_coll_t *coll, uint64_t mask)
{
    ccomm_status_t status = cc_coll_write_region_table(coll, 0, mask);
    if (status == CCOMM_OK)
        coll->usable_regions = mask;
    return status;
}

static ccomm_status_t fail_full(void)
{
    return cc_coll_fail(CCOMM_ERR_LIMIT,
                        "%d regions are registered: deregister the same one on all ranks first",
                        CCOMM_COLL_MAX_REGIONS);
}

static ccomm_status_t report_free_indexes(cc_coll_t *coll, cc_coll_facts_t *facts)
{
    facts->object_id = coll->id;
    for (int i = 0; i < CCOMM_COLL_MAX_REGIONS; i++)
        facts->free_indexes |= (uint64_t)!coll->regions[i].memory << i;
    return CCOMM_OK;
}

static ccomm_status_t post_region(cc_coll_t *coll, ccomm_setup_t *setup)
{
    cc_coll_region_t *region = &coll->new_region;
    region->imports = (ccomm_memory_t **)calloc((size_t)coll->size, sizeof(ccomm_memory_t *));
    if (!region->imports)
        return cc_coll_fail_no_memory();
    ccomm_status_t status = CCOMM_OK;
    for (int peer = 0; peer < coll->size && status == CCOMM_OK; peer++)
        if (peer != coll->rank)
            status =
                cc_coll_post_share_and_import(setup, peer, region->memory, &region->imports[peer]);
    return status;
}

/*
 * Kernels name a region by its index. Ranks deregister at different times, so their free indexes
 * may differ, and the new region takes one that is free on all of them.
 */
static ccomm_status_t agree_on_index(cc_coll_t *coll, const cc_coll_facts_t *facts)
{
    uint64_t common = UINT64_MAX;
    for (int rank = 0; rank < coll->size; rank++) {
        if (facts[rank].object_id != facts[0].object_id)
            return cc_coll_fail(CCOMM_ERR_MISMATCH,
                                "ranks 0 and %d register with different ccomm_coll_t objects: "
                                "register in the same order on all ranks",
                                rank);
        common &= facts[rank].free_indexes;
    }
    if (common == 0)
        return fail_full();
    coll->new_index = __builtin_ctzll(common);
    return CCOMM_OK;
}

/* If this rank cannot map some peer's region, the index stays unusable, and calls use scratch. */
static ccomm_status_t write_region_table(cc_coll_t *coll, cc_coll_facts_t *facts)
{
    (void)facts;
    const cc_coll_region_t *region = &coll->new_region;
    size_t index = (size_t)coll->new_index;
    size_t row = CCOLL_REGION_ADDRESSES + index * (size_t)coll->size;
    for (int peer = 0; peer < coll->size; peer++) {
        uint64_t address = peer == coll->rank ? region->address
                                              : (uintptr_t)cc_coll_address(region->imports[peer]);
        if (!address)
            return set_usable(coll, coll->usable_regions);
        ccomm_status_t status = cc_coll_write_region_table(coll, row + (size_t)peer, address);
        if (status != CCOMM_OK)
            return status;
    }
    ccomm_status_t status =
        cc_coll_write_region_table(coll, CCOLL_REGION_SERIALS + index, region->serial);
    if (status != CCOMM_OK)
        return status;
    return set_usable(coll, coll->usable_regions | (uint64_t)1 << index);
}

static void finish_registration(cc_coll_t *coll, ccomm_status_t status)
{
    if (status == CCOMM_OK) {
        coll->regions[coll->new_index] = coll->new_region;
        return;
    }
    /*
     * It is harmless if this write fails: no plan names the index, and its next registration writes
     * it again.
     */
    if (coll->new_index >= 0) {
        coll->usable_regions &= ~((uint64_t)1 << coll->new_index);
        set_usable(coll, coll->usable_regions);
    }
    cc_coll_close_region(coll, &coll->new_region);
}

static const cc_coll_stage_t stages[] = {
    {report_free_indexes, post_region, agree_on_index},
    {write_region_table, NULL, NULL},
};

static const cc_coll_staged_setup_t registration = {
    CC_COLL_REGISTRATION, stages, sizeof stages / sizeof *stages, finish_registration};

/* Where ranks do not all map each other, no call goes zero-copy, so the peers need not know. */
static ccomm_status_t register_unshared(cc_coll_t *coll)
{
    int index = index_of(coll, NULL);
    if (index < 0)
        return fail_full();
    coll->regions[index] = coll->new_region;
    return CCOMM_OK;
}

static ccomm_status_t begin_registration(cc_coll_t *coll, ccomm_memory_t *memory)
{
    ccomm_memory_info_t info = CCOMM_MEMORY_INFO_INIT;
    ccomm_status_t status = ccomm_memory_info(memory, &info);
    if (status != CCOMM_OK)
        return status;
    if (info.peer >= 0 || index_of(coll, memory) >= 0)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "the region is %s: register each of this rank's once",
                            info.peer >= 0 ? "an import" : "already registered");
    coll->new_index = -1;
    coll->new_region = (cc_coll_region_t){memory, (uintptr_t)info.address, info.bytes, NULL,
                                          ++coll->registrations};
    return cc_coll_all_share_scratch(coll) ? cc_coll_setup_start(coll, &registration)
                                           : register_unshared(coll);
}

static ccomm_status_t register_region(ccomm_coll_t *handle, ccomm_memory_t *memory, bool wait)
{
    cc_coll_t *coll;
    ccomm_status_t status = cc_coll_use_ready(handle, &coll);
    if (status != CCOMM_OK)
        return status;
    status = begin_registration(coll, memory);
    if (status == CCOMM_OK && wait)
        status = cc_coll_setup_advance(coll, true);
    return cc_coll_unuse(coll, status);
}

ccomm_status_t ccomm_coll_register(ccomm_coll_t *coll, ccomm_memory_t *memory)
{
    return register_region(coll, memory, true);
}

ccomm_status_t ccomm_coll_register_start(ccomm_coll_t *coll, ccomm_memory_t *memory)
{
    return register_region(coll, memory, false);
}

static ccomm_status_t deregister_region(cc_coll_t *coll, const ccomm_memory_t *memory)
{
    int index = memory ? index_of(coll, memory) : -1;
    bool is_local = cc_coll_has_local(coll, memory);
    if (index < 0 && !is_local)
        return cc_coll_fail(CCOMM_ERR_INVALID,
                            "the region is not registered with this ccomm_coll_t");
    coll->executor->drain(coll->executor);
    ccomm_status_t status = is_local ? cc_coll_remove_local(coll, memory) : CCOMM_OK;
    if (index < 0 || status != CCOMM_OK)
        return status;
    status = set_usable(coll, coll->usable_regions & ~((uint64_t)1 << index));
    if (status == CCOMM_OK && coll->regions[index].imports)
        status = cc_coll_await_running_calls(coll);
    if (status == CCOMM_OK)
        cc_coll_close_region(coll, &coll->regions[index]);
    return status;
}

ccomm_status_t ccomm_coll_deregister(ccomm_coll_t *handle, ccomm_memory_t *memory)
{
    if (cc_coll_is_inherited(handle))
        return CCOMM_OK;
    cc_coll_t *coll;
    ccomm_status_t status = cc_coll_use(handle, &coll);
    return status == CCOMM_OK ? cc_coll_unuse(coll, deregister_region(coll, memory)) : status;
}

ccoll_place_t cc_coll_find_place(const cc_coll_t *coll, const void *buffer, size_t bytes)
{
    uintptr_t address = (uintptr_t)buffer;
    if (address % sizeof(ccoll_vector_t) != 0)
        return (ccoll_place_t){0};
    for (uint64_t candidates = coll->usable_regions; candidates != 0;
         candidates &= candidates - 1) {
        uint64_t index = (uint64_t)__builtin_ctzll(candidates);
        const cc_coll_region_t *region = &coll->regions[index];
        uintptr_t offset = address - region->address;
        /*
         * A closed region is passed over. Peers still map its old pages, while other memory may now
         * have its address.
         */
        if (offset < region->bytes && bytes <= region->bytes - offset &&
            cc_coll_address(region->memory))
            return (ccoll_place_t){CCOLL_PLACE_VALID | index << CCOLL_PLACE_REGION_SHIFT | offset,
                                   region->serial};
    }
    return cc_coll_find_local_place(coll, buffer, bytes);
}
