# Two machines with four GPUs each. Launch on both with --machine_rank 0 or 1, and --main_process_ip of the first.
# Both must see the same --output_dir. Each may have its own cache.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
