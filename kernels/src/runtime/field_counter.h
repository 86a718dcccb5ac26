// Looks into a protobuf message without building it, which can take 100 times its size.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace lodserve {

// Counts what a message holds, and stops at the first count that passes its limit. Count 0 is of
// the bytes that are not data. screening.py derives the rules from the message's descriptor.
class FieldCounter {
 public:
  static constexpr int kFine = -1, kMalformed = -2;
  static constexpr int kCounts = 8, kNumbers = 16;

  // The message type (0 is the outermost) and the field's number; then the members of Rule.
  using Row = std::tuple<int, int, int, int, int, bool, bool>;

  FieldCounter(const std::vector<Row>& rows, const std::vector<int64_t>& limits);

  // The index of a count that is past its limit, or kFine or kMalformed.
  int count(std::string_view message) const;

 private:
  using Counts = std::array<int64_t, kCounts>;

  struct Rule {
    int wire_type = -1;     // Of one element. Numbers may also be packed.
    int child = 0;          // The type of a message field, or 0.
    int count = 0;          // The count of its elements, or 0.
    bool is_local = false;  // That count starts afresh in each message.
    bool is_data = false;
  };

  int walk(std::string_view message, int type, Counts& totals) const;

  std::vector<std::array<Rule, kNumbers>> rules_;
  Counts limits_{};
};

// A message of only the last occurrence of each field whose bit is set in `numbers`. Nothing if
// the message is malformed. It looks no further than `most` fields.
std::optional<std::string> pick_fields(std::string_view message, uint16_t numbers, int64_t most);

}  // namespace lodserve
