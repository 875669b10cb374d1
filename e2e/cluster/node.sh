# Makes fresh namespaces look like a machine to containerd and the kubelet. Sourced in the node's folder, with
# $hierarchies naming the cgroup v1 hierarchies, or empty for cgroup v2. No mount or setting here reaches the host.
mount --make-rshared /
mount -t tmpfs run /run
for folder in lib log; do
  mkdir -p "var/$folder"
  mount --bind "var/$folder" "/var/$folder"
done

mount -t sysfs sys /sys
if [ -z "$hierarchies" ]; then
  mount -t cgroup2 cgroup /sys/fs/cgroup
  # Only a cgroup without processes of its own can hand its controllers down.
  mkdir /sys/fs/cgroup/machine
  for process in $(</sys/fs/cgroup/cgroup.procs); do
    [ "$process" = 0 ] || echo "$process" >/sys/fs/cgroup/machine/cgroup.procs || true
  done
  for controller in $(</sys/fs/cgroup/cgroup.controllers); do
    echo "+$controller" >/sys/fs/cgroup/cgroup.subtree_control
  done
else
  mount -t tmpfs cgroups /sys/fs/cgroup
  for hierarchy in $hierarchies; do
    target=/sys/fs/cgroup/${hierarchy#name=}
    mkdir "$target"
    mount -t cgroup -o "${hierarchy/name=/none,name=}" cgroup "$target"
  done
fi

# The kubelet changes these machine-wide settings unless it reads the values that it wants. So it reads plain files.
mkdir /run/settings
while read -r setting value; do
  echo "$value" >"/run/settings/${setting##*/}"
  mount --bind "/run/settings/${setting##*/}" "/proc/sys/$setting"
done <<'SETTINGS'
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
SETTINGS
