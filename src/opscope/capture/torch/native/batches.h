// The ranges of many tensors, in a few launches. It is the native side of `Ranges` in `batches.py`.
#pragma once

#include "holdings.h"

namespace opscope {

class Batches {
 public:
  // `room` is how many bytes are joined at a time.
  Batches(int64_t room, int64_t largest_joined, int64_t row)
      : room_(room), largest_joined_(largest_joined), row_(row) {}

  // `tensor` has floats, in memory order. By the end of `fetch`, `range` takes them in.
  void add(at::Tensor tensor, Range& range) {
    if (can_scan(tensor)) return range.add(scanned<Range>(tensor));
    Batch& batch = batches_[{tensor.device().type(), tensor.device().index(), tensor.scalar_type()}];
    const int64_t count = tensor.numel();
    if (static_cast<int64_t>(tensor.nbytes()) > largest_joined_ || !tensor.is_contiguous()) {
      const auto [low, high] = launched([&] { return at::aminmax(tensor); });
      batch.numbers.push_back(first(low, 1)), batch.numbers.push_back(first(high, 1));
      batch.runs.push_back({&range, 2});
      return;
    }
    const int64_t rows = (count + row_ - 1) / row_, size = (count < row_ ? count : rows * row_) * tensor.itemsize();
    if (tensor.dim() != 1) tensor = first(tensor, count);
    if (count < row_) {
      if ((batch.short_bytes += size) > room_ / 2) fetch(batch);
      batch.numbers.push_back(std::move(tensor));
      batch.runs.push_back({&range, count});
      return;
    }
    if (batch.wide_bytes + size > room_) reduce(batch);
    batch.wide_bytes += size;
    batch.wide.push_back(tensor);
    if (count % row_) batch.wide.push_back(first(tensor, row_ - count % row_));  // which leaves its range as it is
    batch.wide_runs.push_back({&range, rows});
  }

  void fetch() {
    for (auto& [kind, batch] : batches_) reduce(batch), fetch(batch);
  }

 private:
  struct Run {
    Range* range;
    int64_t length;
  };

  struct Batch {
    std::vector<at::Tensor> numbers, wide;  // to fetch, and to reduce by rows
    std::vector<Run> runs, wide_runs;
    int64_t short_bytes = 0, wide_bytes = 0;
  };

  // A full queue makes a launch wait.
  template <class Work>
  static std::invoke_result_t<Work> launched(Work work) {
    const WithoutInterpreter others_may_run;
    return work();
  }

  // That many elements of a contiguous tensor.
  static at::Tensor first(const at::Tensor& tensor, int64_t count) {
    at::Tensor part = tensor.tensor_data();
    part.unsafeGetTensorImpl()->set_sizes_contiguous({count});
    return part;
  }

  void reduce(Batch& batch) {
    if (batch.wide.empty()) return;
    const auto [lows, highs] = launched([&] {
      return at::aminmax((batch.wide.size() == 1 ? batch.wide[0] : at::cat(batch.wide)).view({-1, row_}), 1);
    });
    for (const at::Tensor& ends : {lows, highs}) {
      batch.numbers.push_back(ends);
      batch.runs.insert(batch.runs.end(), batch.wide_runs.begin(), batch.wide_runs.end());
    }
    batch.wide.clear(), batch.wide_runs.clear(), batch.wide_bytes = 0;
  }

  static void fetch(Batch& batch) {
    if (batch.numbers.empty()) return;
    const at::Tensor numbers = launched([&] {
      const at::Tensor joined = at::cat(batch.numbers);
      return at::empty({joined.numel()}, joined.options().device(at::kCPU)).copy_(joined);
    });
    int64_t start = 0;
    for (const Run& run : batch.runs) {
      numbers.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef{run.length}, c10::IntArrayRef{1}, start);
      TORCH_CHECK(can_scan(numbers), "fewer numbers were fetched than reduced");
      run.range->add(scanned<Range>(numbers));
      start += run.length;
    }
    batch.numbers.clear(), batch.runs.clear(), batch.short_bytes = 0;
  }

  const StraightToKernels straight_;
  const int64_t room_, largest_joined_, row_;
  std::map<Kind, Batch> batches_;
};

}  // namespace opscope
