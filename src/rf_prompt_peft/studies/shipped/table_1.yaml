title: "Table 1: continual-learning methods"
metrics: [tasks, average_eer, pooled_eer, average_forgetting]

rows:
  sequential: {method: sequential}
  ewc: {method: ewc}
  lwf: {method: lwf}
  owm: {method: owm}
  rawm: {method: rawm}
  rwm: {method: rwm}
  rego: {method: rego}
  oiso_prompt: {method: oiso_prompt}
  single_prompt: {method: single_prompt}
  ka_prompt: {method: ka_prompt}
  smope: {method: smope}
  sequential_prompt: {method: sequential_prompt}  # the control: prompts, no protection
  rf_prompt: {method: rf_prompt}
  lora: {method: lora}
  memory: {method: memory}
  rf_prompt_memory: {method: rf_prompt_memory}
  joint: {method: joint}  # offline: all tasks at once

paper:
  sequential: {tasks: [14.50, 9.12, 18.78, 10.12], average_eer: 13.130, pooled_eer: 13.445, average_forgetting: 6.433}
  ewc: {tasks: [13.40, 8.30, 17.88, 9.44], average_eer: 12.255, pooled_eer: 12.805, average_forgetting: 5.827}
  owm: {tasks: [13.80, 8.68, 17.64, 9.90], average_eer: 12.505, pooled_eer: 13.080, average_forgetting: 5.993}
  rawm: {tasks: [10.22, 8.02, 14.96, 11.98], average_eer: 11.295, pooled_eer: 11.730, average_forgetting: 5.753}
  rwm: {tasks: [13.40, 8.32, 17.46, 9.88], average_eer: 12.265, pooled_eer: 12.845, average_forgetting: 5.700}
  rego: {tasks: [14.46, 8.22, 17.72, 9.64], average_eer: 12.510, pooled_eer: 13.000, average_forgetting: 6.060}
  oiso_prompt: {tasks: [7.34, 13.46, 25.92, 30.10], average_eer: 19.205, pooled_eer: 20.350, average_forgetting: 1.067}
  single_prompt: {tasks: [12.82, 7.52, 17.44, 8.88], average_eer: 11.665, pooled_eer: 12.105, average_forgetting: 5.593}
  ka_prompt: {tasks: [12.00, 7.80, 18.66, 9.30], average_eer: 11.940, pooled_eer: 12.415, average_forgetting: 5.440}
  smope: {tasks: [13.38, 8.34, 20.40, 10.80], average_eer: 13.230, pooled_eer: 13.615, average_forgetting: 6.533}
  rf_prompt: {tasks: [10.40, 8.40, 13.12, 8.52], average_eer: 10.110, pooled_eer: 10.370, average_forgetting: 4.560}
  joint: {tasks: [7.20, 7.56, 11.52, 10.60], average_eer: 9.220, pooled_eer: 9.420}
