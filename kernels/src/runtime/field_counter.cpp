#include "runtime/field_counter.h"

#include <algorithm>
#include <stdexcept>

namespace lodserve {
namespace {

enum WireType { kVarint, kFixed64, kDelimited, kGroupStart, kGroupEnd, kFixed32 };

struct Field {
  uint64_t number;
  int wire_type;
  std::string_view whole, content;  // Only a delimited field has content.
};

[[gnu::always_inline]] inline bool read_varint(std::string_view& rest, uint64_t& value) {
  value = 0;
  for (int shift = 0; shift < 64 && !rest.empty(); shift += 7) {
    const uint8_t byte = rest.front();
    rest.remove_prefix(1);
    value |= uint64_t{byte & 0x7fu} << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

// The two ends of a group are read as fields of their own.
[[gnu::always_inline]] inline bool read_field(std::string_view& rest, Field& field) {
  const char* start = rest.data();
  uint64_t tag, value, size = 0;
  if (!read_varint(rest, tag)) return false;
  const int wire_type = tag & 7;
  if (tag < 8 || wire_type > kFixed32) return false;
  if (wire_type == kVarint && !read_varint(rest, value)) return false;
  if (wire_type == kDelimited && !read_varint(rest, size)) return false;
  if (wire_type == kFixed64) size = 8;
  if (wire_type == kFixed32) size = 4;
  if (size > rest.size()) return false;
  const std::string_view content(rest.data(), wire_type == kDelimited ? size : 0);
  rest.remove_prefix(size);
  field = {tag >> 3, wire_type, {start, rest.data()}, content};
  return true;
}

int64_t count_packed(std::string_view content, int wire_type) {
  if (wire_type != kVarint) return content.size() / (wire_type == kFixed32 ? 4 : 8);
  return std::ranges::count_if(content, [](uint8_t byte) { return byte < 0x80; });
}

}  // namespace

FieldCounter::FieldCounter(const std::vector<Row>& rows, const std::vector<int64_t>& limits)
    : rules_(1) {
  for (size_t index = 0; index < limits.size(); ++index) limits_.at(index) = limits[index];
  for (const auto& [type, number, wire_type, child, count, is_local, is_data] : rows) {
    // Children come after their parents, which bounds the recursion.
    if (type < 0 || (child != 0 && child <= type) || count < 0 || count >= kCounts) {
      throw std::invalid_argument("a rule of the field counter is out of range");
    }
    rules_.resize(std::max<size_t>(rules_.size(), std::max(type, child) + 1));
    rules_[type].at(number) = {wire_type, child, count, is_local, is_data};
  }
}

int FieldCounter::count(std::string_view message) const {
  Counts totals{};
  return walk(message, 0, totals);
}

int FieldCounter::walk(std::string_view message, int type, Counts& totals) const {
  static constexpr Rule kUnknown;
  Counts locals{};
  int64_t groups = 0;  // No message of ours has one, so all within them is unknown.
  for (Field field; !message.empty();) {
    if (!read_field(message, field)) return kMalformed;
    groups += (field.wire_type == kGroupStart) - (field.wire_type == kGroupEnd);
    const bool may_be_known = groups <= 0 && field.number < kNumbers;
    const Rule* rule = may_be_known ? &rules_[type][field.number] : &kUnknown;
    const bool is_packed = field.wire_type != rule->wire_type;
    if (is_packed && field.wire_type != kDelimited) rule = &kUnknown;

    if (rule->count != 0) {
      // An empty list counts too, or millions of them would be free.
      int64_t& count = (rule->is_local ? locals : totals)[rule->count];
      count += is_packed ? std::max<int64_t>(1, count_packed(field.content, rule->wire_type)) : 1;
      if (count > limits_[rule->count]) return rule->count;
    }
    if (!(rule->is_data && rule->count != 0)) {
      totals[0] += field.whole.size() - (rule->is_data || rule->child ? field.content.size() : 0);
      if (totals[0] > limits_[0]) return 0;
    }
    if (rule->child != 0) {
      if (const int verdict = walk(field.content, rule->child, totals); verdict != kFine) {
        return verdict;
      }
    }
  }
  return kFine;
}

std::optional<std::string> pick_fields(std::string_view message, uint16_t numbers, int64_t most) {
  // By wire type too: to protobuf, a field of the wrong one is unknown, and replaces nothing.
  std::array<std::array<std::string_view, kFixed32 + 1>, FieldCounter::kNumbers> last;
  int64_t groups = 0;
  for (Field field; !message.empty() && most > 0; --most) {
    if (!read_field(message, field)) return std::nullopt;
    if (field.wire_type == kGroupStart || field.wire_type == kGroupEnd) {
      groups += field.wire_type == kGroupStart ? 1 : -1;
    } else if (groups == 0 && field.number < last.size() && numbers >> field.number & 1) {
      last[field.number][field.wire_type] = field.whole;
    }
  }
  if (groups != 0) return std::nullopt;
  std::string picked;
  for (size_t number = 0; numbers >> number; ++number) {
    for (const std::string_view field : last[number]) picked += field;
  }
  return picked;
}

}  // namespace lodserve
