#!/bin/sh
# Install those of venv, hwloc, cc and slurm that are missing. Slurm is only for tests that need root, and they skip without it.
set -eu
PATH=$PATH:/usr/sbin:/sbin

has() {
    for program; do command -v "$program" >/dev/null || return 1; done
}

debian='' fedora=''
for wanted; do
    case $wanted in
    venv) debian="$debian python3-venv" ;;
    hwloc) has hwloc-calc lstopo-no-graphics || { debian="$debian hwloc-nox" fedora="$fedora hwloc"; } ;;
    cc) has cc || { debian="$debian gcc libc6-dev" fedora="$fedora gcc"; } ;;
    slurm)
        [ "$(id -u)" != 0 ] || has slurmctld slurmd srun munged ip ||
            debian="$debian slurmctld slurmd slurm-client munge iproute2"
        ;;
    esac
done

as_root=''
[ "$(id -u)" = 0 ] || as_root=sudo
# shellcheck disable=SC2086
if [ -n "$debian" ] && has apt-get; then
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $debian >/dev/null
elif [ -n "$fedora" ] && has dnf; then
    $as_root dnf install -qy $fedora
elif [ -n "$fedora" ]; then
    echo "Install hwloc 2 and its tools, and run this again." >&2
    exit 1
fi
