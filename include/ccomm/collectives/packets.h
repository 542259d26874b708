/*
 * The packets algorithm, for short calls. It is NCCL's LL protocol in spirit: each 8-byte word
 * holds 4 bytes of data and a 4-byte flag, so the receiver polls the data itself and no fence is
 * needed. A packet is two such words. The flag is the block's epoch, which counts its rounds.
 *
 * It is enough to alternate between two buffers, because a rank that sends round n + 1 has read
 * round n. In a collective with a root, some ranks send nothing. Such a call has a single round,
 * and the signatures do the flow control: a rank that posts one has finished the call before. All
 * ranks must map each other's scratch.
 *
 * ccoll_run_packets() handles any call. short_call.h handles the commonest with less latency.
 */
#ifndef CCOMM_COLLECTIVES_PACKETS_H
#define CCOMM_COLLECTIVES_PACKETS_H

#include <ccomm/collectives/chunks.h>

/* How many ranks' packets a thread loads at once. */
#define CCOLL_PACKET_UNROLL 4u

typedef struct ccoll_packet_round_s {
    const char *send;
    char *receive;
    uint64_t send_pitch;
    uint64_t receive_pitch;
    uint32_t bytes;
    bool reduces;
    uint32_t flag;
    uint32_t start; /* Where the round's buffer starts in a rank's buffers, in words. */
    uint64_t factor;
} ccoll_packet_round_t;

/* The mask of the other ranks whose packets this rank waits for. */
CCOMM_INLINE uint32_t ccoll_packet_senders(const ccomm_plan_t *plan)
{
    return plan->sources & ~(1u << plan->peers.rank);
}

CCOMM_INLINE bool ccoll_has_arrived(ccomm_words_t packet, uint32_t flag)
{
    return ((uint32_t)(packet.first >> 32) == flag) & ((uint32_t)(packet.second >> 32) == flag);
}

/* The word of a buffer at which the packet lies that has the data of `rank` at offset `at`. */
CCOMM_INLINE uint32_t ccoll_packet_word(const ccomm_plan_t *plan, uint32_t rank, uint32_t at)
{
    uint32_t packet = at / CCOLL_WORD_BYTES;
    return (packet / CCOLL_RUN_PACKETS * plan->peers.size + rank) * CCOLL_RUN_WORDS +
           packet % CCOLL_RUN_PACKETS * 2;
}

CCOMM_INLINE const uint64_t *ccoll_packet_from(const ccomm_plan_t *plan,
                                               const ccoll_packet_round_t *round, uint32_t rank,
                                               uint32_t at)
{
    return plan->packets[plan->peers.rank] + (round->start + ccoll_packet_word(plan, rank, at));
}

/* The slow path of a wait for a packet, which also checks for timeouts and failures. */
CCOLL_OUTLINE ccomm_status_t ccoll_await_packet(const ccomm_plan_t *plan, ccoll_call_t call,
                                                uint32_t rank, const uint64_t *packet,
                                                uint32_t flag)
{
    ccoll_stall_t stall = {0, 0, CCOMM_OK, CCOMM_OK};
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t polls = 1;
         status == CCOMM_OK && !ccoll_has_arrived(ccomm_load_words(packet), flag); polls++)
        if (polls % CCOLL_POLLS_PER_CHECK == 0)
            status = ccoll_check_stall(plan, &call, rank, &stall);
    return status;
}

CCOMM_INLINE ccomm_status_t ccoll_await_packets(const ccoll_block_t *block,
                                                const ccoll_packet_round_t *round, uint32_t at)
{
    const ccomm_plan_t *plan = block->plan;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t rank = 0; rank < plan->peers.size && status == CCOMM_OK; rank++)
        if (ccoll_packet_senders(plan) >> rank & 1)
            status = ccoll_await_packet(plan, ccoll_block_call(block), rank,
                                        ccoll_packet_from(plan, round, rank, at), round->flag);
    return status;
}

/*
 * The word at offset `at` of the input that is meant for `rank`, pre-multiplied if `scales` is set.
 */
