# One process for each GPU of one machine. Precision is train's --precision, not Accelerate's.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4
mixed_precision: "no"
