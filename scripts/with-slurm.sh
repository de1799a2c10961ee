#!/usr/bin/env bash
# Run a command beside a private one-node Slurm on loopback, and stop that Slurm afterwards.
#
#   scripts/with-slurm.sh COMMAND...
#
# It has its own key, ports and folders, and leaves any Slurm of the machine alone.
# On Debian or Ubuntu it needs: apt-get install slurmctld slurmd slurm-client munge
set -euo pipefail
PATH=$PATH:/usr/sbin

for program in munged slurmctld slurmd sbatch; do
    command -v "$program" >/dev/null || {
        echo "$program is missing: apt-get install slurmctld slurmd slurm-client munge" >&2
        exit 2
    }
done

home=$(mktemp -d)
export SLURM_CONF=$home/slurm.conf
daemons=()

stop() {
    if ((${#daemons[@]} == 3)); then
        timeout 10 scancel --me || true
        for _ in $(seq 20); do
            [[ -n $(timeout 5 squeue --noheader) ]] || break
            sleep 0.5
        done
    fi
    ((${#daemons[@]} == 0)) || kill "${daemons[@]}" 2>/dev/null || true
    wait
    rm -rf "$home"
}
trap stop EXIT

read -r control_port node_port < <(python3 -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(each.getsockname()[1] for each in sockets))')

mkdir "$home/state" "$home/spool"
cat >"$SLURM_CONF" <<CONF
ClusterName=gibbsvi
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$control_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
# A requeued job waits until its old credential has expired: two minutes by default.
AuthInfo=socket=$home/munge.socket,cred_expire=10
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=2
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8192
PartitionName=main Nodes=node Default=YES MaxTime=INFINITE State=UP
CONF

(umask 077 && head -c 128 /dev/urandom >"$home/munge.key")
chmod 711 "$home" # munged wants a socket that its clients can reach
munged --foreground --key-file="$home/munge.key" --socket="$home/munge.socket" \
    --pid-file="$home/munge.pid" --seed-file="$home/munge.seed" >"$home/munged.log" 2>&1 &
daemons+=($!)
for _ in $(seq 50); do [[ -S $home/munge.socket ]] || sleep 0.1; done
slurmctld -D >"$home/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D -N node >"$home/slurmd.log" 2>&1 &
daemons+=($!)

for _ in $(seq 30); do
    if [[ $(timeout 5 sinfo --noheader --format=%T 2>/dev/null) == idle ]]; then
        GIBBSVI_TEST_SLURM=1 "$@"
        exit
    fi
    sleep 0.5
done
echo "Slurm did not start:" >&2
tail -n 20 "$home"/*.log >&2
exit 1
