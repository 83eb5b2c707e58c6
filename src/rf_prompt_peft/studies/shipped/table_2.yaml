title: "Table 2: how the pool is arranged into tasks"
# Each protocol's own average is over other groups of clips, so the scores are regrouped into RAMI's.
metrics: [common_average_eer, pooled_eer]

rows:
  protocol_1: {protocol: protocol_1}
  protocol_2: {protocol: protocol_2}
  protocol_3: {protocol: protocol_3}
  protocol_4: {protocol: protocol_4}
  rami: {protocol: rami}

paper:
  protocol_1: {common_average_eer: 16.400, pooled_eer: 16.430}
  protocol_2: {common_average_eer: 15.675, pooled_eer: 15.900}
  protocol_3: {common_average_eer: 13.230, pooled_eer: 13.110}
  protocol_4: {common_average_eer: 11.035, pooled_eer: 11.330}
  rami: {common_average_eer: 10.110, pooled_eer: 10.370}
