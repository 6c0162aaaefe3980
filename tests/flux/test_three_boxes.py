"""The recipe of docs/three-boxes.md, on three hosts that each have their own network, name and /srv."""

import os

from flux_support import needs_flux
from recipe_support import first_block, run_isolated, section
from support import ROOT, RVERIFY, limits, write, xml

PAGE = (ROOT / "docs/three-boxes.md").read_text()

# A stand-in, which runs the command in that host's namespaces.
SSH = """#!/bin/sh
host=$1; shift
exec nsenter --target $(cat $TOP/$host.pid) --net --uts --mount --wd=$TOP sh -ec "$*"
"""

# All of this runs in a PID namespace of the test's own, so `power_off` sees no other process.
HOSTS = r"""
printf '127.0.0.1 localhost\n10.7.0.1 box1\n10.7.0.2 box2\n10.7.0.3 box3\n' > hosts
mount --bind hosts /etc/hosts
ip link add name lab type bridge
ip link set lab up
for n in 1 2 3; do
    unshare --net --uts --mount \
        sh -ec "hostname box$n; mount --bind srv$n /srv; echo \$\$ > box$n.pid; exec sleep 999" &
    until [ -s box$n.pid ]; do sleep 0.05; done
    ip link add name port$n type veth peer name eth0 netns $(cat box$n.pid)
    ip link set port$n master lab up
    ssh box$n "ip link set lo up; ip address add 10.7.0.$n/24 dev eth0; ip link set eth0 up"
done

power_off() {
    host=/proc/$(cat $1.pid)
    pids=$(for each in /proc/[0-9]*; do
        if [ $each != $host ] && [ $each/ns/net -ef $host/ns/net ]; then echo ${each#/proc/}; fi
    done)
    kill -STOP $pids 2> /dev/null || true
    kill -KILL $pids 2> /dev/null || true
}
"""

# The rest is typed on a fourth machine. `{start}` and `{rerun}` are the page's own words.
FAULTS = r"""
LAB=ssh://box1/srv/flux/run/local
states() {{
    rverify jobs --uri $LAB --all --name "$1" --json | grep -o '"state": "[a-z]*' | cut -d'"' -f4 | sort -u | xargs
}}
await() {{
    deadline=$(($(date +%s) + 60))
    until eval "$1"; do
        [ $(date +%s) -lt $deadline ] || {{ echo "timed out: $1"; tail srv*/flux/log; exit 1; }}
        sleep 0.2
    done
}}
submit() {{
    rm -f stop up.*
    for n in 1 2 3 4; do echo "touch up.\$(hostname); until [ -e stop ]; do sleep 0.2; done; echo $n >> $1"; done > list
    ssh $2 "list=\$(rverify run --uri $LAB --detach --name $1 --exclusive -g 4 --each list)
        rverify run --uri $LAB --detach --name $1-last --after \$list -- sh -c 'echo last >> $1'" > /dev/null
    await '[ $(ls | grep -c ^up.box) = 3 ]'
}}
finish() {{
    touch stop
    await '[ $(rverify jobs --uri $LAB --json | grep -c state) = 0 ]'
    echo $1 left: $(states "$1*")
    rverify wait --uri $LAB $({rerun})
}}
start() {{ ssh $1 "{start}"; }}
await_all_boxes() {{ await '[ "$(FLUX_URI=$LAB flux resource list -s up -no {{nnodes}} 2> /dev/null)" = 3 ]'; }}

submit lost box3
power_off box3
await 'states "lost:*" | grep -q interrupted'
finish lost
start box3

submit restarted box1
ssh box1 "FLUX_URI=local:///srv/flux/run/local flux shutdown" > /dev/null 2>&1
for n in 1 2 3; do flock srv$n/flux/lock true; start box$n; done
await_all_boxes
finish restarted

submit crashed box1
sleep 6  # for a checkpoint
power_off box1
start box1
await_all_boxes
rverify logs --uri $LAB $(rverify jobs --uri $LAB --all --name crashed:1 | awk 'NR == 2 {{print $1}}')
finish crashed

mkdir srv1/only-here
ssh box1 'cd /srv/only-here
    rverify drain --uri local:///srv/flux/run/local "box[1,3]" > /dev/null
    rverify run --uri local:///srv/flux/run/local true 2>&1 || echo $?'
"""

# Each line waits until 24 run at once, which takes both sessions of each GPU of each box.
SWEEP = "echo $(hostname):$CUDA_VISIBLE_DEVICES >> places; until [ $(wc -l < places) = 24 ]; do sleep 0.3; done\n" * 24


@needs_flux
def test_the_recipe_joins_three_hosts_under_one_policy_and_loses_no_job(tmp_path):
    (tmp_path / "bin").mkdir()
    write(tmp_path / "bin/ssh", SSH).chmod(0o755)
    for box in (1, 2, 3):
        (tmp_path / f"srv{box}/flux").mkdir(parents=True)
        write(tmp_path / f"srv{box}/node.xml", xml("two-socket").read_text().replace('"two-socket"', f'"box{box}"'))
    write(tmp_path / "policy.yaml", limits(2))
    write(tmp_path / "sweep.txt", SWEEP)
    headings = ("1. Describe the boxes", "2. Start Flux on each box", "3. Use the same commands")
    steps = [first_block(section(PAGE, heading), "sh") for heading in headings]
    write(tmp_path / "recipe", "".join(steps))
    (start,) = (line for line in steps[1].splitlines() if line.startswith("setsid"))
    rerun = first_block(section(PAGE, "When a box goes down"), "sh").strip()
    env = {
        **os.environ,
        "TOP": str(tmp_path),
        "PATH": f"{tmp_path}/bin:{os.path.dirname(RVERIFY)}:{os.environ['PATH']}",
        "FLUX_SSH": f"{tmp_path}/bin/ssh",
        "FLUX_HWLOC_XMLFILE": "/srv/node.xml",
        "FLUX_HWLOC_XMLFILE_NOT_THISSYSTEM": "1",
        "RVERIFY_GIVEN_TOPOLOGY": "/srv/node.xml",
    }

    done = run_isolated(f"{HOSTS}\nssh box1 . ./recipe\n{FAULTS.format(start=start, rerun=rerun)}", tmp_path, env)

    assert done.returncode == 0, done.stdout + done.stderr
    places = [f"box{box}:{gpu}" for box in (1, 2, 3) for gpu in range(4)]
    assert sorted((tmp_path / "places").read_text().split()) == sorted(places * 2)
    assert "\nall done\n" in done.stdout
    for fault in ("lost", "restarted", "crashed"):
        # Which lines were interrupted varies: Flux may give one more to a box before it knows that the box is down.
        assert f"{fault} left: done interrupted\n" in done.stdout
        *lines, last = (tmp_path / fault).read_text().split()
        assert (sorted(lines), last) == (["1", "2", "3", "4"], "last")
    assert done.stdout.endswith("rverify: box2 cannot enter the directory /srv/only-here\n126\n")
