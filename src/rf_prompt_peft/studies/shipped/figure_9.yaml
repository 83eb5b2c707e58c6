title: "Figure 9: tokens in each layer's real and fake prompt"

rows:
  tokens_1: {method: rf_prompt, num_real_tokens: 1, num_fake_tokens: 1}
  tokens_3: {method: rf_prompt, num_real_tokens: 3, num_fake_tokens: 3}
  tokens_5: {method: rf_prompt, num_real_tokens: 5, num_fake_tokens: 5}
  tokens_10: {method: rf_prompt, num_real_tokens: 10, num_fake_tokens: 10}

# The paper only plots the other EERs.
paper:
  tokens_1: {average_forgetting: 6.293}
  tokens_3: {average_forgetting: 7.340}
  tokens_5: {average_eer: 10.110, pooled_eer: 10.370, average_forgetting: 4.560}
  tokens_10: {average_forgetting: 6.073}
