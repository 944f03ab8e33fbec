// A step is a few microseconds of work, so it stays on one thread.
#include "cpu/math.h"
#include "ops/beams/params.h"

namespace vk::VK_ISA {
namespace {

// Gives each open beam its parent's path, a vector of positions at a time.
void follow_parents(const Tensor& paths, int64_t request, const int* parents, int open, int length) {
  Vec old[kMaxBeams];  // only moved, so the bits of an integer are safe in it
  for (const int row : {kPathTokens, kPathSlots}) {
    for (int first = 0; first < length; first += kLanes) {
      for (int b = 0; b < open; ++b)
        old[b] = load(paths.at<float>(request, row, parents[b], first), length - first);
      for (int b = 0; b < open; ++b) store(paths.at<float>(request, row, b, first), old[b], length - first);
    }
  }
}

void advance(const AdvanceBeamsParams& p, int64_t request) {
  const Rules rules = *reinterpret_cast<const Rules*>(p.rules.at<int32_t>(request));
  const int beams = p.scores.shape[1], position = *p.cursor.at<int32_t>(request, kPosition, 0);
  const int64_t count = p.tokens.shape[1], first = request * beams;
  float* const scores = p.scores.at<float>(request);
  bool alive = false, broken = false;
  for (int b = 0; b < beams; ++b)
    if (scores[b] > -kInfinity) alive = true, broken |= __builtin_isnan(*p.log_probs.at<float>(first + b));
  if (!alive || position < 0 || position >= p.paths.shape[3]) return;

  const int forced = rules.forced_at(position);
  const bool last = position + 1 >= min(rules.max_new_tokens, p.paths.shape[3]);
  int taken[kMaxBeams], parents[kMaxBeams], tokens[kMaxBeams], open = 0;
  float grown[kMaxBeams];
  for (int b = 0; b < beams; ++b) taken[b] = 0;
  for (int64_t rank = 0; rank < count; ++rank) {
    float best = -kInfinity;
    int parent = -1;
    for (int b = 0; b < beams && !broken && rank < rules.candidates(); ++b) {
      if (taken[b] == (forced < 0 ? count : 1)) continue;
      const float score = scores[b] + (forced < 0 ? *p.gains.at<float>(first + b, taken[b]) : 0);
      if (score > best) best = score, parent = b;
    }
    float* const entry = p.ranked.at<float>(request, position % p.ranked.shape[1], rank);
    entry[0] = broken ? __builtin_nanf("") : best, entry[1] = entry[2] = entry[3] = 0;
    if (parent < 0) continue;
    const int token = forced < 0 ? *p.tokens.at<int64_t>(first + parent, taken[parent]) : forced;
    entry[1] = parent, entry[2] = token;
    entry[3] = forced < 0 ? *p.log_probs.at<float>(first + parent, taken[parent]) : 0;
    ++taken[parent];
    if (!last && !rules.ends(token) && open < min(rules.beams, beams))
      parents[open] = parent, tokens[open] = token, grown[open++] = best;
  }

  follow_parents(p.paths, request, parents, open, position + 1);
  for (int b = 0; b < beams; ++b) {
    const auto cursor = [&](CursorRow row) -> int32_t& { return *p.cursor.at<int32_t>(request, row, b); };
    if (b < open) cursor(kToken) = *p.paths.at<int32_t>(request, kPathTokens, b, position + 1) = tokens[b];
    scores[b] = b < open ? grown[b] : -kInfinity;
    cursor(kPosition) = position + (open > 0);
    cursor(kSlot) = b < open ? *p.paths.at<int32_t>(request, kPathSlots, b, position + 1) : -1;
    cursor(kLength) = b < open ? position + 2 : 0;
  }
}

}  // namespace

void banned_tokens(const BannedTokensParams& p) {
  const int64_t beams = p.paths.shape[2], positions = p.paths.shape[3];
  for (int64_t row = 0; row < p.banned.shape[0]; ++row) {
    const Rules rules = *reinterpret_cast<const Rules*>(p.rules.at<int32_t>(row / beams));
    const int position = *p.cursor.at<int32_t>(row / beams, kPosition, 0);
    const int32_t* const path = p.paths.at<int32_t>(row / beams, kPathTokens, row % beams);
    int32_t* const banned = p.banned.at<int32_t>(row);
    memset(banned, 0xff, (2 + positions) * sizeof(int32_t));
    if (position < 0 || position >= positions) continue;
    if (position < rules.min_new_tokens) banned[0] = rules.eos, banned[1] = rules.other_eos;
    for (int i = 0; i <= position; ++i)
      if (rules.bans(i, position, [=](int at) { return path[at]; })) banned[2 + i] = path[i];
  }
}

void advance_beams(const AdvanceBeamsParams& p) {
  for (int64_t request = 0; request < p.scores.shape[0]; ++request) advance(p, request);
}

}  // namespace vk::VK_ISA
