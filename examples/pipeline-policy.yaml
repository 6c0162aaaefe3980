version: 1
nodes:
  - resources: {scratch: 1T}
  - {hosts: "node[0-1]", group: rack1, weight: 10}
job_types:  # in stage order
  pc1: {max_per_node: 2}
  pc2: {affinity: require}
  commit: {}
queue: {order: latest-stage}
