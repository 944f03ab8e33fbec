// Checks the key ranges, and cuts the queries into runs.
#pragma once

#include <vector>

#include "core/errors.h"
#include "core/key_ranges.h"

namespace vk {

inline std::vector<KeyRanges> read_ranges(const Tensor& given, int64_t keys) {
  if (keys >= INT32_MAX) fail("attention takes fewer than 2^31 - 1 keys, not ", keys);
  std::vector<KeyRanges> all(given.shape[0]);
  for (int64_t query = 0; query < given.shape[0]; ++query) {
    KeyRanges& ranges = all[query];
    for (int64_t r = 0; r < given.shape[1]; ++r) {
      const int64_t begin = given.integer(query, r, 0), end = given.integer(query, r, 1);
      if (begin < 0 || begin > end || end > keys)
        fail("key_ranges[", query, ", ", r, "] is [", begin, ", ", end,
             "); a range needs 0 <= begin <= end <= ", keys, ", the number of keys");
      ranges.begin[r + 2 - given.shape[1]] = begin;
      ranges.end[r + 2 - given.shape[1]] = end;
    }
    if (max(ranges.begin[0], ranges.begin[1]) < min(ranges.end[0], ranges.end[1]))
      fail("the two ranges of key_ranges[", query, "] overlap; they must be disjoint");
  }
  return all;
}

// The ranges do not name sequences. A new one starts at a query whose keys lie apart from all before it.
inline std::vector<QueryRun> find_runs(const std::vector<KeyRanges>& all) {
  std::vector<QueryRun> runs;
  int64_t first = 0, low = INT32_MAX, high = 0;
  for (int64_t query = 0; query < static_cast<int64_t>(all.size()); ++query) {
    int64_t begin = INT32_MAX, end = 0;
    for (int r = 0; r < 2; ++r)
      if (all[query].begin[r] < all[query].end[r])
        begin = min(begin, all[query].begin[r]), end = max(end, all[query].end[r]);
    if (begin < end && low < high && (begin >= high || end <= low)) {
      append_runs(runs, 0, first, query, low);
      first = query, low = begin, high = end;
    }
    low = min(low, begin), high = max(high, end);
  }
  append_runs(runs, 0, first, all.size(), low);
  return runs;
}

}  // namespace vk
