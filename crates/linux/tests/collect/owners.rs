use dropsleuth_linux::collect::Depth;

use crate::support::{Netns, eventually};

const BIND: &str = "
import os, select, socket, subprocess, sys
s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('127.0.0.1', 53))
";
const OPEN_TAP: &str = "
import fcntl, os, struct, sys
fcntl.ioctl(os.open('/dev/net/tun', os.O_RDWR), 0x400454ca, struct.pack('16sH22x', b'tap0', 2))
print('open'); sys.stdin.read()
";

/// `sharing` prints the pid that should be named.
fn assert_owner(sharing: &str) {
    let Some(netns) = Netns::new() else { return };
    let (_running, expected) = netns.python(&format!("{BIND}{sharing}\nsys.stdin.read()"));
    let sockets = netns.collector().identify(netns.id, None, Some(53));
    assert_eq!(sockets[0].owner.as_ref().unwrap().pid.to_string(), expected);
}

#[test]
fn a_child_that_inherited_a_socket_by_accident_is_not_named() {
    assert_owner(
        "s.set_inheritable(True); subprocess.Popen('cat', close_fds=False); print(os.getpid())",
    );
}

#[test]
fn a_child_that_was_handed_a_socket_is_named() {
    assert_owner("print(subprocess.Popen('cat', pass_fds=[s.fileno()]).pid)");
}

#[test]
fn of_two_forks_the_one_that_waits_for_packets_is_named() {
    assert_owner("if os.fork() == 0: e = select.epoll(); e.register(s); print(os.getpid())");
}

#[test]
fn taps_of_one_name_have_their_own_holders_wherever_those_live() {
    let (Some(a), Some(b), Some(c)) = (Netns::new(), Netns::new(), Netns::new()) else { return };
    let mut collector =
        dropsleuth_linux::collect::Collector::new(&[a.name.clone(), b.name.clone()]).unwrap();
    collector.snapshot(Depth::Full);
    let (moved, _) = a.python(OPEN_TAP);
    a.sh(&format!("ip link set tap0 netns {}", b.name));
    let (stayed, _) = a.python(OPEN_TAP);
    let (_unwatched, _) = c.python(OPEN_TAP);

    let snapshot = collector.snapshot(Depth::Tick);
    for (netns, holder) in [(&a, &stayed), (&b, &moved)] {
        let tap = netns.device(&snapshot, "tap0");
        assert_eq!(tap.holder.as_ref().unwrap().pid, holder.pid());
        assert_eq!(collector.holder_of(netns.id, tap.ifindex.unwrap()).unwrap().pid, holder.pid());
    }
    assert_eq!(collector.holder_of(a.id, 1), None);
}

#[test]
fn a_persistent_tap_has_a_holder_only_while_it_is_open() {
    let Some(netns) = Netns::new() else { return };
    netns.sh("ip tuntap add tap0 mode tap");
    let mut collector = netns.collector();
    let mut holder = |depth| netns.device(&collector.snapshot(depth), "tap0").holder.clone();
    assert_eq!(holder(Depth::Full), None);
    let (running, _) = netns.python(OPEN_TAP);
    assert_eq!(holder(Depth::Tick).unwrap().pid, running.pid());
    drop(running);
    eventually("the holder is forgotten", || holder(Depth::Tick).is_none());
}

#[test]
fn a_macvtap_is_matched_by_its_device_number() {
    let Some(netns) = Netns::new() else { return };
    netns.sh("ip link add a0 type veth peer name b0
              ip link add held link a0 type macvtap; ip link add free link a0 type macvtap");
    let (running, _) = netns.python(
        "
import glob, os, stat, sys
major, minor = open(glob.glob('/sys/class/net/held/macvtap/*/dev')[0]).read().split(':')
node = f'/dev/collect-test-{os.getpid()}'
os.mknod(node, stat.S_IFCHR | 0o600, os.makedev(int(major), int(minor)))
try: os.open(node, os.O_RDWR)
finally: os.unlink(node)
print('open'); sys.stdin.read()",
    );
    let snapshot = netns.collector().snapshot(Depth::Full);
    assert_eq!(netns.device(&snapshot, "held").holder.as_ref().unwrap().pid, running.pid());
    assert_eq!(netns.device(&snapshot, "free").holder, None);
}
