version: 1
allocations:
  - name: workflow
    cores: 8
    gpus: 3
    allocations:
      - {name: train, cores: 4, gpus: 2}
      - {name: serve, cores: 2, gpus: 1}
