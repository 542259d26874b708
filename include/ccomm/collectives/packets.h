/*
 * Rounds of words that carry their own flag, for the collectives in which every rank hears from
 * every other. That is also the flow control: whoever sends round n + 1 has read round n, so two
 * buffers in turn are enough. All ranks must be mapped.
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
    uint32_t start; /* Of rank 0's packets, in words. */
    uint32_t pitch; /* From one rank's to the next. */
    uint64_t factor;
} ccoll_packet_round_t;

/* Every packet that was sent has been read, and no rank sends again before all have cleared. */
CCOLL_OUTLINE ccomm_status_t ccoll_clear_packets(ccoll_block_t block)
{
    const ccomm_plan_t *plan = block.plan;
    uint32_t count = 2 * plan->peers.size * plan->packet_words;
    uint64_t *packets = plan->packets[plan->peers.rank] + (uint64_t)2 * block.index * count;
    ccomm_status_t status = CCOMM_OK;
    CCOLL_NO_UNROLL
    for (uint32_t i = block.team.rank; i < count; i += block.team.size)
        ccomm_store_words(packets + 2 * i, 0, 0);
    ccomm_team_sync(block.team);
    CCOLL_NO_UNROLL
    for (uint32_t rank = block.team.rank; rank < plan->peers.size; rank += block.team.size)
        ccomm_mem_signal(ccomm_team_thread(), ccoll_channel(&block, rank));
    CCOLL_NO_UNROLL
    for (uint32_t rank = block.team.rank; rank < plan->peers.size; rank += block.team.size)
        if (status == CCOMM_OK)
            status = ccoll_wait(&block, rank);
    return ccomm_team_agree(block.team, status);
}

CCOMM_INLINE bool ccoll_has_arrived(ccomm_words_t packet, uint32_t flag)
{
    return ((uint32_t)(packet.first >> 32) == flag) & ((uint32_t)(packet.second >> 32) == flag);
}

CCOMM_INLINE const uint64_t *ccoll_packet_from(const ccomm_plan_t *plan,
                                               const ccoll_packet_round_t *round, uint32_t rank,
                                               uint32_t at)
{
    return plan->packets[plan->peers.rank] + (round->start + rank * round->pitch + at / 4);
}

/* Waits for a rank's packet with checks, once polling alone has gone on for too long. */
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
        if (rank != plan->peers.rank)
            status = ccoll_await_packet(plan, ccoll_block_call(block), rank,
                                        ccoll_packet_from(plan, round, rank, at), round->flag);
    return status;
}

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
                          (round->start + plan->peers.rank * round->pitch + at / 4),
                      flag | (uint32_t)word, flag | word >> 32);
}

CCOMM_INLINE void ccoll_send_packets(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                     uint32_t at, bool scales)
{
    uint32_t size = plan->peers.size;
    if (round->send_pitch == 0) {
        uint64_t word = ccoll_word_for(plan, round, 0, at, scales);
        CCOLL_NO_UNROLL
        for (uint32_t rank = 0; rank < size; rank++)
            if (rank != plan->peers.rank)
                ccoll_send_packet(plan, round, rank, at, word);
        return;
    }
    CCOLL_NO_UNROLL
    for (uint32_t first = 0; first < size; first += CCOLL_PACKET_UNROLL) {
        uint64_t words[CCOLL_PACKET_UNROLL] = {0};
        CCOLL_EACH(CCOLL_PACKET_UNROLL)
        {
            if (first + i < size)
                words[i] = ccoll_word_for(plan, round, first + i, at, scales);
        }
        CCOLL_EACH(CCOLL_PACKET_UNROLL)
        {
            if (first + i < size && first + i != plan->peers.rank)
                ccoll_send_packet(plan, round, first + i, at, words[i]);
        }
    }
}

