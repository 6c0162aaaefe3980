site_name: rverify
site_dir: build/site
use_directory_urls: false  # so that the site also opens from the file system
theme:
  name: readthedocs
  highlightjs: false
validation:  # `make docs` fails on each of these
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Quickstarts: [quickstart-one-box.md, quickstart-flux.md, quickstart-slurm.md]
  - One box: [one-box.md, queue.md, recovery.md, recipes.md, ml-frameworks.md, several-users.md, confinement.md, calibrate.md]
  - Flux: [three-boxes.md, run-on-flux.md, flux-jobs.md, flux-mpi.md, flux-workflows.md, flux.md, other-schedulers.md]
  - Slurm: [slurm.md, slurm-placement.md, slurm-tasks.md, slurm-hooks.md, slurm-submission.md, slurm-jobs.md, slurm-usage.md]
  - Other tasks: [control.md, sharing.md, enforcement.md, verify.md, hardware.md, runtime.md, machines.md, studies.md, harness.md]
  - Reference:
      - glossary.md
      - policy.md
      - job-lists.md
      - files.md
      - scheduling.md
      - environment.md
      - numbering.md
      - findings.md
      - api.md
      - benchmarks.md
      - architecture.md
