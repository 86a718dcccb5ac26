// The operators that rearrange the rows of sequences.
#include "runs.h"
#include "simd/block.h"

namespace lodserve {
namespace {

// Rows `begin` to `end` of an output sequence, counted from its start.
struct Piece {
  int64_t sequence, begin, end;
  std::byte* out;
  const std::byte* limit;  // The same thread will fill the bytes up to here, in their order.

  int64_t rows() const { return end - begin; }
  int64_t rows_before(int64_t row) const { return std::clamp(row, begin, end) - begin; }
};

struct EvenOffsets {
  int64_t length;

  int64_t operator[](int64_t sequence) const { return sequence * length; }
};

// The arguments are copies, which the compiler need not read again after each write of bytes.
template <class Offsets, class Fill>
void fill_rows(std::byte* out, Offsets offsets, int64_t sequences, int64_t row_bytes, int64_t row,
               int64_t end, Fill fill) {
  const std::byte* limit = out + end * row_bytes;
  int64_t sequence = 0;
  for (int64_t beyond = sequences; beyond - sequence > 1;) {
    const int64_t middle = (sequence + beyond) / 2;
    (offsets[middle] <= row ? sequence : beyond) = middle;
  }
  for (; row < end; ++sequence) {
    const int64_t start = offsets[sequence], stop = std::min(end, offsets[sequence + 1]);
    if (row < stop) fill(Piece{sequence, row - start, stop - start, out + row * row_bytes, limit});
    row = stop;
  }
}

// Shares out rows, not sequences, so that one long sequence is split and can be cancelled too.
template <class Offsets, class Fill>
void fill_pieces(Context& context, std::byte* out, Offsets offsets, int64_t sequences,
                 int64_t row_bytes, const Fill& fill) {
  if (row_bytes == 0) return;
  parallel_for(context, offsets[sequences], divide_up(row_bytes, 4), [&](int64_t row, int64_t end) {
    fill_rows(out, offsets, sequences, row_bytes, row, end, fill);
  });
}

// Writes whole blocks and so may pass its end, which spares a short run the branches of a tail.
template <class T>
[[gnu::always_inline]] inline void repeat_item(std::byte* out, const std::byte* limit,
                                               In<std::byte> item, int64_t count) {
  using Vector [[gnu::vector_size(sizeof(simd::F32))]] = T;
  constexpr int64_t kBlock = sizeof(simd::Block);
  const std::byte* end = out + count * sizeof(T);
  if (limit - end < kBlock) return copy_runs(out, item, count, 0, sizeof(T));
  const Vector items = Vector{} + In<T>::at(item.address())[0];
  for (; out < end; out += kBlock) {
    simd::unrolled<simd::kInterleave>(
        [&](int i) { std::memcpy(out + i * sizeof items, &items, sizeof items); });
  }
}

// Writes `count` copies of `size` bytes, and may spoil what follows them up to `limit`.
[[gnu::always_inline]] inline void repeat(std::byte* out, const std::byte* limit, In<std::byte> run,
                                          int64_t count, int64_t size) {
  if (size == 4) return repeat_item<uint32_t>(out, limit, run, count);
  if (size == 8) return repeat_item<uint64_t>(out, limit, run, count);
  if (size == 2) return repeat_item<uint16_t>(out, limit, run, count);
  if (size == 1) return repeat_item<uint8_t>(out, limit, run, count);
  copy_runs(out, run, count, 0, size);
}

void sequence_pad(Context& context, std::byte* out, int64_t* lengths, In<std::byte> x,
                  In<int64_t> offsets, int64_t sequences, int64_t length, int64_t row_bytes,
                  In<std::byte> pad, int64_t pad_bytes) {
  for (int64_t i = 0; i < sequences; ++i) lengths[i] = offsets[i + 1] - offsets[i];
  const int64_t pads_per_row = pad_bytes ? row_bytes / pad_bytes : 0;
  fill_pieces(context, out, EvenOffsets{length}, sequences, row_bytes, [=](Piece piece) {
    const int64_t kept = piece.rows_before(lengths[piece.sequence]);
    copy_run(piece.out, x + (offsets[piece.sequence] + piece.begin) * row_bytes, kept * row_bytes);
    repeat(piece.out + kept * row_bytes, piece.limit, pad, (piece.rows() - kept) * pads_per_row,
           pad_bytes);
  });
}

void sequence_unpad(Context& context, std::byte* out, In<std::byte> x, In<int64_t> offsets,
                    int64_t sequences, int64_t length, int64_t row_bytes) {
  fill_pieces(context, out, offsets, sequences, row_bytes, [=](Piece piece) {
    copy_run(piece.out, x + (piece.sequence * length + piece.begin) * row_bytes,
             piece.rows() * row_bytes);
  });
}

void sequence_mask(Context& context, std::byte* out, In<int64_t> lengths, int64_t sequences,
                   int64_t length, In<std::byte> one, int64_t item_bytes) {
  fill_pieces(context, out, EvenOffsets{length}, sequences, item_bytes, [=](Piece piece) {
    const int64_t ones = piece.rows_before(lengths[piece.sequence]);
    repeat(piece.out, piece.limit, one, ones, item_bytes);
    std::memset(piece.out + ones * item_bytes, 0, (piece.rows() - ones) * item_bytes);
  });
}

void sequence_reverse(Context& context, std::byte* out, In<std::byte> x, In<int64_t> offsets,
                      int64_t sequences, int64_t row_bytes) {
  fill_pieces(context, out, offsets, sequences, row_bytes, [=](Piece piece) {
    const int64_t last = offsets[piece.sequence + 1] - 1 - piece.begin;
    copy_runs(piece.out, x + last * row_bytes, piece.rows(), -row_bytes, row_bytes);
  });
}

void sequence_concat(Context& context, std::byte* out, Inputs xs, Inputs x_offsets,
                     In<int64_t> offsets, int64_t sequences, int64_t row_bytes) {
  fill_pieces(context, out, offsets, sequences, row_bytes, [&](Piece piece) {
    for (int64_t input = 0, start = 0; start < piece.end; ++input) {
      const auto bounds = In<int64_t>::at(x_offsets[input].address()) + piece.sequence;
      const int64_t stop = start + (bounds[1] - bounds[0]);
      const int64_t from = piece.rows_before(start), to = piece.rows_before(stop);
      const int64_t row = bounds[0] + std::clamp(piece.begin, start, stop) - start;
      copy_run(piece.out + from * row_bytes, xs[input] + row * row_bytes, (to - from) * row_bytes);
      start = stop;
    }
  });
}

void repeat_rows(Context& context, std::byte* out, In<std::byte> x, In<int64_t> offsets,
                 int64_t rows, int64_t row_bytes) {
  fill_pieces(context, out, offsets, rows, row_bytes, [=](Piece piece) {
    repeat(piece.out, piece.limit, x + piece.sequence * row_bytes, piece.rows(), row_bytes);
  });
}

// For each sequence of x, `row_offsets` bounds the rows of its copies and `copy_offsets` the
// copies.
void repeat_sequences(Context& context, std::byte* out, std::byte* out_lod, In<std::byte> x,
                      In<int64_t> x_offsets, In<int64_t> row_offsets, In<int64_t> copy_offsets,
                      int64_t sequences, int64_t row_bytes) {
  const auto length_of = [&](Piece piece) {
    return x_offsets[piece.sequence + 1] - x_offsets[piece.sequence];
  };
  fill_pieces(context, out, row_offsets, sequences, row_bytes, [&](Piece piece) {
    const In<std::byte> source = x + x_offsets[piece.sequence] * row_bytes;
    const int64_t size = length_of(piece) * row_bytes, total = piece.rows() * row_bytes;
    // A piece may start and end inside a copy.
    const int64_t skipped = piece.begin * row_bytes % size, head = std::min(total, size - skipped);
    const int64_t tail = (total - head) % size;
    copy_run(piece.out, source + skipped, head);
    copy_runs(piece.out + head, source, (total - head) / size, 0, size);
    copy_run(piece.out + total - tail, source, tail);
  });

  constexpr int64_t kOffsetBytes = sizeof(int64_t);
  std::memset(out_lod, 0, kOffsetBytes);
  std::byte* ends = out_lod + kOffsetBytes;
  fill_pieces(context, ends, copy_offsets, sequences, kOffsetBytes, [&](Piece piece) {
    const int64_t length = length_of(piece), start = row_offsets[piece.sequence];
    for (int64_t i = 0; i < piece.rows(); ++i) {
      reinterpret_cast<int64_t*>(piece.out)[i] = start + (piece.begin + i + 1) * length;
    }
  });
}

LODSERVE_KERNEL(sequence_pad);
LODSERVE_KERNEL(sequence_unpad);
LODSERVE_KERNEL(sequence_mask);
LODSERVE_KERNEL(sequence_reverse);
LODSERVE_KERNEL(sequence_concat);
LODSERVE_KERNEL(repeat_rows);
LODSERVE_KERNEL(repeat_sequences);

}  // namespace
}  // namespace lodserve