CCOMM_INLINE uint64_t ccoll_word_for(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                     uint32_t rank, uint32_t at, bool scales)
{
    uint64_t word = ccoll_load(round->send + rank * round->send_pitch + at, round->bytes - at);
    return scales ? ccoll_scale(plan->type, word, round->factor) : word;
}

CCOMM_INLINE void ccoll_send_packet(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                    uint32_t rank, uint32_t at, uint64_t word)
{
    uint64_t flag = (uint64_t)round->flag << 32;
    ccomm_store_words(plan->packets[rank] +
                          (round->start + ccoll_packet_word(plan, plan->peers.rank, at)),
                      flag | (uint32_t)word, flag | word >> 32);
}

CCOMM_INLINE void ccoll_send_packets(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                     uint32_t at, bool scales)
{
    uint32_t size = plan->peers.size;
    if (plan->targets == 0)
        return;
    if (round->send_pitch == 0) {
        uint64_t word = ccoll_word_for(plan, round, 0, at, scales);
        CCOLL_NO_UNROLL
        for (uint32_t rank = 0; rank < size; rank++)
            if (plan->targets >> rank & 1)
                ccoll_send_packet(plan, round, rank, at, word);
        return;
    }
    CCOLL_NO_UNROLL
    for (uint32_t first = 0; first < size; first += CCOLL_PACKET_UNROLL) {
        uint64_t words[CCOLL_PACKET_UNROLL] = {0};
        CCOLL_EACH(CCOLL_PACKET_UNROLL)
        {
            if (plan->targets >> (first + i) & 1)
                words[i] = ccoll_word_for(plan, round, first + i, at, scales);
        }
        CCOLL_EACH(CCOLL_PACKET_UNROLL)
        {
            if (plan->targets >> (first + i) & 1)
                ccoll_send_packet(plan, round, first + i, at, words[i]);
        }
    }
}

/*
 * Polls the packets of CCOLL_PACKET_UNROLL ranks from `first` on, if they send any, and gives their
 * data. Returns false if one has not arrived after CCOLL_POLLS tries.
 */
CCOMM_INLINE bool ccoll_read_packets(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                     uint32_t first, uint32_t at, uint64_t *words)
{
    const uint64_t *packets = ccoll_packet_from(plan, round, first, at);
    CCOLL_NO_UNROLL
    for (uint32_t polls = 0; polls < CCOLL_POLLS; polls++) {
        ccomm_words_t loaded[CCOLL_PACKET_UNROLL];
        CCOLL_EACH(CCOLL_PACKET_UNROLL)
        {
            loaded[i].first = loaded[i].second = (uint64_t)round->flag << 32;
            if (ccoll_packet_senders(plan) >> (first + i) & 1)
                loaded[i] = ccomm_load_words(packets + i * CCOLL_RUN_WORDS);
        }
        bool arrived = true;
        CCOLL_EACH(CCOLL_PACKET_UNROLL)
        {
            words[i] = (uint32_t)loaded[i].first | loaded[i].second << 32;
            arrived &= ccoll_has_arrived(loaded[i], round->flag);
        }
        if (arrived)
            return true;
    }
    return false;
}

/*
 * What a round does with the words that arrive. Callers pass constants where they can, so that the
 * compiler removes the branches.
 */
typedef struct ccoll_packet_op {
    bool reduces;
    ccomm_type_t type;
    ccomm_op_t op;
} ccoll_packet_op_t;

/* Recomputes an average whose `sum` has overflowed. All its packets have arrived. */
CCOLL_OUTLINE uint64_t ccoll_mean_of_packets(const ccomm_plan_t *plan, const uint64_t *packets,
                                             uint64_t own, ccoll_wide_t sum)
{
    ccoll_scaled_t scaled = {{0}};
    CCOLL_NO_UNROLL
    for (uint32_t rank = 0; rank < plan->peers.size; rank++) {
        ccomm_words_t packet = ccomm_load_words(packets + rank * CCOLL_RUN_WORDS);
        uint64_t word =
            rank == plan->peers.rank ? own : (uint32_t)packet.first | packet.second << 32;
        scaled = ccoll_add_scaled(plan->type, scaled, ccoll_widen(plan->type, word),
                                  plan->peers.size, false);
    }
    return ccoll_finish_mean(plan->type, sum, scaled, plan->peers.size);
}

