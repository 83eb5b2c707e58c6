title: "Table 3: RF-Prompt without each of its parts"

rows:
  full: {method: rf_prompt}
  no_real_anchor: {method: rf_prompt, real_loss_weight: 0}
  no_orthogonality_loss: {method: rf_prompt, orthogonality_loss_weight: 0}
  uniform_routing: {method: rf_prompt, routing: uniform}
  no_orthogonal_init: {method: rf_prompt, orthogonal_init: false}

paper:
  full: {average_eer: 10.110, pooled_eer: 10.370, average_forgetting: 4.560}
  no_real_anchor: {average_eer: 10.755, pooled_eer: 11.365, average_forgetting: 5.293}
  no_orthogonality_loss: {average_eer: 12.255, pooled_eer: 12.805, average_forgetting: 7.320}
  uniform_routing: {average_eer: 11.525, pooled_eer: 12.480, average_forgetting: 5.480}
  no_orthogonal_init: {average_eer: 11.085, pooled_eer: 11.430, average_forgetting: 5.867}
