// These ops have kernels for Hopper alone. A result that is not wanted is an empty tensor.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY_FRAGMENT(aatmatch, m) {
  m.def(
      "conv_forward(Tensor x, Tensor? moments, Tensor norm_weight, Tensor norm_bias, Tensor(a!)? "
      "running_mean, "
      "Tensor(b!)? running_var, Tensor(c!)? batches, float momentum, float eps, float slope, Tensor weight, "
      "Tensor? shortcut, int stride, Tensor? residual, bool gather, int place) "
      "-> (Tensor out, Tensor projected, Tensor out_moments, Tensor affine)");
  m.def(
      "conv_input_gradient(Tensor x, Tensor affine, float slope, Tensor weight, Tensor? shortcut, int "
      "stride, "
      "Tensor? grad_projected, bool keep, int place, Tensor grad, Tensor? out=None, Tensor? skip=None, "
      "Tensor? next_sums=None, Tensor? next_affine=None, bool next_batch_statistics=False) "
      "-> (Tensor grad_norm, Tensor sums, Tensor grad_out, Tensor next_totals)");
  m.def(
      "conv_weight_gradient(Tensor x, Tensor affine, float slope, int stride, Tensor grad, "
      "Tensor? grad_projected, int place) -> (Tensor grad_weight, Tensor grad_shortcut)");
}