/*
 * Receives the word at offset `at` from all sources, and reduces or stores it. Returns false if a
 * packet is late, and can then be called again.
 */
CCOMM_INLINE bool ccoll_receive_packets(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                        uint32_t at, ccoll_packet_op_t action)
{
    uint32_t size = plan->peers.size;
    uint32_t left = round->bytes - at;
    if (plan->sources == 0)
        return true;
    uint64_t own = 0;
    if (plan->sources >> plan->peers.rank & 1)
        own = ccoll_word_for(plan, round, plan->peers.rank, at,
                             action.op == CCOMM_OP_PREMULTIPLIED_SUM);
    ccoll_wide_t result = {{0}};
    CCOLL_NO_UNROLL
    for (uint32_t first = 0; first < size; first += CCOLL_PACKET_UNROLL) {
        uint64_t words[CCOLL_PACKET_UNROLL];
        if (!ccoll_read_packets(plan, round, first, at, words))
            return false;
        CCOLL_EACH(CCOLL_PACKET_UNROLL)
        {
            uint64_t word = first + i == plan->peers.rank ? own : words[i];
            if (!(plan->sources >> (first + i) & 1))
                continue;
            if (!action.reduces)
                ccoll_store(round->receive + (first + i) * round->receive_pitch + at, left, word);
            else if (first + i == 0)
                result = ccoll_widen(action.type, word);
            else
                ccoll_apply_op(action.type, action.op, &result, ccoll_widen(action.type, word));
        }
    }
    uint32_t divisor = action.op == CCOMM_OP_AVERAGE ? size : 1;
    if (action.reduces)
        ccoll_store(
            round->receive + at, left,
            ccoll_has_overflowed(action.type, result, divisor)
                ? ccoll_mean_of_packets(plan, ccoll_packet_from(plan, round, 0, at), own, result)
                : ccoll_finish(action.type, result, divisor));
    return true;
}

/*
 * The fast path of a round. A thread sends and receives the words at the same offsets, so a call in
 * place needs no barrier between the two. Gives the offset of the thread's first word that was
 * late, or one past the round's end if none was.
 */
CCOMM_INLINE uint32_t ccoll_exchange_packets(const ccoll_block_t *block,
                                             const ccoll_packet_round_t *round,
                                             ccoll_packet_op_t action)
{
    uint32_t start = block->team.rank * CCOLL_WORD_BYTES;
    uint32_t stride = block->team.size * CCOLL_WORD_BYTES;
    CCOLL_NO_UNROLL
    for (uint32_t at = start; at < round->bytes; at += stride)
        ccoll_send_packets(block->plan, round, at, false);
    uint32_t at = start;
    CCOLL_NO_UNROLL
    while (at < round->bytes && ccoll_receive_packets(block->plan, round, at, action))
        at += stride;
    return at;
}

/*
 * Describes the next round, and removes what it completes from `left`. An all-reduce in two hops
 * alternates between a reduce-scatter and, when `gathers` is set, an all-gather of the same chunks.
 * A remainder too short to give each rank a word takes one hop.
 */
CCOMM_INLINE ccoll_packet_round_t ccoll_next_round(const ccoll_block_t *block, ccomm_range_t *left,
                                                   bool *gathers)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t flag = block->state >> CCOLL_EPOCH_SHIFT;
    uint32_t room = plan->packet_words * CCOLL_WORD_BYTES;
    uint32_t size = plan->peers.size;
    ccoll_packet_round_t round = {plan->send + left->offset,
                                  plan->receive + left->offset,
                                  plan->send_pitch,
                                  plan->receive_pitch,
                                  left->bytes < room ? (uint32_t)left->bytes : room,
                                  ccoll_reduces(plan),
                                  flag,
                                  (2 * block->index + (flag & 1)) * size * 2 * plan->packet_words,
                                  0};
    uint32_t done = round.bytes;
    if (plan->packet_hops == 2 && left->bytes >= size * CCOLL_WORD_BYTES) {
        round.bytes = left->bytes < size * room
                          ? (uint32_t)left->bytes / size & ~(CCOLL_WORD_BYTES - 1)
                          : room;
        char *own = round.receive + plan->peers.rank * round.bytes;
        if (*gathers) {
            round.send = own;
            round.receive_pitch = round.bytes;
        } else {
            round.send_pitch = round.bytes;
            round.receive = own;
        }
        done = *gathers ? size * round.bytes : 0;
        round.reduces = !*gathers;
        *gathers = !*gathers;
    }
    left->offset += done;
    left->bytes -= done;
    return round;
}