/* Gives the words of a batch of ranks from `first` on, but for this rank's, unless one is late. */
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
            if (first + i < plan->peers.size && first + i != plan->peers.rank)
                loaded[i] = ccomm_load_words(packets + i * round->pitch);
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

/* What a round does with the words that arrive. Callers pass constants where they can. */
typedef struct ccoll_packet_op {
    bool reduces;
    ccomm_type_t type;
    ccomm_op_t op;
} ccoll_packet_op_t;

/* Forms an average again, once all its packets have arrived and their `sum` has overflowed. */
CCOLL_OUTLINE uint64_t ccoll_mean_of_packets(const ccomm_plan_t *plan, const uint64_t *packets,
                                             uint32_t pitch, uint64_t own, ccoll_wide_t sum)
{
    ccoll_scaled_t scaled = {{0}};
    CCOLL_NO_UNROLL
    for (uint32_t rank = 0; rank < plan->peers.size; rank++) {
        ccomm_words_t packet = ccomm_load_words(packets + rank * pitch);
        uint64_t word =
            rank == plan->peers.rank ? own : (uint32_t)packet.first | packet.second << 32;
        scaled = ccoll_add_scaled(plan->type, scaled, ccoll_widen(plan->type, word),
                                  plan->peers.size, false);
    }
    return ccoll_finish_mean(plan->type, sum, scaled, plan->peers.size);
}

