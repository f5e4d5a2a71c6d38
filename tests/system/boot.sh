#!/bin/bash
# Runs systemd as PID 1 of new namespaces. Whatever is installed inside goes to memory, and the machine is read-only.
# Arguments: the cgroup to run in, the checkout (seen as /run/checkout), and a directory of programs (/run/programs).
set -eu

if [ $$ != 1 ]; then
    echo $$ >"$1/cgroup.procs"
    exec unshare --pid --fork --kill-child --mount --mount-proc --net --cgroup --uts --ipc bash "$0" "$@"
fi

# Everything new is prepared on one tmpfs, since the arguments may lie under the directories that it replaces.
mount -t tmpfs -o mode=755 tmpfs /mnt
mkdir /mnt/{run,dev,etc} /mnt/run/{checkout,programs,units} /mnt/dev/{pts,shm}
mount --bind -o ro "$2" /mnt/run/checkout
cp "$3"/* /mnt/run/programs
cp -a /dev/{null,zero,full,random,urandom,tty} /mnt/dev
cp -a /etc/. /mnt/etc
cp -L --remove-destination /etc/resolv.conf /mnt/etc
rm -rf /mnt/etc/systemd/system/*
touch /mnt/dev/console
mount -t devpts -o newinstance devpts /mnt/dev/pts
ln -s pts/ptmx /mnt/dev/ptmx
for directory in run dev etc; do mount --rbind /mnt/$directory /$directory; done
for directory in /tmp /var /opt /usr/local/bin; do mount -t tmpfs -o mode=755 tmpfs $directory; done
mkdir -m 1777 /var/tmp
chmod 1777 /tmp
mount -t sysfs -o ro sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --bind -o ro /proc/sys /proc/sys
mount -o remount,bind,ro /
ip link set lo up

cd /run/units
for target in basic multi-user shutdown sockets sysinit; do echo '[Unit]' >$target.target; done
printf '[Unit]\nWants=systemd-journald.service\n' >default.target
cat >systemd-journald.socket <<END
[Unit]
DefaultDependencies=no
[Socket]
ListenDatagram=/run/systemd/journal/socket
ListenStream=/run/systemd/journal/stdout
PassCredentials=yes
SocketMode=0666
END
cat >systemd-journald.service <<END
[Unit]
DefaultDependencies=no
Requires=systemd-journald.socket
After=systemd-journald.socket
[Service]
Type=notify
ExecStart=/lib/systemd/systemd-journald
StandardOutput=null
END

cd /
exec setpriv --bounding-set -sys_boot,-sys_module,-sys_time,-sys_rawio env -i container=test \
    SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/units \
    SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none /lib/systemd/systemd