/*
 * The slow path of a round, which does what ccoll_exchange_packets() does from `start` on, for any
 * type and any length of wait. A block of 1024 threads spills every value that lives across a call.
 * So all rare cases share this one call, and it recomputes the round from its arguments.
 */
CCOLL_OUTLINE ccomm_status_t ccoll_finish_packets(ccoll_block_t block, ccomm_range_t left,
                                                  bool gathers, uint32_t start, bool has_sent)
{
    const ccomm_plan_t *plan = block.plan;
    ccoll_packet_round_t round = ccoll_next_round(&block, &left, &gathers);
    uint32_t stride = block.team.size * CCOLL_WORD_BYTES;
    ccoll_packet_op_t action = {round.reduces, plan->type, round.reduces ? plan->op : CCOMM_OP_SUM};
    bool scales = action.op == CCOMM_OP_PREMULTIPLIED_SUM;
    ccomm_status_t status = CCOMM_OK;
    round.factor = scales ? ccoll_factor(plan) : 0;
    CCOLL_NO_UNROLL
    for (uint32_t at = start; !has_sent && at < round.bytes; at += stride)
        ccoll_send_packets(plan, &round, at, scales);
    CCOLL_NO_UNROLL
    for (uint32_t at = start; at < round.bytes && status == CCOMM_OK;) {
        if (ccoll_receive_packets(plan, &round, at, action))
            at += stride;
        else
            status = ccoll_await_packets(&block, &round, at);
    }
    return status;
}

/* Whether a round has a specialised fast path. ccoll_finish_packets() handles all the others. */
CCOMM_INLINE bool ccoll_is_common_round(const ccomm_plan_t *plan, bool reduces)
{
    return !reduces ||
           (plan->op == CCOMM_OP_SUM && plan->type >= CCOMM_FLOAT16 && plan->type <= CCOMM_FLOAT32);
}

CCOMM_INLINE uint32_t ccoll_exchange_common_round(const ccoll_block_t *block,
                                                  const ccoll_packet_round_t *round)
{
    ccoll_packet_op_t floats = {true, CCOMM_FLOAT32, CCOMM_OP_SUM};
    ccoll_packet_op_t bfloats = {true, CCOMM_BFLOAT16, CCOMM_OP_SUM};
    ccoll_packet_op_t halves = {true, CCOMM_FLOAT16, CCOMM_OP_SUM};
    ccoll_packet_op_t bytes = {false, CCOMM_UINT8, CCOMM_OP_SUM};
    if (!round->reduces)
        return ccoll_exchange_packets(block, round, bytes);
    if (block->plan->type == CCOMM_FLOAT32)
        return ccoll_exchange_packets(block, round, floats);
    if (block->plan->type == CCOMM_BFLOAT16)
        return ccoll_exchange_packets(block, round, bfloats);
    return ccoll_exchange_packets(block, round, halves);
}

/* Whether a round is one of the last two before the epoch restarts, or of the first two after. */
CCOMM_INLINE bool ccoll_is_near_restart(uint32_t epoch)
{
    return (epoch + 1) % CCOLL_LAST_EPOCH < 4;
}

/*
 * Runs such a round. Each of the last two clears the buffer that it has read, so that old flags
 * cannot pass for new ones. No peer writes there again before it has heard from this rank, and the
 * fences order the two. A barrier would be simpler, but a broadcast's root must wait for nobody.
 */
