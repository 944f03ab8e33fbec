// The layout of a search's state, which reference/beams.py defines.
#pragma once

#include "core/tensor.h"

namespace vk {

constexpr int kMaxBeams = 256, kLongestBosRun = 3;

enum PathRow { kPathTokens, kPathSlots };
enum CursorRow { kToken, kPosition, kSlot, kLength };

// A row of the tensor `rules`. A token that is not set is -1.
struct Rules {
  int32_t beams, max_new_tokens, min_new_tokens, ngram, bos, eos, forced_bos, forced_eos, other_eos;

  VK_ANYWHERE bool ends(int token) const { return token == eos || token == other_eos; }

  VK_ANYWHERE int forced_at(int position) const {
    return position + 1 == max_new_tokens && forced_eos >= 0 ? forced_eos : position == 0 ? forced_bos : -1;
  }

  VK_ANYWHERE int64_t candidates() const { return beams == 1 ? 1 : int64_t{2} * beams; }

  // Whether token i of a path, which token(i) reads, may not come after the one at `position`.
  template <class Token>
  VK_ANYWHERE bool bans(int i, int position, const Token& token) const {
    if (ngram < 1) {
      bool run = i == position && position + 1 >= kLongestBosRun;
      for (int back = 0; run && back < kLongestBosRun; ++back) run = token(position - back) == bos;
      return run;
    }
    bool repeats = i + 1 >= ngram;
    for (int back = 1; repeats && back < ngram; ++back)
      repeats = token(i - back) == token(position + 1 - back);
    return repeats;
  }
};

struct BannedTokensParams {
  Tensor banned;  // int32 [requests * beams, 2 + positions]
  Tensor paths, cursor, rules;
};

struct AdvanceBeamsParams {
  Tensor gains, log_probs, tokens;  // [requests * beams, candidates]
  Tensor rules, scores, paths, cursor, ranked;
};

}  // namespace vk
