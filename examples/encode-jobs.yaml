# One more than three GPUs with 18, 15 and 22 sessions can take.
- name: encode
  count: 56
  gpus: 1
  sessions: 1
