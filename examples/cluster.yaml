version: 1
nodes:
  - {hosts: "big[1-2]", cores: 32, memory: 512G, gpus: 8, model: A100, gpu_memory: 80G}
  - {hosts: "small[1-4]", cores: 48, memory: 192G, gpus: 2, model: T4, gpu_memory: 16G}
