title: "Figure 5 (left): protecting only the first K layers"

# The other loss keeps all layers. Both curves end in the same run.
rows:
  real_4: {method: rf_prompt, real_loss_layers: 4}
  real_8: {method: rf_prompt, real_loss_layers: 8}
  real_12: {method: rf_prompt, real_loss_layers: 12}
  real_16: {method: rf_prompt, real_loss_layers: 16}
  real_20: {method: rf_prompt, real_loss_layers: 20}
  fake_4: {method: rf_prompt, orthogonality_loss_layers: 4}
  fake_8: {method: rf_prompt, orthogonality_loss_layers: 8}
  fake_12: {method: rf_prompt, orthogonality_loss_layers: 12}
  fake_16: {method: rf_prompt, orthogonality_loss_layers: 16}
  fake_20: {method: rf_prompt, orthogonality_loss_layers: 20}
  all_layers: {method: rf_prompt}

# The paper only plots the other points.
paper:
  all_layers: {average_eer: 10.110, pooled_eer: 10.370, average_forgetting: 4.560}
