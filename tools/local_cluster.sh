#!/usr/bin/env bash
# A cluster on one machine: the hosts head, node1 and node2, with sshd and Slurm.
#
#   tools/local_cluster.sh up DIR
#   tools/local_cluster.sh on DIR HOST COMMAND...
#   tools/local_cluster.sh down DIR
#
# Each host has network, mount, host name and process namespaces of its own, and no route to
# anything but the other two. All share the file system, except DIR/local: 8 MiB on each host.
# It needs root, and Debian's iproute2, munge, openssh-server, pdsh and slurm-wlm.
set -euo pipefail

HOSTS=(head node1 node2)
NETWORK=10.77.0
action=${1:?up, on or down}
DIR=$(realpath -m "${2:?a folder for the cluster}")
export SLURM_CONF="$DIR/slurm.conf"

# The host's first process, if it still is one: ids are reused.
init_of() {
  local id
  id=$(cat "$DIR/$1.pid" 2>/dev/null) && grep -qsF "$DIR/$1.init" "/proc/$id/cmdline" && echo "$id"
}

on() {
  local init
  init=$(init_of "$1") || { echo "$1 is not up in $DIR" >&2; return 1; }
  nsenter --target "$init" --net --mount --uts --pid --wdns="$PWD" "${@:2}"
}

patiently() {
  for _ in $(seq 300); do "$@" >/dev/null 2>&1 && return; sleep 0.1; done
  echo "gave up on: $*; see the logs in $DIR" >&2
  return 1
}

write_configuration() {
  mkdir -p "$DIR"/{local,slurm}
  rm -f "$DIR"/key "$DIR"/key.pub
  ssh-keygen -q -t ed25519 -N '' -f "$DIR/key"
  (umask 077 && head -c 128 /dev/urandom >"$DIR/munge.key")
  printf '%s\n' "HostKey $DIR/key" "AuthorizedKeysFile $DIR/key.pub" "StrictModes no" \
    "PasswordAuthentication no" "PidFile none" >"$DIR/sshd_config"
  printf '%s\n' "IdentityFile $DIR/key" "UserKnownHostsFile $DIR/known_hosts" \
    "BatchMode yes" >"$DIR/ssh_config"
  echo "* $(cat "$DIR/key.pub")" >"$DIR/known_hosts"
  cat >"$SLURM_CONF" <<EOF
ClusterName=local
SlurmctldHost=head($NETWORK.1)
SlurmUser=root
AuthInfo=socket=$DIR/munge.socket
StateSaveLocation=$DIR/slurm/state
SlurmdSpoolDir=$DIR/slurm/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmctldLogFile=$DIR/slurmctld.log
SlurmdLogFile=$DIR/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=node1 NodeAddr=$NETWORK.2 CPUs=2
NodeName=node2 NodeAddr=$NETWORK.3 CPUs=2
PartitionName=main Nodes=ALL Default=YES
EOF
}

start_host() {
  local host=$1 number=0 other
  # As on Debian, a host knows its own name as 127.0.1.1, which no other host can reach.
  printf '127.0.0.1 localhost\n127.0.1.1 %s\n' "$host" >"$DIR/$host.hosts"
  for other in "${HOSTS[@]}"; do
    number=$((number + 1))
    [ "$other" = "$host" ] || echo "$NETWORK.$number $other" >>"$DIR/$host.hosts"
  done
  setsid unshare --net --mount --uts --pid --fork --mount-proc \
    bash -c 'while :; do sleep 3600; done' "$DIR/$host.init" </dev/null >/dev/null 2>&1 &
  patiently pgrep -P $!
  pgrep -P $! >"$DIR/$host.pid"
  patiently on "$host" grep -qF "$host.init" /proc/1/cmdline
  on "$host" hostname "$host"
  on "$host" mount --bind "$DIR/$host.hosts" /etc/hosts
  on "$host" mount --bind "$DIR/ssh_config" /etc/ssh/ssh_config
  on "$host" mount -t tmpfs -o size=8m local "$DIR/local"
  on "$host" mount -t tmpfs run /run
  # MPI looks for the host's interfaces in /sys.
  on "$host" mount --mkdir -t sysfs sys /run/sys
  on "$host" mount --bind /run/sys/class/net /sys/class/net
  on "$host" mount --bind /run/sys/devices/virtual/net /sys/devices/virtual/net
  on "$host" ip link set lo up
}

up() {
  if init_of head >/dev/null; then echo "a cluster is up in $DIR already" >&2; exit 1; fi
  write_configuration
  trap down EXIT
  for host in "${HOSTS[@]}"; do start_host "$host"; done
  on head ip link add switch type bridge
  on head ip address add "$NETWORK.1/24" dev switch
  on head ip link set switch up
  on head munged --force --key-file="$DIR/munge.key" --socket="$DIR/munge.socket" \
    --log-file="$DIR/munged.log" --pid-file=/run/munged.pid --seed-file=/run/munged.seed 2>/dev/null
  on head slurmctld -c
  for number in 1 2; do
    local node="node$number"
    ip link add "to-$node" netns "$(init_of head)" type veth peer eth0 netns "$(init_of "$node")"
    on head ip link set "to-$node" master switch up
    on "$node" ip address add "$NETWORK.$((number + 1))/24" dev eth0
    on "$node" ip link set eth0 up
    on "$node" mkdir -m 755 /run/sshd
    on "$node" /usr/sbin/sshd -f "$DIR/sshd_config" -E "$DIR/sshd-$node.log"
    on "$node" slurmd -N "$node"
  done
  patiently on head bash -c '[ "$(sinfo -h -t idle -o %D)" = 2 ] && ssh node1 true && ssh node2 true'
  trap - EXIT
}

# When a namespace's first process ends, so do all its others, its mounts and its network.
down() {
  local host init
  for host in "${HOSTS[@]}"; do
    if init=$(init_of "$host"); then kill -KILL "$init"; fi
    rm -f "$DIR/$host.pid"
  done
}

case "$action" in
  up | down) "$action" ;;
  on) on "${@:3}" ;;
  *) echo "usage: $0 up|on|down DIR [HOST COMMAND...]" >&2; exit 2 ;;
esac
