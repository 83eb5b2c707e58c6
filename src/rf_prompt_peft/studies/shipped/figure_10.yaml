title: "Figure 10: other backbones"

# The authors anchor at most 24 layers, which is half of XLS-R 1B and 2B.
options: {real_loss_layers: 24}

rows:
  sequential: {method: sequential}
  rf_prompt: {method: rf_prompt}

columns:
  wavlm_large: {model_name_or_path: microsoft/wavlm-large}
  w2v_bert: {model_name_or_path: facebook/w2v-bert-2.0}
  xls_r_1b: {model_name_or_path: facebook/wav2vec2-xls-r-1b}
  xls_r_2b: {model_name_or_path: facebook/wav2vec2-xls-r-2b}

# The paper only plots the other values. Its 12.920 for WavLM-Large is from another forward pass, which applies the
# final LayerNorm before the first layer.
paper:
  rf_prompt:
    w2v_bert: {pooled_eer: 10.040}
    xls_r_1b: {pooled_eer: 9.570}
    xls_r_2b: {pooled_eer: 9.550}