/* Returns false if a packet is late, and can then be called again. */
CCOMM_INLINE bool ccoll_receive_packets(const ccomm_plan_t *plan, const ccoll_packet_round_t *round,
                                        uint32_t at, ccoll_packet_op_t action)
{
    uint32_t size = plan->peers.size;
    uint32_t left = round->bytes - at;
    uint64_t own =
        ccoll_word_for(plan, round, plan->peers.rank, at, action.op == CCOMM_OP_PREMULTIPLIED_SUM);
    ccoll_wide_t result = {{0}};
    CCOLL_NO_UNROLL
    for (uint32_t first = 0; first < size; first += CCOLL_PACKET_UNROLL) {
        uint64_t words[CCOLL_PACKET_UNROLL];
        if (!ccoll_read_packets(plan, round, first, at, words))
            return false;
        CCOLL_EACH(CCOLL_PACKET_UNROLL)
        {
            uint64_t word = first + i == plan->peers.rank ? own : words[i];
            if (first + i >= size)
                break;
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
        ccoll_store(round->receive + at, left,
                    ccoll_has_overflowed(action.type, result, divisor)
                        ? ccoll_mean_of_packets(plan, ccoll_packet_from(plan, round, 0, at),
                                                round->pitch, own, result)
                        : ccoll_finish(action.type, result, divisor));
    return true;
}

/*
 * A member sends and receives the same words, so buffers in place need no barrier. This is for the
 * common cases, and gives the place of the member's first late word, if there is one.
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
 * Takes the next round from what is `left`. An all-reduce in two hops is a reduce-scatter and then,
 * with `gathers` set, an all-gather of the same chunks. What does not divide takes one hop.
 */
CCOMM_INLINE ccoll_packet_round_t ccoll_next_round(const ccoll_block_t *block, ccomm_range_t *left,
                                                   bool *gathers)
{
    const ccomm_plan_t *plan = block->plan;
    uint32_t flag = block->state >> CCOLL_EPOCH_SHIFT;
    uint32_t pitch = 2 * plan->packet_words;
    uint32_t room = plan->packet_words * CCOLL_WORD_BYTES;
    uint32_t size = plan->peers.size;
    ccoll_packet_round_t round = {plan->send + left->offset,
                                  plan->receive + left->offset,
                                  plan->send_pitch,
                                  plan->receive_pitch,
                                  left->bytes < room ? (uint32_t)left->bytes : room,
                                  ccoll_reduces(plan),
                                  flag,
                                  (2 * block->index + (flag & 1)) * size * pitch,
                                  pitch,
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
 * ccoll_exchange_packets() from `start` on, for any type and any wait. A block of 1024 threads
 * spills whatever lives across a call, so this is one call, and it works out the round for itself.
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

/* Whether a round has code of its own. The others are all left to ccoll_finish_packets(). */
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

CCOMM_INLINE ccomm_status_t ccoll_packet_round(ccoll_block_t *block, ccomm_range_t *left,
                                               bool *gathers)
{
    const ccomm_plan_t *plan = block->plan;
    if (block->state >> CCOLL_EPOCH_SHIFT == CCOLL_LAST_EPOCH) {
        ccomm_status_t status = ccoll_clear_packets(*block);
        if (status != CCOMM_OK)
            return status;
        block->state -= CCOLL_LAST_EPOCH << CCOLL_EPOCH_SHIFT;
    }
    block->state += 1u << CCOLL_EPOCH_SHIFT;
    ccomm_range_t was_left = *left;
    bool gathered = *gathers;
    ccoll_packet_round_t round = ccoll_next_round(block, left, gathers);

    bool is_common = ccoll_is_common_round(plan, round.reduces);
    uint32_t at = is_common ? ccoll_exchange_common_round(block, &round)
                            : block->team.rank * CCOLL_WORD_BYTES;
    return at < round.bytes ? ccoll_finish_packets(*block, was_left, gathered, at, is_common)
                            : CCOMM_OK;
}

/* The first words travel from memory while the lane is claimed. */
CCOMM_INLINE void ccoll_prefetch_input(const ccoll_block_t *block)
{
    ccomm_range_t range = ccoll_block_range(block);
    if (block->team.rank * CCOLL_WORD_BYTES < range.bytes)
        ccoll_prefetch(block->plan->send + range.offset + block->team.rank * CCOLL_WORD_BYTES);
}

/* Ends a short call in which some member's packet or signature was late, or was not as expected. */
CCOLL_OUTLINE ccomm_status_t ccoll_finish_short_call(ccoll_block_t block, bool gathered,
                                                     uint32_t at)
{
    ccomm_range_t left = ccoll_block_range(&block);
    ccomm_status_t status = ccoll_finish_packets(block, left, gathered, at, true);
    bool gathers = block.plan->packet_hops == 2 && !gathered;
    if (gathers)
        status = ccomm_team_agree(block.team, status);
    if (gathers && status == CCOMM_OK)
        status = ccoll_packet_round(&block, &left, &gathers);
    return ccoll_end_call(&block,
                          status == CCOMM_OK ? ccoll_verify_signatures(&block, CCOLL_ALL) : status);
}

CCOMM_INLINE bool ccoll_poll_signature(const ccoll_block_t *block, uint32_t rank)
{
    const uint64_t *theirs =
        block->plan->mailboxes[rank].in + ccoll_signature_word(block->index, block->state);
    ccomm_words_t own = ccoll_signature(block->plan, block->number);
    CCOLL_NO_UNROLL
    for (uint32_t polls = 0; polls < CCOLL_POLLS; polls++) {
        ccomm_words_t seen = ccomm_load_words(theirs);
        if ((seen.first == own.first) & (seen.second == own.second))
            return true;
    }
    return false;
}

/*
 * A call of one common round for each of its `hops`, as ccoll_begin_call(), ccoll_packet_round()
 * and ccoll_end_call() would make it. Those keep values across calls for their rare cases, and the
 * spills would add to the latency. If anything is unusual at the start, this gives CCOMM_PENDING
 * and has had no effect.
 */
CCOMM_INLINE ccomm_status_t ccoll_try_short_call(ccomm_team_t team, const ccomm_plan_t *plan,
                                                 uint32_t block_index, uint32_t hops)
{
    ccoll_block_t block = {team, plan, block_index, 0, 0};
    ccomm_range_t left = ccoll_block_range(&block);
    ccoll_prefetch_input(&block);
    uint64_t *state = ccoll_block_state(plan, block.index);
    uint32_t rank = ccoll_rank_from_last(team);
    bool posts_signature = (rank < plan->peers.size) & (rank != plan->peers.rank);
    uint64_t *out = posts_signature ? plan->mailboxes[rank].out : 0;
    uint64_t before;
    ccomm_words_t words;
    bool is_usual = ccoll_try_claim(team, plan, state, &before, &words);
    block.state = (uint32_t)words.first;
    block.number = words.second + 1;
    is_usual &= !(block.state & CCOLL_DEFERRED) &
                ((block.state >> CCOLL_EPOCH_SHIFT) + hops <= CCOLL_LAST_EPOCH);
    if (ccomm_team_agree(team, is_usual ? CCOMM_OK : CCOMM_PENDING) != CCOMM_OK) {
        if (team.rank == 0 && !(before & CCOLL_BUSY))
            ccoll_store_relaxed(state, before);
        return CCOMM_PENDING;
    }

    if (posts_signature) {
        ccomm_words_t signature = ccoll_signature(plan, block.number);
        ccomm_store_words(out + ccoll_signature_word(block.index, block.state), signature.first,
                          signature.second);
    }
    CCOLL_UNROLL
    for (uint32_t hop = 0; hop < hops; hop++) {
        block.state += 1u << CCOLL_EPOCH_SHIFT;
        bool gathers = hop == 1;
        ccoll_packet_round_t round = ccoll_next_round(&block, &left, &gathers);
        if (hop == 1)
            round.reduces = false; /* So that the compiler knows it. */
        uint32_t at = ccoll_exchange_common_round(&block, &round);
        bool is_done = at >= round.bytes &&
                       (!posts_signature || hop + 1 < hops || ccoll_poll_signature(&block, rank));
        if (CCOLL_UNLIKELY(ccomm_team_agree(team, is_done ? CCOMM_OK : CCOMM_PENDING) != CCOMM_OK))
            return ccoll_finish_short_call(block, hop == 1, at);
    }
    if (team.rank == 0)
        ccomm_store_words(state, (uint64_t)plan->serial << 32 | (block.state ^ CCOLL_ODD_CALL),
                          block.number);
    return CCOMM_OK;
}

CCOMM_INLINE bool ccoll_is_short_call(const ccomm_plan_t *plan, uint32_t threads)
{
    uint32_t grain =
        plan->packet_hops == 2 ? plan->peers.size * CCOLL_WORD_BYTES : CCOLL_WORD_BYTES;
    bool divides =
        plan->packet_hops == 1 || (plan->bytes % grain == 0 && plan->block_bytes % grain == 0);
    return plan->algorithm == CCOMM_ALGORITHM_PACKETS && divides &&
           plan->block_bytes <= (uint64_t)plan->packet_words * grain &&
           plan->peers.size <= threads && ccoll_is_common_round(plan, ccoll_reduces(plan));
}

CCOMM_INLINE ccomm_status_t ccoll_perform_in_packets(ccomm_team_t team, const ccomm_plan_t *plan,
                                                     uint32_t block_index, uint64_t generation)
{
    ccoll_block_t block = {team, plan, block_index, 0, 0};
    ccoll_prefetch_input(&block);
    ccomm_status_t status = ccoll_begin_call(&block, generation);
    if (status != CCOMM_OK)
        return status;
    ccomm_range_t left = ccoll_block_range(&block);
    CCOLL_NO_UNROLL
    for (bool gathers = false;;) {
        status = ccoll_packet_round(&block, &left, &gathers);
        if (left.bytes != 0)
            status = ccomm_team_agree(team, status);
        if (left.bytes == 0 || status != CCOMM_OK)
            break;
    }
    if (status == CCOMM_OK)
        status = ccoll_verify_signatures(&block, CCOLL_ALL);
    return ccoll_end_call(&block, status);
}

#endif
