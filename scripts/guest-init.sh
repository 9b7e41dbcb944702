#!/busybox sh
# shellcheck shell=dash
# The guest's first process (see guest.sh): builds a root from the host's, and runs the command.
set -e
/busybox mkdir -p /bin /host /changes /root
/busybox --install -s /bin
export PATH=/bin

while read -r module; do insmod "/$module"; done </order
nine_p=trans=virtio,version=9p2000.L,msize=512000

if [ -d /bare ]; then
    mkdir -p /proc /sys /job
    mount -t proc proc /proc
    mount -t sysfs sysfs /sys
    mount -t devtmpfs devtmpfs /dev
    mount -t 9p -o "$nine_p" job /job
    ip link set lo up
    status=0
    PATH=/bare:/bin sh /job/command </dev/null >>/job/stdout 2>>/job/stderr || status=$?
    echo $status >/job/status
    reboot -f
fi

mount -t 9p -o "$nine_p,ro,cache=loose" root /host
# An overlay, not an empty /tmp, because the checkout may itself be under /tmp.
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /root

mount -t proc proc /root/proc
mount -t sysfs sysfs /root/sys
mount -t cgroup2 cgroup2 /root/sys/fs/cgroup
mount -t devtmpfs devtmpfs /root/dev
mount -t tmpfs tmpfs /root/run
mkdir /root/dev/pts /root/dev/shm /root/run/job
mount -t devpts devpts /root/dev/pts
mount -t 9p -o "$nine_p" job /root/run/job
share=$(cat /share-path)
[ -z "$share" ] || mount -t 9p -o "$nine_p" share "/root$share"

modules=/root/lib/modules/$(uname -r)
mkdir -p "$modules"
mount -o bind "/host$(cat /modules-path)" "$modules"

# What udev would make. Opening these devices loads their modules.
ln -s /proc/self/fd /root/dev/fd
ln -s fd/0 /root/dev/stdin
ln -s fd/1 /root/dev/stdout
ln -s fd/2 /root/dev/stderr
mkdir -p /root/dev/net
mknod -m 666 /root/dev/net/tun c 10 200
mknod /root/dev/vhost-net c 10 238
ip link set lo up
hostname guest

cp /busybox /root/run/busybox
cat >/root/run/run-job <<'END'
/bin/bash /run/job/command </dev/null >>/run/job/stdout 2>>/run/job/stderr
echo $? >/run/job/status
/run/busybox reboot -f
END

# The kernel runs modprobe in the first process's root, so a chroot would not do.
[ -e /systemd ] || exec switch_root /root /run/busybox sh /run/run-job

# The host's files may be a container's, and its generators would look for disks that the guest lacks.
rm -rf /root/.dockerenv /root/lib/systemd/system-generators
units=/root/run/systemd/system
mkdir -p $units
printf '[Service]\nIgnoreSIGPIPE=no\nTasksMax=infinity\nExecStart=/run/busybox sh /run/run-job\n' >$units/job.service
# The rest of a boot is slow, and would bring the host's own settings, modules and timers.
for unit in /root/lib/systemd/system/sysinit.target.wants/* /root/etc/systemd/system/sysinit.target.wants/* \
    timers.target paths.target; do
    case ${unit##*/} in
    systemd-journald.service | '*') ;;
    *) ln -sf /dev/null "$units/${unit##*/}" ;;
    esac
done
exec switch_root /root /lib/systemd/systemd --unit=job.service
