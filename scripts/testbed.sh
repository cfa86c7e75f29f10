#!/usr/bin/env bash
# A small cluster on this machine: a login node, and hosts a, b and c with sshd and Slurm.
# Slurm sees 4 CPUs and 4 fake GPUs on each host.
#
#   testbed.sh run COMMAND...   creates it, runs COMMAND on the login node, and removes it
# and, on the login node:
#   testbed.sh crash_host|boot_host|disconnect_host|reconnect_host HOST
#   testbed.sh limit HOST RATE   limits the host's bandwidth, for example to 1gbit
#   testbed.sh add_loopback_name|remove_loopback_name HOST   HOST's own name is 127.0.1.1 to it
#   testbed.sh run_on_host HOST COMMAND...
#
# Each host is a set of Linux namespaces, which the OS removes when COMMAND ends for any reason.
# No host has a route to an outside network. The testbed needs root, and Debian's iproute2,
# openssh-server, munge and slurm-wlm.
set -euo pipefail
script=$(realpath "$0") testbed=/run/testbed
declare -A address_suffix=([a]=2 [b]=3 [c]=4)

run() {
  exec unshare --net --uts --ipc --mount --pid --fork --kill-child --mount-proc \
    "$script" init_login_node "$@"
}

# PID 1 of the login node.
init_login_node() {
  mount -t tmpfs testbed /run
  mkdir -p $testbed/{tmp,shared,state} /run/{sshd,munge}
  hostname login
  ip link set lo up
  # Without a fixed MAC address, the bridge would take that of one of its ports.
  ip link add switch address 02:00:00:00:00:fe type bridge
  ip link set switch up
  ip link add to-login type veth peer eth0
  ip link set to-login master switch up
  ip address add 10.77.0.1/24 dev eth0
  ip link set eth0 up
  write_configuration
  export TMPDIR=$testbed/tmp SLURM_CONF=$testbed/slurm.conf
  export TESTBED=$script TESTBED_SHARED=$testbed/shared
  export UCX_TLS=self,tcp # or MPI would use shared memory between the hosts
  mungekey --create --keyfile=$testbed/munge.key
  munged --force --key-file=$testbed/munge.key --log-file=$testbed/munge.log \
    --seed-file=$testbed/munge.seed
  slurmctld
  for host in a b c; do boot_host $host & done
  wait
  "$@"
}

write_configuration() {
  printf '%s\n' "127.0.0.1 localhost" 10.77.0.{"1 login","2 a","3 b","4 c"} >$testbed/hosts
  echo "hosts: files" | cat - <(grep -v ^hosts: /etc/nsswitch.conf) >$testbed/nsswitch.conf
  ssh-keygen -q -t ed25519 -N "" -f $testbed/key
  printf '%s\n' "IdentityFile $testbed/key" "UserKnownHostsFile /dev/null" \
    "StrictHostKeyChecking no" "LogLevel ERROR" "KexAlgorithms curve25519-sha256" \
    >$testbed/ssh_config
  printf '%s\n' "HostKey $testbed/key" "AuthorizedKeysFile $testbed/key.pub" "StrictModes no" \
    "PidFile none" "SetEnv HOME=$testbed/shared" >$testbed/sshd_config
  mount --bind $testbed/hosts /etc/hosts
  mount --bind $testbed/nsswitch.conf /etc/nsswitch.conf
  mount --bind $testbed/ssh_config /etc/ssh/ssh_config
  echo CgroupPlugin=cgroup/v1 >$testbed/cgroup.conf
  # Slurm takes any device file for a GPU. These are copies of /dev/null.
  for index in 0 1 2 3; do mknod $testbed/gpu$index c 1 3; done
  echo "Name=gpu Type=fake File=$testbed/gpu[0-3]" >$testbed/gres.conf
  cat >$testbed/slurm.conf <<-END
	ClusterName=testbed
	SlurmctldHost=login
	StateSaveLocation=$testbed/state
	SlurmdSpoolDir=$testbed/tmp/spool
	SlurmctldPidFile=$testbed/slurmctld.pid
	SlurmdPidFile=$testbed/tmp/slurmd.pid
	SlurmctldLogFile=$testbed/slurmctld.log
	SlurmdLogFile=$testbed/slurmd-%n.log
	ProctrackType=proctrack/linuxproc
	SelectType=select/cons_tres
	SelectTypeParameters=CR_Core
	SlurmdParameters=config_overrides
	SchedulerParameters=sched_interval=1
	ReturnToService=2
	GresTypes=gpu
	NodeName=a,b,c CPUs=4 Gres=gpu:fake:4
	PartitionName=main Nodes=a,b,c Default=YES
	PartitionName=far Nodes=b,c
	END
}

boot_host() {
  rm -f "$testbed/$1.ready"
  setsid unshare --net --uts --ipc --mount --pid --fork --kill-child --mount-proc \
    "$script" init_host "$1" </dev/null >"$testbed/$1.log" 2>&1 &
  echo $! >"$testbed/$1.pid"
  disown
  until [ -e "$testbed/$1.created" ]; do sleep 0.02; done
  rm "$testbed/$1.created"
  # A fixed MAC address keeps the other hosts' ARP caches valid across a reboot.
  ip link add "to-$1" type veth peer eth0 \
    address "02:00:00:00:00:0${address_suffix[$1]}" netns $!
  ip link set "to-$1" master switch up
  until [ -e "$testbed/$1.ready" ]; do sleep 0.02; done
}

# PID 1 of a host.
init_host() {
  hostname "$1"
  mount -t tmpfs private $testbed/tmp
  mount -t tmpfs private /dev/shm
  touch "$testbed/$1.created"
  until ip link set eth0 up 2>/dev/null; do sleep 0.02; done
  ip link set lo up
  ip address add "10.77.0.${address_suffix[$1]}/24" dev eth0
  until ip link show eth0 | grep -q "state UP"; do sleep 0.02; done
  /usr/sbin/sshd -f $testbed/sshd_config
  slurmd
  touch "$testbed/$1.ready"
  while true; do sleep 9999; done # a shell, unlike sleep, reaps orphaned processes
}

# Deletes the interface first, so that no peer receives a TCP reset, as in a power failure.
crash_host() {
  ip link delete "to-$1"
  kill -KILL "$(cat "$testbed/$1.pid")"
}

disconnect_host() { ip link set "to-$1" nomaster; }
reconnect_host() { ip link set "to-$1" master switch; }

limit() {
  local rule=(root tbf rate "$2" burst 128kb latency 50ms)
  tc qdisc replace dev "to-$1" "${rule[@]}"
  run_on_host "$1" tc qdisc replace dev eth0 "${rule[@]}"
}

add_loopback_name() {
  sed "s/.* $1\$/127.0.1.1 $1/" $testbed/hosts >"$testbed/$1.hosts"
  run_on_host "$1" mount --bind "$testbed/$1.hosts" /etc/hosts
}

remove_loopback_name() { run_on_host "$1" umount /etc/hosts; }

run_on_host() {
  if [ "$1" = login ]; then exec "${@:2}"; fi
  local pid
  pid=$(cat "$testbed/$1.pid")
  nsenter --all --wd="$PWD" --target "$(tr -d ' ' <"/proc/$pid/task/$pid/children")" "${@:2}"
}

"$@"
