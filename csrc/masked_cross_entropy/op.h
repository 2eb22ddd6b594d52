// Checks the arguments, allocates the results and hands both to a device's Kernel::run.
#pragma once

#include "masked_cross_entropy/math.h"

namespace aatmatch::masked_cross_entropy {

constexpr int64_t kRowFields = sizeof(Row<float>) / sizeof(float);

inline ScalarType wide_dtype(const Tensor& logits) {
  return logits.scalar_type() == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
}

template <class Kernel>
std::tuple<Tensor, Tensor> forward(Tensor logits, Tensor target, Tensor confidence, Tensor thresholds,
                                   int64_t weight_map, double k, std::optional<Tensor> max_confidence) {
  logits = dense_logits(logits);
  const int64_t rows = logits.size(0);
  AATMATCH_CHECK(rows >= 1, "logits must have at least one row");
  AATMATCH_CHECK(in_range(weight_map, static_cast<int>(WeightMap::kConvex) + 1), "unknown weight map ",
                 weight_map);
  const Reals confidences(confidence, "confidence", rows, logits);
  const Tensor loss = empty({}, wide_dtype(logits), logits);
  const Tensor saved = empty({rows, kRowFields}, wide_dtype(logits), logits);
  dispatch_floats(logits, "logits", [&]<class T>(T) {
    Kernel::run(logits,
                Forward<T>{.logits = Logits<T>(logits),
                           .target = Integers(target, "target", rows, logits),
                           .confidence = confidences,
                           .thresholds = Reals(thresholds, "thresholds", logits.size(1), logits),
                           .candidates = max_confidence ? Reals(*max_confidence, "max_confidence", logits)
                                                        : confidences,
                           .candidate_count = max_confidence ? 1 : rows,
                           .weight_map = static_cast<WeightMap>(weight_map),
                           .k = static_cast<Wide<T>>(k),
                           .saved = reinterpret_cast<Row<Wide<T>>*>(write<Wide<T>>(saved)),
                           .loss = write<Wide<T>>(loss)});
  });
  return {loss, saved};
}

template <class Kernel>
Tensor backward(Tensor grad_loss, Tensor logits, Tensor target, Tensor saved) {
  logits = dense_logits(logits);
  check_tensor(saved, "saved", {logits.size(0), kRowFields}, wide_dtype(logits), logits);
  saved = dense(saved);
  const Tensor grad = empty(logits.sizes(), logits.scalar_type(), logits);
  dispatch_floats(logits, "logits", [&]<class T>(T) {
    Kernel::run(logits, Backward<T>{.logits = Logits<T>(logits),
                                    .target = Integers(target, "target", logits.size(0), logits),
                                    .grad_loss = Reals(grad_loss, "grad_loss", logits),
                                    .saved = reinterpret_cast<const Row<Wide<T>>*>(read<Wide<T>>(saved)),
                                    .grad = write<T>(grad)});
  });
  return grad;
}

}  // namespace aatmatch::masked_cross_entropy