CCOLL_OUTLINE ccomm_status_t ccoll_round_near_restart(ccoll_block_t block, ccomm_range_t left,
                                                      bool gathers)
{
    const ccomm_plan_t *plan = block.plan;
    uint32_t epoch = block.state >> CCOLL_EPOCH_SHIFT;
    ccoll_fence();
    ccomm_status_t status = ccomm_team_agree(
        block.team,
        ccoll_finish_packets(block, left, gathers, block.team.rank * CCOLL_WORD_BYTES, false));
    if (status != CCOMM_OK || epoch < CCOLL_LAST_EPOCH - 1)
        return status;
    uint32_t count = plan->peers.size * plan->packet_words;
    uint64_t *packets =
        plan->packets[plan->peers.rank] + (uint64_t)2 * (2 * block.index + (epoch & 1)) * count;
    CCOLL_NO_UNROLL
    for (uint32_t i = block.team.rank; i < count; i += block.team.size)
        ccomm_store_words(packets + 2 * i, 0, 0);
    ccomm_team_sync(block.team);
    ccoll_fence();
    return CCOMM_OK;
}

/* Runs the next round. The status covers only the calling thread's words. */
CCOMM_INLINE ccomm_status_t ccoll_packet_round(ccoll_block_t *block, ccomm_range_t *left,
                                               bool *gathers)
{
    const ccomm_plan_t *plan = block->plan;
    if (block->state >> CCOLL_EPOCH_SHIFT == CCOLL_LAST_EPOCH)
        block->state -= CCOLL_LAST_EPOCH << CCOLL_EPOCH_SHIFT;
    block->state += 1u << CCOLL_EPOCH_SHIFT;
    ccomm_range_t was_left = *left;
    bool gathered = *gathers;
    ccoll_packet_round_t round = ccoll_next_round(block, left, gathers);
    if (CCOLL_UNLIKELY(ccoll_is_near_restart(round.flag)))
        return ccoll_round_near_restart(*block, was_left, gathered);

    bool is_common = ccoll_is_common_round(plan, round.reduces);
    uint32_t at = is_common ? ccoll_exchange_common_round(block, &round)
                            : block->team.rank * CCOLL_WORD_BYTES;
    return at < round.bytes ? ccoll_finish_packets(*block, was_left, gathered, at, is_common)
                            : CCOMM_OK;
}

/* Compares the signatures after the last round, whose `status` this thread gives. */
CCOMM_INLINE ccomm_status_t ccoll_verify_packets(ccoll_block_t *block, ccomm_status_t status)
{
    ccoll_defer_needless_waits(block);
    if (status == CCOMM_OK)
        status = ccoll_verify_signatures(block, CCOLL_ALL);
    return block->state & CCOLL_DEFERRED ? ccoll_agree_on_waits(block, status) : status;
}

/* Runs all rounds. The status may cover only the calling thread's words. */
CCOMM_INLINE ccomm_status_t ccoll_run_packets(ccoll_block_t *block)
{
    ccomm_range_t left = ccoll_block_range(block);
    CCOLL_NO_UNROLL
    for (bool gathers = false;;) {
        ccomm_status_t status = ccoll_packet_round(block, &left, &gathers);
        if (left.bytes != 0)
            status = ccomm_team_agree(block->team, status);
        if (left.bytes == 0 || status != CCOMM_OK)
            return ccoll_verify_packets(block, status);
    }
}

CCOMM_INLINE ccomm_status_t ccoll_perform_in_packets(ccomm_team_t team, const ccomm_plan_t *plan,
                                                     uint32_t block_index, uint64_t generation)
{
    ccoll_block_t block = {team, plan, block_index, 0, 0};
    /* The load of the input's first words overlaps the claim of the block. */
    ccomm_range_t range = ccoll_block_range(&block);
    if (team.rank * CCOLL_WORD_BYTES < range.bytes)
        ccoll_prefetch(plan->send + range.offset + team.rank * CCOLL_WORD_BYTES);
    ccomm_status_t status = ccoll_begin_call(&block, generation, false);
    return status == CCOMM_OK ? ccoll_end_call(&block, ccoll_run_packets(&block)) : status;
}

#endif
