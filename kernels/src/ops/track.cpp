// One frame of ByteTrack (Zhang et al., "ByteTrack: Multi-Object Tracking by Associating Every
// Detection Box", 2022). tracker.py holds the state between frames.
#include <cmath>
#include <vector>

#include "kernel.h"
#include "simd/vector.h"
#include "tracking/assignment.h"
#include "tracking/kalman_box.h"

namespace lodserve {
namespace {

using namespace simd;

// A weak detection, and a track that was seen only once, must overlap by more than is usual.
constexpr float kWeakIou = 0.5f, kTentativeIou = 0.3f;
// Of two detections of one object under two classes, each thus keeps its own track.
constexpr float kSameClassGain = 0.1f;
constexpr int64_t kTentative = -1;

struct Track {
  KalmanBox box;
  int64_t id;
  float label;
  int32_t unseen_frames;  // This is 0 if the last update saw it.
};
static_assert(sizeof(Track) == 96, "tracker.py has this size too");

struct Detection {
  float label, score;
  Four corners;

  bool has_area() const {
    const float width = corners[2] - corners[0], height = corners[3] - corners[1];
    return width > 0 && height > 0 && std::isfinite(width * height);
  }
};

// Matches a frame's detections with tracks, in several rounds.
class Matcher {
 public:
  Matcher(std::vector<Track>& tracks, In<Detection> rows, int64_t count, bool same_class,
          WorkMeter& meter)
      : row_of_track(tracks.size(), -1),
        is_taken(count),
        tracks_(tracks),
        rows_(rows),
        same_class_(same_class),
        meter_(meter) {}

  // Only tracks and detections that no earlier round has matched take part.
  template <class Eligible>
  void match(const Eligible& eligible, std::vector<int> rows, float least_iou) {
    std::erase_if(rows, [&](int row) { return is_taken[row]; });
    std::vector<int> tracks;
    for (int at = 0; at < std::ssize(tracks_); ++at) {
      if (row_of_track[at] < 0 && eligible(tracks_[at])) tracks.push_back(at);
    }
    if (tracks.empty() || rows.empty()) return;
    const int width = divide_up(std::max(tracks.size(), rows.size()), kLanes) * kLanes;
    const std::vector<float> gains = gains_of(tracks, rows, width, least_iou);
    const std::vector<int> owners = assign(gains.data(), tracks.size(), width, meter_);
    for (int column = 0; column < std::ssize(rows); ++column) {
      const int owner = owners[column];
      if (owner < 0 || gains[int64_t{owner} * width + column] == 0) continue;
      row_of_track[tracks[owner]] = rows[column];
      is_taken[rows[column]] = true;
    }
  }

  std::vector<int> row_of_track;
  std::vector<bool> is_taken;

 private:
  // A pair gains what its IoU has above the least, or 0 if it cannot match.
  std::vector<float> gains_of(const std::vector<int>& tracks, const std::vector<int>& rows,
                              int width, float least_iou) const {
    std::vector<float> planes(5 * width), gains(tracks.size() * width);
    for (int column = 0; column < std::ssize(rows); ++column) {
      const Detection found = rows_[rows[column]];
      for (int side = 0; side < 4; ++side) planes[side * width + column] = found.corners[side];
      planes[4 * width + column] = found.label;
    }
    float* gain = gains.data();
    for (const int at : tracks) {
      meter_.count(width);
      const Four own = tracks_[at].box.corners();
      const float own_area = (own[2] - own[0]) * (own[3] - own[1]);
      for (int column = 0; column < width; column += kLanes, gain += kLanes) {
        const auto plane = [&](int index) { return load(&planes[index * width + column]); };
        const F32 x1 = plane(0), y1 = plane(1), x2 = plane(2), y2 = plane(3);
        const F32 across = min(splat(own[2]), x2) - max(splat(own[0]), x1);
        const F32 down = min(splat(own[3]), y2) - max(splat(own[1]), y1);
        const F32 shared = max(across, F32{}) * max(down, F32{});
        const F32 iou = shared / (own_area + (x2 - x1) * (y2 - y1) - shared);
        const F32 above = min(iou, splat(1)) - least_iou;
        const F32 for_other_class = same_class_ ? F32{} : above;
        const F32 by_class =
            plane(4) == tracks_[at].label ? above + kSameClassGain : for_other_class;
        store(gain, iou > least_iou ? by_class : F32{});
      }
    }
    return gains;
  }

  std::vector<Track>& tracks_;
  In<Detection> rows_;
  bool same_class_;
  WorkMeter& meter_;
};

// `totals` gets the number of tracks in `kept`, at most `capacity`, and the next unused id.
void track(Context& context, int64_t* ids, Track* kept, int64_t* totals, In<Track> before,
           int64_t known, In<Detection> rows, int64_t count, int64_t capacity, int64_t next_id,
           int64_t frames, bool is_first, float high_threshold, float low_threshold,
           float new_threshold, float match_iou, int64_t max_lost_frames, bool same_class,
           int64_t work_limit) {
  std::vector<Track> tracks(known);
  for (int64_t at = 0; at < known; ++at) {
    tracks[at] = before[at];
    tracks[at].box.predict(frames);
  }
  std::vector<int> strong, weak;
  for (int row = 0; row < count; ++row) {
    ids[row] = kTentative;
    const Detection found = rows[row];
    if (!found.has_area()) continue;
    if (found.score >= high_threshold) {
      strong.push_back(row);
    } else if (found.score >= low_threshold) {
      weak.push_back(row);
    }
  }

  WorkBudget budget(context, work_limit);
  WorkMeter meter(budget);
  Matcher matcher(tracks, rows, count, same_class, meter);
  matcher.match([](const Track& t) { return t.id != kTentative; }, strong, match_iou);
  matcher.match([](const Track& t) { return t.id != kTentative && !t.unseen_frames; }, weak,
                std::max(match_iou, kWeakIou));
  // A new track has no velocity yet, so dropped frames leave it further behind its object.
  matcher.match([](const Track& t) { return t.id == kTentative; }, strong,
                std::max(match_iou, kTentativeIou) / frames);
  meter.settle();

  int64_t size = 0;
  for (int64_t at = 0; at < known; ++at) {
    Track& each = tracks[at];
    if (const int row = matcher.row_of_track[at]; row >= 0) {
      each.box.correct(rows[row].corners);
      each.label = rows[row].label;
      each.unseen_frames = 0;
      if (each.id == kTentative) each.id = next_id++;
      ids[row] = each.id;
    } else {
      each.box.stop_growing();
      each.unseen_frames += frames;
      if (each.id == kTentative || each.unseen_frames > max_lost_frames) continue;
    }
    kept[size++] = each;
  }
  // If there is no room for all new tracks, the best detections get it.
  std::stable_sort(strong.begin(), strong.end(),
                   [&](int a, int b) { return rows[a].score > rows[b].score; });
  for (const int row : strong) {
    const Detection found = rows[row];
    if (matcher.is_taken[row] || found.score < new_threshold || size == capacity) continue;
    // The first frame has no earlier one that could confirm its objects.
    if (is_first) ids[row] = next_id++;
    kept[size++] = {KalmanBox(found.corners), ids[row], found.label, 0};
  }
  totals[0] = size;
  totals[1] = next_id;
}

LODSERVE_KERNEL(track);

}  // namespace
}  // namespace lodserve
