# Four CPU devices, each with too little memory for the digits model, so that the planner has to split it.
format: 1
nodes:
  - device: cpu
    devices: 4
    cores: 2
    memory: 4 MiB
