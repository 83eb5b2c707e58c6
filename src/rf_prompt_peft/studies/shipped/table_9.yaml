title: "Table 9: protecting the real prompt, and building the fake experts"

# Each name gives the real side, then the fake side. The paper does not define the fake side's "none": here it is a
# fresh expert with no orthogonality loss.
rows:
  none_none: {method: rf_prompt, real_loss_weight: 0, inherit_expert: false, orthogonality_loss_weight: 0}
  none_residual: {method: rf_prompt, real_loss_weight: 0}
  distillation_residual: {method: rf_prompt, real_loss: distillation}
  anchor_full_prompt: {method: rf_prompt, inherit_expert: false}
  anchor_residual: {method: rf_prompt}

paper:
  none_none: {average_eer: 12.600, pooled_eer: 12.020, average_forgetting: 5.393}
  none_residual: {average_eer: 10.755, pooled_eer: 11.365, average_forgetting: 5.293}
  distillation_residual: {average_eer: 10.910, pooled_eer: 11.180, average_forgetting: 5.467}
  anchor_full_prompt: {average_eer: 11.795, pooled_eer: 12.355, average_forgetting: 6.140}
  anchor_residual: {average_eer: 10.110, pooled_eer: 10.370, average_forgetting: 4.560}
