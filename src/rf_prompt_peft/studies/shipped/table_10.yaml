title: "Table 10, and Figure 5 (right): few different fakes to train on"

rows:
  sequential: {method: sequential}
  ewc: {method: ewc}
  rwm: {method: rwm}
  rego: {method: rego}
  rf_prompt: {method: rf_prompt}

columns:
  100: {unique_fakes: 100}
  500: {unique_fakes: 500}
  1000: {unique_fakes: 1000}
  all:  # 2,400 in the paper's pool

paper:
  sequential:
    100: {average_eer: 17.325, pooled_eer: 17.750, average_forgetting: 6.887}
    500: {average_eer: 15.220, pooled_eer: 15.715, average_forgetting: 7.367}
    1000: {average_eer: 13.810, pooled_eer: 14.385, average_forgetting: 6.993}
    all: {average_eer: 13.130, pooled_eer: 13.445, average_forgetting: 6.433}
  ewc:
    100: {average_eer: 17.705, pooled_eer: 18.080, average_forgetting: 6.707}
    500: {average_eer: 13.720, pooled_eer: 14.080, average_forgetting: 4.693}
    1000: {average_eer: 14.655, pooled_eer: 15.015, average_forgetting: 7.260}
    all: {average_eer: 12.255, pooled_eer: 12.805, average_forgetting: 5.827}
  rwm:
    100: {average_eer: 17.075, pooled_eer: 17.645, average_forgetting: 6.067}
    500: {average_eer: 14.220, pooled_eer: 14.650, average_forgetting: 6.460}
    1000: {average_eer: 14.170, pooled_eer: 14.640, average_forgetting: 7.193}
    all: {average_eer: 12.265, pooled_eer: 12.845, average_forgetting: 5.700}
  rego:
    100: {average_eer: 17.765, pooled_eer: 18.210, average_forgetting: 6.040}
    500: {average_eer: 13.680, pooled_eer: 13.965, average_forgetting: 5.380}
    1000: {average_eer: 12.975, pooled_eer: 13.405, average_forgetting: 5.887}
    all: {average_eer: 12.510, pooled_eer: 13.000, average_forgetting: 6.060}
  rf_prompt:
    100: {average_eer: 12.590, pooled_eer: 12.375, average_forgetting: 3.907}
    500: {average_eer: 10.110, pooled_eer: 9.865, average_forgetting: 3.907}
    1000: {average_eer: 11.390, pooled_eer: 11.745, average_forgetting: 5.653}
    all: {average_eer: 10.110, pooled_eer: 10.370, average_forgetting: 4.560}
