#include "cuda/launch.h"
#include "cuda/reduce.h"
#include "ops/beams/rules.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = kMaxBeams, kMovedWords = 4096;

VK_DEVICE Rules read_rules(const Tensor& rules, int request) {
  const auto field = [&](int i) { return load(rules.at<int32_t>(request, i)); };
  return {field(0), field(1), field(2), field(3), field(4), field(5), field(6), field(7), field(8)};
}

// A block for each beam.
VK_KERNEL(kThreads, 1) ban_kernel(const BannedTokensParams p) {
  const int beams = p.paths.shape[2], positions = p.paths.shape[3], request = block_index() / beams;
  const Rules rules = read_rules(p.rules, request);
  const int given = load(p.cursor.at<int32_t>(request, kPosition, 0)),
            position = given < positions ? given : -1;
  const int32_t* const path = p.paths.at<int32_t>(request, kPathTokens, block_index() % beams);
  const auto token = [=](int i) { return load(path + i); };
  int32_t* const banned = p.banned.at<int32_t>(block_index());
  const int end = thread_index() ? rules.other_eos : rules.eos;
  if (thread_index() < 2)
    store(banned + thread_index(), 0 <= position && position < rules.min_new_tokens ? end : -1);
  for (int i = thread_index(); i < positions; i += kThreads)
    store(banned + 2 + i, i <= position && rules.bans(i, position, token) ? token(i) : -1);
}

struct alignas(16) Child {
  float score;
  int parent, token, unused;
};

struct Shared {
  Child children[kMaxBeams];
  uint64_t scratch[kThreads / 32];
  int moved[kMovedWords];
};

// Gives each open beam its parent's path, as many positions at a time as shared memory holds.
VK_DEVICE void follow_parents(const Tensor& paths, Shared& shared, int open, int length) {
  const int most = kMovedWords / (2 * open);
  for (int first = 0; first < length; first += most) {
    const int count = min(most, length - first);
    const auto place = [&](int i, int beam) {
      return paths.at<int32_t>(block_index(), i / count % 2, beam, first + i % count);
    };
    for (int i = thread_index(); i < 2 * open * count; i += kThreads)
      store(shared.moved + i, load(place(i, load(&shared.children[i / count / 2].parent))));
    sync_block();
    for (int i = thread_index(); i < 2 * open * count; i += kThreads)
      store(place(i, i / count / 2), load(shared.moved + i));
    sync_block();
  }
}

// A block for each request, and a thread for each beam, which offers its best candidate that is left.
VK_KERNEL(kThreads, 1) advance_kernel(const AdvanceBeamsParams p) {
  Shared& shared = *shared_memory<Shared>();
  const int request = block_index(), beam = thread_index(), beams = p.scores.shape[1],
            count = p.tokens.shape[1];
  const int64_t row = int64_t{request} * beams + beam;
  const Rules rules = read_rules(p.rules, request);
  const int position = load(p.cursor.at<int32_t>(request, kPosition, 0));
  const float score = beam < beams ? load(p.scores.at<float>(request, beam)) : -kInfinity;
  const bool alive = score > -kInfinity;
  const float leading = alive ? load(p.log_probs.at<float>(row)) : 0;
  const uint64_t health = block_reduce<Max, kThreads>(uint64_t{alive} + (leading != leading), shared.scratch);
  if (!health || position < 0 || position >= p.paths.shape[3]) return;

  const bool broken = health == 2, last = position + 1 >= min(rules.max_new_tokens, p.paths.shape[3]);
  const int forced = rules.forced_at(position);
  float* const entries = p.ranked.at<float>(request, position % p.ranked.shape[1]);
  int taken = 0, open = 0;
  for (int rank = 0; rank < count; ++rank) {
    Child child{-kInfinity, beam, forced, 0};
    float log_prob = 0;
    if (alive && !broken && rank < rules.candidates() && taken < (forced < 0 ? count : 1)) {
      child.score = score + (forced < 0 ? load(p.gains.at<float>(row, taken)) : 0);
      if (forced < 0)
        child.token = load(p.tokens.at<int64_t>(row, taken)),
        log_prob = load(p.log_probs.at<float>(row, taken));
    }
    // By score, and then by the lower beam. The last bit tells every thread whether the winner goes on.
    const bool goes_on = !last && !rules.ends(child.token) && open < min(rules.beams, beams);
    const uint64_t key = child.score > -kInfinity
                             ? uint64_t{rank_of(child.score)} << 32 | (kThreads - beam) << 1 | goes_on
                             : 0;
    const uint64_t best = block_reduce<Max, kThreads>(key, shared.scratch);
    if (best ? key == best : beam == 0) {
      const float entry[] = {broken ? kNan
                             : best ? child.score
                                    : -kInfinity,
                             static_cast<float>(beam), best ? static_cast<float>(child.token) : 0,
                             best ? log_prob : 0};
      VK_UNROLLED (int i = 0; i < 4; ++i) store(entries + rank * p.ranked.strides[2] + i, entry[i]);
      if (best & 1) store(shared.children + open, child);
      taken += best != 0;
    }
    open += best & 1;
  }
  sync_block();

  if (open) follow_parents(p.paths, shared, open, position + 1);
  if (beam >= beams) return;
  const auto set = [&](CursorRow field, int value) {
    store(p.cursor.at<int32_t>(request, field, beam), value);
  };
  const Child child = beam < open ? load(shared.children + beam) : Child{-kInfinity, 0, 0, 0};
  if (beam < open)
    set(kToken, child.token),
        store(p.paths.at<int32_t>(request, kPathTokens, beam, position + 1), child.token);
  store(p.scores.at<float>(request, beam), child.score);
  set(kPosition, position + (open > 0));
  set(kSlot, beam < open ? load(p.paths.at<int32_t>(request, kPathSlots, beam, position + 1)) : -1);
  set(kLength, beam < open ? position + 2 : 0);
}

void banned_tokens(Context& context, Tensor banned, Tensor paths, Tensor cursor, Tensor rules) {
  launch(context, ban_kernel, banned.shape[0], kThreads, 0, {banned, paths, cursor, rules});
}

void advance_beams(Context& context, Tensor gains, Tensor log_probs, Tensor tokens, Tensor rules,
                   Tensor scores, Tensor paths, Tensor cursor, Tensor ranked) {
  launch(context, advance_kernel, scores.shape[0], kThreads, sizeof(Shared),
         {gains, log_probs, tokens, rules, scores, paths, cursor, ranked});
}

const Export ban("banned_tokens", banned_tokens), advance("advance_beams", advance_beams);

}  // namespace
}  // namespace vk::cuda
