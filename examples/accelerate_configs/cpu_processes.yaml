# Several CPU processes on one machine. Accelerate's MULTI_CPU needs MPI, and without it starts one process.
# MULTI_GPU starts them through torchrun, and with no GPU in sight they train on the CPU over gloo.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
